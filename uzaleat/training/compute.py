"""The backend that a command runs on."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from uzaleat.backends.cpu import CpuBackend, fastest_precision, usable_cores
from uzaleat.backends.cpu.library import chosen_instruction_set, has_bf16, instruction_sets
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import Backend
from uzaleat.monitor import Monitor
from uzaleat.options import ComputeOptions


def is_gpu(backend: Backend) -> bool:
    return not isinstance(backend, CpuBackend)


def best_gpu() -> int:
    """Its index. With none, the error says why."""
    from uzaleat.backends.vulkan import best_device, list_devices

    found = list_devices()
    if best := best_device(found):
        return best.index
    if software := next((one for one in found if one.usable), None):
        raise UzaleatError(
            f"Vulkan has no GPU here, only the software device {software.name}; install your GPU's Vulkan driver, or "
            f"take that device with --device {software.index}"
        )
    raise UzaleatError(f"{found[0].name} has Vulkan {found[0].api_version}, and 1.1 is needed; update its driver")


def open_backend(
    options: ComputeOptions, monitor: Monitor, training: bool = False, earlier_precision: str | None = None
) -> Backend:
    """Under `auto`, a CPU takes half only for `training`, and a resumed run keeps its `earlier_precision` if it can."""
    index = options.device
    if index is None and options.gpu:
        try:
            index = best_gpu()
        except UzaleatError as reason:
            monitor.warning(f"--gpu cannot be used, so this runs on the CPU, in fp32: {reason}")
            options = replace(options, precision="fp32")
    if index is None:
        precision = options.precision
        if precision == "auto" and training and has_bf16():
            precision = earlier_precision or fastest_precision()
        return CpuBackend(options.threads, precision="half" if precision == "half" else "fp32")

    from uzaleat.backends.vulkan import VulkanBackend

    if options.precision == "auto" and earlier_precision:
        with suppress(UzaleatError):  # any other reason than the precision comes again below
            return VulkanBackend(index, earlier_precision)
    return VulkanBackend(index, options.precision)


def devices() -> dict[str, Any]:
    """The CPU, and each Vulkan device with its limits. With no device, `vulkan_problem` says why."""
    from uzaleat.backends.vulkan import best_device, list_devices

    cpu = {
        "instruction_set": chosen_instruction_set(),
        "instruction_sets": instruction_sets(),
        "bf16": has_bf16(),
        "threads": usable_cores(),
    }
    try:
        found = list_devices()
    except UzaleatError as problem:
        return {"cpu": cpu, "gpus": [], "vulkan_problem": str(problem)}
    gpus = [asdict(one) | {"chosen": one == best_device(found)} for one in found]
    return {"cpu": cpu, "gpus": gpus, "vulkan_problem": None}
