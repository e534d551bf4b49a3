"""The most that a backend can compute, and read from memory, in a second."""

from dataclasses import dataclass

from uzaleat.backends.cpu import CpuBackend
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.plan import ITEM_BYTES, Backend
from uzaleat.training.machine import least_seconds, seconds_per_matmul

STREAMED_BYTES = 2**27  # more than the caches hold
ROW = 4096
STREAMING_SECONDS = 0.2
GPU_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
LONG_MATMUL_SECONDS = 0.001  # beside which a launch and a submission cost little


@dataclass(frozen=True)
class Ceilings:
    flops: float
    bytes_per_s: float


def _best_matmul(backend: Backend) -> float:
    """Vulkan does not tell a GPU's peak, so this stands for it. The faster the GPU, the larger the matrices must be."""
    flops = []
    for side in GPU_SIDES:
        seconds = seconds_per_matmul(backend, side, side)
        flops.append(2 * side**3 / seconds)
        if seconds > LONG_MATMUL_SECONDS or (2 * side) ** 2 * ITEM_BYTES > backend.limits.memory_bytes // 32:
            break
    return max(flops)


def measure_ceilings(backend: Backend) -> Ceilings:
    flops = backend.peak_flops() if isinstance(backend, CpuBackend) else _best_matmul(backend)
    size = min(STREAMED_BYTES * backend.limits.breadth, backend.limits.memory_bytes // 8, backend.limits.arena_bytes)
    rows = size // ITEM_BYTES // ROW
    seconds = least_seconds(backend, sum_(sum_(Variable("x", (rows, ROW))())), STREAMING_SECONDS)
    return Ceilings(flops, rows * ROW * ITEM_BYTES / seconds)
