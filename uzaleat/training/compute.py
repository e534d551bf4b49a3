"""The backend that a command runs on, and what the machine can do."""

import contextlib
import resource
import sys
import time
from pathlib import Path

from uzaleat.backends.cpu import CpuBackend
from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.matmul import matmul
from uzaleat.graph.plan import Backend
from uzaleat.graph.planner import make_plan
from uzaleat.monitor import Monitor
from uzaleat.options import ComputeOptions

PROBE_SECONDS = 0.03
TRAINING_BYTES = 16  # for each parameter: itself, its gradient and the optimiser's two moments


def open_backend(options: ComputeOptions, monitor: Monitor) -> Backend:
    if options.gpu:
        monitor.warning("this version of uzaLEAT has no GPU backend, so it uses the CPU")
    return CpuBackend(options.threads)


def measure_flops(backend: Backend) -> float:
    """Arithmetic per second in matmuls of the size that a small model has."""
    rows, width, layers = 1024, 96, 8
    x: Tensor = Variable("x", (rows, width))()
    for _ in range(layers):
        x = matmul(x, Variable("w", (width, width))())
    plan = make_plan([x], [], {}, backend.limits)
    program = backend.load(plan, {name: backend.allocate(v.shape, v.dtype) for name, v in plan.variables.items()})
    times: list[float] = []
    while sum(times) < PROBE_SECONDS or len(times) < 3:
        began = time.perf_counter()
        program.run({}, {})
        times.append(time.perf_counter() - began)
    return 2 * rows * width * width * layers / min(times)


def check_fits_memory(parameters: int, backend: Backend) -> None:
    needed, installed = parameters * TRAINING_BYTES, backend.limits.memory_bytes
    if needed > installed:
        raise UzaleatError(
            f"training {parameters:,} parameters needs over {needed / 2**30:,.1f} GiB, and this machine has "
            f"{installed / 2**30:,.1f}; choose a smaller --hidden, --layers or --vocab"
        )


def peak_megabytes() -> float:
    """This process's largest resident memory so far, in MiB."""
    with contextlib.suppress(OSError, IndexError):  # on Linux, getrusage starts from the peak of the parent process
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
