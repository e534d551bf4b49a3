"""Where a training step's time goes, op by op, and how near each comes to what the machine can do."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from uzaleat.backends.cpu import CpuBackend
from uzaleat.compute import least_seconds, seconds_per_matmul
from uzaleat.engine import Engine
from uzaleat.graph.costs import cost_of
from uzaleat.graph.fusion import Map, MapReduce
from uzaleat.graph.loops.kernels import MapLoop, Repeat
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.matmul import Contract, Matmul
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.plan import ITEM_BYTES, Backend, Instruction, Program, TimedProgram
from uzaleat.graph.shapes import Axis
from uzaleat.graph.tensor import Array

STREAMED_BYTES = 2**27  # more than the caches hold
ROW = 4096
STREAMING_SECONDS = 0.2
GPU_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
LONG_MATMUL_SECONDS = 0.001  # beside which a launch and a submission cost little

MAX_FORMULAS = 4  # in a fused program's name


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


@dataclass(frozen=True)
class ProfiledOp:
    """All the calls of one op that one place in the source leads to, forward or backward."""

    op: str
    source: str  # FILE:LINE, and the lines that called it; empty for the host's loss and optimiser
    calls: int  # in a step
    seconds: float  # likewise
    bound: str  # "compute" or "memory": the ceiling that allows it less
    share_of_ceiling: float


@dataclass(frozen=True)
class Scaling:
    """The shares of a step that more threads cannot shorten."""

    serial_share: float  # on one thread: Python, and kernels that are too small to share out
    waiting_share: float  # in which a thread waits for the others to finish a kernel


@dataclass(frozen=True)
class Profile:
    ceilings: Ceilings
    ops: list[ProfiledOp]  # the slowest first
    scaling: Scaling | None = None  # on a CPU with several threads


class _Row(NamedTuple):
    op: str
    source: str


def _name(instruction: Instruction) -> str:
    op = instruction.op
    if isinstance(op, Matmul | Contract):
        matrix = instruction.views[-1 if isinstance(op, Contract) else 1]
        return f"matmul{' gradient' * isinstance(op, Contract)} {list(matrix.shape)}"
    if isinstance(op, Map | MapReduce):
        formulas = list(dict.fromkeys(step.formula for step in op.fused.steps))
        shown = formulas[:MAX_FORMULAS] + ["..."] * (len(formulas) > MAX_FORMULAS)
        return ", ".join(shown + ([op.reduce.kind] if isinstance(op, MapReduce) else [])) or "copy"
    return "scan" if isinstance(op, Repeat | MapLoop) else op.label


class _Stopwatch:
    """Stands in for a program, and keeps each instruction's calls, seconds, operations and bytes."""

    def __init__(self, program: Program) -> None:
        assert isinstance(program, TimedProgram)
        self._program = program
        self.instructions = program.plan.instructions
        self.totals = np.zeros((4, len(self.instructions)))
        self.own_seconds = 0.0

    def run(self, feeds: Mapping[str, Array], counts: Mapping[Axis, int]) -> list[Array]:
        began = time.perf_counter()
        lengths = feeds["segments"][:, 1].tolist() if "segments" in feeds else []
        self.totals[0] += 1
        self.totals[2:] += np.transpose([cost_of(one, counts, lengths) for one in self.instructions])
        self.own_seconds += time.perf_counter() - began
        return self._program.run(feeds, counts, self.totals[1])


def profile(engine: Engine, take_step: Callable[[], object], steps: int) -> Profile:
    accumulator, updater = engine.accumulator, engine.updater
    programs = accumulator.program, updater.program
    accumulator.program, updater.program = watches = list(map(_Stopwatch, programs))
    backend, scaling = engine.device.backend, None
    cpu = backend if isinstance(backend, CpuBackend) and backend.threads > 1 else None
    before, began = cpu.pool_seconds() if cpu else 0, time.perf_counter()
    try:
        for _ in range(steps):
            take_step()
    finally:
        accumulator.program, updater.program = programs
    if cpu:
        seconds = time.perf_counter() - began - sum(watch.own_seconds for watch in watches)
        shared, busy = ((cpu.pool_seconds() - before) / seconds).tolist()
        scaling = Scaling(1 - shared, shared - busy)
    rows: dict[_Row, Array] = defaultdict(lambda: np.zeros(4))
    for watch in watches:
        for instruction, totals in zip(watch.instructions, watch.totals.T, strict=True):
            rows[_Row(_name(instruction), instruction.origin.lines() if instruction.origin else "")] += totals / steps
    ceilings = measure_ceilings(backend)
    ops = [_judged(row, ceilings, *totals.tolist()) for row, totals in rows.items()]
    return Profile(ceilings, sorted(ops, key=lambda op: -op.seconds), scaling)


def _judged(row: _Row, ceilings: Ceilings, calls: float, seconds: float, operations: float, moved: float) -> ProfiledOp:
    least, bound = max((operations / ceilings.flops, "compute"), (moved / ceilings.bytes_per_s, "memory"))
    return ProfiledOp(*row, round(calls), seconds, bound, least / seconds if seconds else 0)
