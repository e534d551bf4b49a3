"""Choosing fp32 or half. Some drivers list cooperative matrices that their hardware lacks, so they are timed."""

import time
from collections.abc import Callable

from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.tuning import BREADTH, sizes_for
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.matmul import matmul
from uzaleat.graph.plan import Backend, Precision
from uzaleat.graph.planner import make_plan

WORTHWHILE = 1.2  # how many times faster half must be


def matmul_seconds(backend: Backend, device: DeviceInfo) -> float:
    x: Tensor = Variable("x", (256 * BREADTH[device.kind], 512))()
    for _ in range(4):
        x = matmul(x, Variable("w", (512, 512))())
    plan = make_plan([x[0]], [], {}, backend.limits)
    program = backend.load(plan, {name: backend.allocate(v.shape, v.dtype) for name, v in plan.variables.items()})
    times = []
    for _ in range(6):
        began = time.perf_counter()
        program.run({}, {})
        times.append(time.perf_counter() - began)
    return min(times)


def has_half(device: DeviceInfo) -> bool:
    return device.cooperative_matrix is not None and sizes_for(device).half_tiles[-1].fits(device)


def resolve(asked: str, device: DeviceInfo, seconds: Callable[[Precision], float] | None) -> Precision:
    """With no `seconds` to time them by, `auto` is what was remembered, or else half."""
    if asked not in ("auto", "fp32", "half"):
        raise OptionError(f"on a GPU, --precision must be auto, fp32 or half, not {asked!r}")
    if asked == "half" and not has_half(device):
        raise UzaleatError(
            f"--precision half needs fp16 cooperative matrices, which {device.name} lacks under {device.driver}; "
            "use --precision fp32, or update the driver"
        )
    spills = device.vendor == "intel" and "Mesa" in device.driver  # in every tile, and an iGPU may only emulate them
    if asked != "auto" or spills or not has_half(device):
        return "half" if asked == "half" else "fp32"
    remembered = device.cache_file("precision")
    if not (choice := remembered.read()) and seconds:
        choice = b"half" if seconds("half") * WORTHWHILE < seconds("fp32") else b"fp32"
        remembered.write(choice)
    return "fp32" if choice == b"fp32" else "half"
