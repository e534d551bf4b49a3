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
GPU_MATMUL = 2048


@dataclass(frozen=True)
class Ceilings:
    flops: float
    bytes_per_s: float


def measure_ceilings(backend: Backend) -> Ceilings:
    """Vulkan does not tell a GPU's peak, so its best large matmul stands for that."""
    if isinstance(backend, CpuBackend):
        flops = backend.peak_flops()
    else:
        side = GPU_MATMUL if backend.limits.breadth > 1 else GPU_MATMUL // 16
        flops = 2 * side**3 / seconds_per_matmul(backend, side, side)
    size = min(STREAMED_BYTES * backend.limits.breadth, backend.limits.memory_bytes // 8, backend.limits.arena_bytes)
    rows = size // ITEM_BYTES // ROW
    seconds = least_seconds(backend, sum_(sum_(Variable("x", (rows, ROW))())), STREAMING_SECONDS)
    return Ceilings(flops, rows * ROW * ITEM_BYTES / seconds)
