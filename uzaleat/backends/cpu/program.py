"""A plan as C structs, which one call runs from end to end with the GIL released."""

import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from uzaleat.backends.cpu.calls import Operand, call_for
from uzaleat.backends.cpu.library import ffi
from uzaleat.backends.cpu.pack_ops import PackOps
from uzaleat.backends.host_memory import HostMemory
from uzaleat.graph.fusion import FusedProgram
from uzaleat.graph.plan import Instruction, Pause, Plan, Precision
from uzaleat.graph.shapes import Axis
from uzaleat.graph.tensor import Array
from uzaleat.system.signals import call_interruptibly

QUICK_SECONDS = 0.25


class CpuProgram:
    def __init__(
        self, plan: Plan, memory: HostMemory, kernels: Any, pool: Any, lock: threading.Lock, precision: Precision
    ) -> None:
        self.plan = plan
        self._kernels, self._pool, self._lock, self._precision = kernels, pool, lock, precision
        self._memory = memory
        self._pack_ops = PackOps(self._memory)
        self._structs: list[Any] = []  # C points into these
        self._instructions = ffi.new("uz_instruction[]", [self._instruction(one) for one in plan.instructions])
        self._pauses = {place: one.op for place, one in enumerate(plan.instructions) if isinstance(one.op, Pause)}
        self._counts = ffi.new("int64_t[]", len(plan.axes))
        self._is_quick: dict[tuple[int, ...], bool] = {}  # by the rough size of each count

    def run(self, feeds: Mapping[str, Array], counts: Mapping[Axis, int], seconds: Array | None = None) -> list[Array]:
        """One kernel may take hours, so a run holds up signals only if the last of its size was quick."""
        size = tuple(int(counts[axis]).bit_length() for axis in self.plan.axes)
        cancelled, began = ffi.new("int *"), time.perf_counter()
        call = partial(self._run, feeds, counts, seconds, cancelled)
        try:
            results = call() if self._is_quick.get(size) else call_interruptibly(call)
        finally:
            cancelled[0] = True
        self._is_quick[size] = time.perf_counter() - began < QUICK_SECONDS
        return results

    def _run(
        self, feeds: Mapping[str, Array], counts: Mapping[Axis, int], seconds: Array | None, cancelled: Any
    ) -> list[Array]:
        with self._lock:  # an interrupted run may still be in its last kernel
            self._memory.feed(feeds)
            for index, axis in enumerate(self.plan.axes):
                self._counts[index] = counts[axis]
            first = 0
            for stop in [*self._pauses, len(self._instructions)]:
                timings = ffi.NULL if seconds is None else ffi.from_buffer("double[]", seconds[first:].data)
                instructions = self._instructions + first
                failed = self._kernels.uz_run(self._pool, instructions, stop - first, self._counts, timings, cancelled)
                if failed >= 0:
                    self._pack_ops.raise_error()
                    raise self.plan.instructions[first + failed].index_error()
                if pause := self._pauses.get(stop):
                    pause.turn(counts)
                first = stop + 1
            return self._memory.results(counts)

    def _kept(self, c_type: str, value: object) -> Any:
        self._structs.append(ffi.new(c_type, value))
        return self._structs[-1]

    def _constant(self, name: str) -> int:
        return int(getattr(self._kernels, f"UZ_{name.upper()}"))

    def _instruction(self, instruction: Instruction) -> dict[str, object]:
        if isinstance(instruction.op, Pause):
            return {}
        call = call_for(instruction, self._precision)
        kernel = self._kernels.uz_kernel_number(call.kernel.encode())
        assert kernel >= 0, f"kernel.h does not list {call.kernel}"
        return {
            "kernel": kernel,
            "accumulate": instruction.accumulate,
            "tensor_count": len(call.operands),
            "tensors": self._kept("uz_tensor[]", [self._tensor(operand) for operand in call.operands]),
            "recipe": self._recipe(call.fused, call.recipe_operands) if call.fused else ffi.NULL,
            "pack_op": self._pack_ops.struct(instruction),
            "body": self._kept("uz_instruction[]", [self._instruction(one) for one in call.body]),
            "body_count": len(call.body),
            "ints": list(call.ints),
            "reals": list(call.reals),
        }

    def _tensor(self, operand: Operand) -> dict[str, object]:
        view = operand.view
        fields: dict[str, object] = {
            "data": ffi.cast("void *", self._memory.array(view).ctypes.data),
            "rank": len(operand.shape),
            "is_int": view.dtype == "int32",
            "shape": operand.shape,
            "strides": operand.strides,
            "axis": -1,
        }
        if view.axis:
            live = {"start": view.start, "capacity": view.shape[0], "factor": operand.shape[0] // view.shape[0]}
            fields.update(live, axis=self.plan.axes.index(view.axis))
        return fields

    def _recipe(self, fused: FusedProgram, operands: int) -> Any:
        steps = [(self._constant(step.formula), list(step.sources)) for step in fused.steps]
        return self._kept("uz_recipe *", (operands, len(fused.numbers), len(steps), fused.numbers, steps))
