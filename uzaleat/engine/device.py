"""A model's variables on a backend, and the plans that share them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from uzaleat.errors import UzaleatError
from uzaleat.graph import Axis, GraphError, Tensor
from uzaleat.graph.plan import ITEM_BYTES, Backend, Buffer, Program
from uzaleat.graph.planner import make_plan
from uzaleat.graph.shapes import DType
from uzaleat.graph.tensor import Array, Node


class Device:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._variables: dict[str, Buffer] = {}
        self._scratch: dict[int, Buffer] = {}  # plans run one at a time, so they share their scratch arenas
        self.bytes = 0  # of the variables and the scratch

    def _require_room(self, size: int) -> None:
        """A system may grant memory that it lacks, and end the process without a word when that is first written."""
        needed, limit = self.bytes + size, self.backend.limits.memory_bytes
        if needed > limit:
            raise UzaleatError(
                f"this model needs at least {needed >> 20:,} MiB of memory, and there is {limit >> 20:,} MiB; "
                "choose a smaller model or context"
            )

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        size = math.prod(shape) * ITEM_BYTES
        self._require_room(size)
        buffer = self.backend.allocate(shape, dtype)
        self.bytes += size
        return buffer

    def variable(self, name: str, shape: tuple[int, ...], dtype: DType = "float32") -> Buffer:
        """Zeros, the first time that it is asked for."""
        if name not in self._variables:
            self._variables[name] = self._allocate(shape, dtype)
        return self._variables[name]

    def adopt(self, name: str, values: Array) -> None:
        """Gives a variable these values. A new one on the CPU takes their very memory, such as a file's mapping."""
        if self.holds(name):
            self._variables[name].write(values)
            return
        self._require_room(values.nbytes)
        self._variables[name] = self.backend.hold(values)
        self.bytes += values.nbytes

    def _scratch_arena(self, index: int, size: int, temporary: bool) -> Buffer:
        if index not in self._scratch or self._scratch[index].shape[0] * ITEM_BYTES < size:
            if temporary:
                self._require_room(size)
                return self.backend.allocate((size // ITEM_BYTES,), "float32")
            self._scratch[index] = self._allocate((size // ITEM_BYTES,), "float32")
        return self._scratch[index]

    def holds(self, name: str) -> bool:
        return name in self._variables

    def forget(self, name: str) -> None:
        if buffer := self._variables.pop(name, None):
            self.bytes -= math.prod(buffer.shape) * ITEM_BYTES

    def load(
        self,
        outputs: Sequence[Tensor],
        effects: Sequence[Node],
        capacities: Mapping[Axis, int],
        chunks: tuple[Axis, int] | None = None,
        recomputes: bool = False,
        temporary: bool = False,
    ) -> Program:
        """A `temporary` plan works in the scratch that there is, and what more it takes is freed with it."""
        limits, plan = self.backend.limits, None
        if temporary and self._scratch:
            with suppress(GraphError):  # one tensor is larger than that
                within = replace(limits, arena_bytes=self._scratch[0].shape[0] * ITEM_BYTES)
                plan = make_plan(outputs, effects, capacities, within, chunks, recomputes)
        plan = plan or make_plan(outputs, effects, capacities, limits, chunks, recomputes)
        variables = {name: self.variable(name, view.shape, view.dtype) for name, view in plan.variables.items()}
        scratch = [self._scratch_arena(*arena, temporary) for arena in enumerate(plan.arenas[plan.own_arenas :])]
        self._require_room(sum(plan.arenas[: plan.own_arenas]))
        return self.backend.load(plan, variables, scratch)
