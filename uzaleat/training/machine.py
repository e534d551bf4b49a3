"""What the machine can do: its speed and its memory."""

import contextlib
import resource
import sys
import time
from pathlib import Path
from typing import NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.matmul import matmul
from uzaleat.graph.plan import Backend
from uzaleat.graph.planner import make_plan
from uzaleat.training.compute import is_gpu

PROBE_SECONDS = 0.02
PROBE_WIDTH, PROBE_KERNELS = 96, 16
TRAINING_BYTES = 16  # for each parameter: itself, its gradient and the optimiser's two moments


class Speed(NamedTuple):
    flops: float  # per second, in matmuls of the size that a small model has
    kernel_seconds: float  # what even the smallest kernel takes; on a GPU, most of a small model's step


def _seconds_per_matmul(backend: Backend, rows: int) -> float:
    x: Tensor = Variable("x", (rows, PROBE_WIDTH))()
    for _ in range(PROBE_KERNELS):
        x = matmul(x, Variable("w", (PROBE_WIDTH, PROBE_WIDTH))())
    plan = make_plan([x[0]], [], {}, backend.limits)
    program = backend.load(plan, {name: backend.allocate(v.shape, v.dtype) for name, v in plan.variables.items()})
    times: list[float] = []
    while sum(times) < PROBE_SECONDS or len(times) < 3:
        began = time.perf_counter()
        program.run({}, {})
        times.append(time.perf_counter() - began)
    return min(times) / PROBE_KERNELS


def measure_speed(backend: Backend) -> Speed:
    rows = 1024 * backend.limits.breadth
    return Speed(2 * rows * PROBE_WIDTH**2 / _seconds_per_matmul(backend, rows), _seconds_per_matmul(backend, 16))


def _size_text(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def check_fits_memory(parameters: int, backend: Backend) -> None:
    needed, installed = parameters * TRAINING_BYTES, backend.limits.memory_bytes
    if needed > installed:
        raise UzaleatError(
            f"training {parameters:,} parameters needs over {_size_text(needed)}, and {backend.name} has "
            f"{_size_text(installed)}; choose a smaller --hidden, --layers or --vocab"
            + ", or leave out --gpu and --device"
            * is_gpu(backend)
        )


def peak_megabytes() -> float:
    """This process's largest resident memory so far, in MiB."""
    with contextlib.suppress(OSError, IndexError):  # on Linux, getrusage starts from the peak of the parent process
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
