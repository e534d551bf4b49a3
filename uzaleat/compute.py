"""Chooses the backend that a command runs on, and measures its speed."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from uzaleat.backends.cpu import CpuBackend, fastest_precision
from uzaleat.backends.cpu.library import chosen_instruction_set, has_bf16, instruction_sets
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.matmul import matmul
from uzaleat.graph.plan import Backend
from uzaleat.graph.planner import make_plan
from uzaleat.monitor import Monitor
from uzaleat.options import ComputeOptions, bytes_of
from uzaleat.system.processes import usable_cores

PROBE_SECONDS = 0.02

PROBE_WIDTH, PROBE_KERNELS = 96, 16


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
    raise UzaleatError(f"{found[0].shortcoming}; update its driver")


def _open_cpu(options: ComputeOptions, training: bool, earlier: str | None) -> CpuBackend:
    precision: Any = options.precision
    if precision == "auto":
        is_lost = earlier == "half" and not has_bf16()
        precision = "fp32" if is_lost or not training else earlier or fastest_precision()
    backend = CpuBackend(options.threads, precision=precision)
    backend.is_auto = options.precision == "auto" and training and not earlier
    return backend


def open_backend(
    options: ComputeOptions,
    monitor: Monitor,
    training: bool = False,
    earlier_precision: str | None = None,
    surveys: bool = False,
) -> Backend:
    """Under `auto`, a CPU leaves fp32 only for `training`, and a resumed run keeps its `earlier_precision` if it can.

    One that `surveys` compiles a GPU's shaders, and runs nothing.
    """
    index = options.device
    if options.precision == "int8" and not training:
        raise OptionError("--precision int8 is for training; leave it out, since a quantized model runs so anyway")
    if options.gpu_memory and index is None and not options.gpu:
        raise OptionError("--gpu-memory is for a run on a GPU; add --gpu, or leave it out")
    if surveys and index is None:
        if not options.gpu:
            raise OptionError("--shaders is for a GPU; add --gpu, or --device with its index")
        index = best_gpu()
    if index is None and options.gpu:
        try:
            index = best_gpu()
        except UzaleatError as reason:
            monitor.warning(f"--gpu cannot be used, so this runs on the CPU, in fp32: {reason}")
            options = replace(options, precision="fp32")
    if index is None:
        return _open_cpu(options, training, earlier_precision)

    from uzaleat.backends.vulkan import ShaderSurvey, VulkanBackend

    start = partial(ShaderSurvey if surveys else VulkanBackend, index, training=training, note=monitor.note)
    if options.gpu_memory:
        most = bytes_of(options.gpu_memory, "gpu_memory")
        start = partial(start, restrict=lambda info: replace(info, memory_bytes=min(info.memory_bytes, most)))
    if options.precision == "auto" and earlier_precision:
        with suppress(UzaleatError):  # any other reason than the precision comes again below
            return start(earlier_precision)
    return start(options.precision)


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


class Speed(NamedTuple):
    flops: float  # per second, in matmuls of the size that a small model has
    kernel_seconds: float  # what even the smallest kernel takes; on a GPU, most of a small model's step
    weight_seconds: float = 0.0  # that each weight adds to a step, by crossing a cluster's network


def least_seconds(backend: Backend, result: Tensor, seconds: float) -> float:
    """That a result takes to compute from variables, in runs for that long."""
    plan = make_plan([result], [], {}, backend.limits)
    variables = {name: backend.allocate(view.shape, view.dtype) for name, view in plan.variables.items()}
    for variable in variables.values():
        variable.write(np.zeros(()))  # an unwritten page reads too fast
    program = backend.load(plan, variables)
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        began = time.perf_counter()
        program.run({}, {})
        times.append(time.perf_counter() - began)
    return min(times)


def seconds_per_matmul(backend: Backend, rows: int, width: int = PROBE_WIDTH) -> float:
    x: Tensor = Variable("x", (rows, width))()
    for _ in range(PROBE_KERNELS):
        x = matmul(x, Variable("w", (width, width))())
    return least_seconds(backend, x[0], PROBE_SECONDS) / PROBE_KERNELS


def measure_speed(backend: Backend) -> Speed:
    rows = 1024 * backend.limits.breadth
    return Speed(2 * rows * PROBE_WIDTH**2 / seconds_per_matmul(backend, rows), seconds_per_matmul(backend, 16))
