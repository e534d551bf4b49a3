"""The CPU backend: C kernels on a thread pool."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from uzaleat.backends.cpu.library import chosen_instruction_set, ffi, has_bf16, load_kernels
from uzaleat.backends.cpu.program import CpuProgram
from uzaleat.backends.host_memory import HostBuffer, HostMemory
from uzaleat.errors import UzaleatError
from uzaleat.graph.int8 import use_int8
from uzaleat.graph.plan import Buffer, Limits, Plan, Precision
from uzaleat.graph.shapes import DType
from uzaleat.graph.tensor import Array
from uzaleat.system.memory import machine_memory
from uzaleat.system.processes import usable_cores

MAX_THREADS = 1024
THREAD_BYTES = 2**20  # its scratch in the pool
PEAK_ROUNDS, PEAK_TRIES = 2**21, 20
BRIEF_ROUNDS = 2**15  # a tenth of a millisecond
TURNS = 7  # on a busy machine one in 300 misjudges, and the same command would then give other weights
WORTHWHILE = 1.5  # how many times faster fewer bits must be in registers, to repay their rounding


class CpuBackend:
    gpu_calls = cpu_fallbacks = 0
    is_auto = False  # its precision was not asked for, and may yet change

    def __init__(
        self, threads: int | None = None, instruction_set: str | None = None, precision: Precision = "fp32"
    ) -> None:
        self.threads = usable_cores() if threads is None else threads
        if not 1 <= self.threads <= MAX_THREADS:
            raise UzaleatError(f"--threads must be from 1 to {MAX_THREADS}, not {self.threads}")
        self.instruction_set = chosen_instruction_set(instruction_set)
        self._kernels = load_kernels(self.instruction_set)
        if precision == "half" and not self._kernels.uz_has_bf16():
            raise UzaleatError(
                "--precision half needs a GPU, or bf16 instructions, which this CPU lacks; "
                "add --gpu, or use --precision fp32"
            )
        self.limits = Limits(
            memory_bytes=machine_memory().installed,
            host_bytes=(self.threads + 1) * THREAD_BYTES,
            operands=self._kernels.UZ_MAX_OPERANDS,
            program_values=self._kernels.UZ_MAX_VALUES,
            adds_products=True,
        )
        pool = self._kernels.uz_pool_create(self.threads)
        if not pool:
            raise UzaleatError(f"cannot start {self.threads} threads; ask for fewer with --threads")
        self._pool = ffi.gc(pool, self._kernels.uz_pool_destroy)
        self._lock = threading.Lock()
        self.use(precision)

    def use(self, precision: Precision) -> None:
        """Before any plan is made."""
        self.precision, threads = precision, f"{self.threads} thread{'s' * (self.threads > 1)}"
        self.name = f"cpu ({self.instruction_set}, {threads}{f', {precision}' * (precision != 'fp32')})"
        self.limits = replace(self.limits, last_stage=use_int8 if precision == "int8" else None)

    def prefer_int8(self) -> bool:
        changes, self.is_auto = self.is_auto and _is_faster("int8", self.precision), False
        if changes:
            self.use("int8")
        return changes

    def avoid_fp16(self) -> None:
        """Its half is bf16, which has the range of fp32."""

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> HostBuffer:
        return HostBuffer.of_zeros(shape, dtype)

    def hold(self, values: Array) -> HostBuffer:
        return HostBuffer(values)

    def load(self, plan: Plan, variables: Mapping[str, Buffer], scratch: Sequence[Buffer] = ()) -> CpuProgram:
        memory = HostMemory(plan, variables, scratch)
        return CpuProgram(plan, memory, self._kernels, self._pool, self._lock, self.precision)

    def peak_flops(self, rounds: int = PEAK_ROUNDS) -> float:
        """Measures the peak FLOP/s in its precision, on all its threads, with no memory traffic."""
        number = getattr(self._kernels, f"UZ_{self.precision.upper()}")
        return float(max(self._kernels.uz_peak_flops(self._pool, rounds, number) for _ in range(PEAK_TRIES)))

    def pool_seconds(self) -> Array:
        """In all profiled runs: how long work was shared out, and how much of that a mean thread worked."""
        times = self._kernels.uz_pool_times_of(self._pool)
        return np.array([times.shared, times.busy])

    def extra_bytes(self, plan: Plan) -> int:
        return 0


def _is_faster(narrower: Precision, wider: Precision) -> bool:
    """It is timed, since on some CPUs the narrower instruction does no more in a cycle."""
    if os.environ.get("UZALEAT_ISA"):
        return False
    narrow, wide = CpuBackend(1, None, narrower), CpuBackend(1, None, wider)
    gains = sorted(narrow.peak_flops(BRIEF_ROUNDS) / wide.peak_flops(BRIEF_ROUNDS) for _ in range(TURNS))
    return gains[TURNS // 2] > WORTHWHILE


def fastest_precision() -> Precision:
    """For a model whose weights are floats."""
    return "half" if has_bf16() and _is_faster("half", "fp32") else "fp32"
