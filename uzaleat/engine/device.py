"""A model's variables on a backend, and the plans that share them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from uzaleat.engine.precomputing import Expression, Precomputed
from uzaleat.engine.streaming import WINDOWS, Stream
from uzaleat.engine.weights import Holder, bytes_in
from uzaleat.errors import UzaleatError
from uzaleat.graph import Axis, GraphError, Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.updates import Assign
from uzaleat.graph.plan import ITEM_BYTES, Backend, Buffer, Plan, Program
from uzaleat.graph.planner import make_plan
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.shapes import DType
from uzaleat.graph.tensor import Array, Node, nodes_behind
from uzaleat.system.memory import machine_memory, resident_bytes


@dataclass
class _Refreshing:
    """A program that reads precomputed values."""

    program: Program
    refresh: Callable[[], None]

    def run(self, feeds: Mapping[str, Array], counts: Mapping[Axis, int]) -> list[Array]:
        self.refresh()
        return self.program.run(feeds, counts)


class Planned(NamedTuple):
    """A plan that has taken no memory yet."""

    plan: Plan
    expressions: Sequence[Expression]  # that it reads
    temporary: bool


class Device:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._variables: dict[str, Buffer] = {}
        self._scratch: dict[int, Buffer] = {}  # plans run one at a time, so they share their scratch arenas
        self.bytes = 0  # of the variables and the scratch
        self.precomputed_bytes = 0  # of those
        self._expressions: list[Expression] = []  # that its plans read
        self._fillers: list[Program] = []  # which compute those in fp32
        self._is_fresh = False  # they are of the weights as they are
        self.stream, self.small_chunks = Stream(backend), False

    def leave_on_disk(self, matrices: Sequence[Sequence[Holder]], window_bytes: int) -> None:
        """Before they are given values. Each is the parts of a quantized matrix that never changes."""
        self.bytes -= self.stream.staging_bytes
        self.stream = Stream(self.backend, matrices, window_bytes)
        self.bytes += self.stream.staging_bytes

    def _require_room(self, size: int) -> None:
        """A system may grant memory that it lacks, and end the process without a word when that is first written."""
        needed, limit = self.bytes + size, self.backend.limits.memory_bytes
        if needed > limit:
            raise UzaleatError(
                f"this model needs at least {needed >> 20:,} MiB of memory, and there is {limit >> 20:,} MiB; "
                "choose a smaller model or context"
            )

    def spare_bytes(self, unwritten: int = 0) -> int:
        """What it could still take now. The machine counts as free what it holds and has left `unwritten`."""
        limits = self.backend.limits
        spare = min(limits.memory_bytes, limits.free_bytes) - self.bytes
        free = machine_memory().free - resident_bytes() - unwritten
        return max(0, min(spare, free) if limits.shares_memory else spare)

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        size = math.prod(shape) * ITEM_BYTES
        self._require_room(size)
        buffer = self.backend.allocate(shape, dtype)
        self.bytes += size
        return buffer

    def variable(self, name: str, shape: tuple[int, ...], dtype: DType = "float32") -> Buffer:
        """Zeros, the first time that it is asked for. The caller may write it, until a plan next runs."""
        self.changed()
        return self.stream.buffers.get(name) or self._variable(name, shape, dtype)

    def changed(self) -> None:
        """The weights may have, so what was precomputed from them is computed again when it is next needed."""
        self._is_fresh = False

    def _variable(self, name: str, shape: tuple[int, ...], dtype: DType) -> Buffer:
        if name not in self._variables:
            self._variables[name] = self._allocate(shape, dtype)
        return self._variables[name]

    def adopt(self, name: str, values: Array) -> None:
        """Gives a variable these values. A new one on the CPU takes their very memory, such as a file's mapping."""
        self.changed()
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

    def resize(self, name: str, shape: tuple[int, ...], moves: Sequence[tuple[int, int, int]]) -> None:
        """Gives a variable other rows. A move keeps some of the old: their first, its new place, and their number."""
        old, width = self._variables[name], math.prod(shape[1:])
        self.forget(name)
        new = self._variable(name, shape, old.dtype)
        for source, target, rows in moves:
            new.write_part(target * width, old.read_part(source * width, rows * width))

    def load(
        self,
        outputs: Sequence[Tensor],
        effects: Sequence[Node],
        capacities: Mapping[Axis, int],
        chunks: tuple[Axis, int] | None = None,
        recomputes: bool = False,
        temporary: bool = False,
    ) -> Program:
        return self.start(self.plan(outputs, effects, capacities, chunks, recomputes, temporary))

    def plan(
        self,
        outputs: Sequence[Tensor],
        effects: Sequence[Node],
        capacities: Mapping[Axis, int],
        chunks: tuple[Axis, int] | None = None,
        recomputes: bool = False,
        temporary: bool = False,
    ) -> Planned:
        """A `temporary` plan works in the scratch that there is, and what more it takes is freed with it."""
        limits, plan = self.backend.limits, None
        if self.stream.buffers:
            outputs, effects = rewrite(outputs, effects, self.stream.rule)
            limits = replace(limits, last_stage=self._last_stage)
        if temporary and self._scratch:
            with suppress(GraphError):  # one tensor is larger than that
                within = replace(limits, arena_bytes=self._scratch[0].shape[0] * ITEM_BYTES)
                plan = make_plan(outputs, effects, capacities, within, chunks, recomputes)
        plan = plan or make_plan(outputs, effects, capacities, limits, chunks, recomputes)
        ops = (node.op for node in nodes_behind([*(y.node for y in outputs), *effects]))
        return Planned(plan, [*dict.fromkeys(op.expression for op in ops if isinstance(op, Precomputed))], temporary)

    def _last_stage(self, plan: Plan) -> None:
        if own := self.backend.limits.last_stage:
            own(plan)
        self.stream.add_stages(plan)

    def bytes_to_start(self, plan: Plan) -> int:
        """Of its own arenas, and of the scratch that it needs larger."""
        held = {index: arena.shape[0] * ITEM_BYTES for index, arena in self._scratch.items()}
        return sum(size for index, size in enumerate(plan.arenas, -plan.own_arenas) if size > held.get(index, 0))

    def start(self, planned: Planned) -> Program:
        plan, read, temporary = planned
        variables = {
            name: self.stream.windows[name] if name in WINDOWS else self._variable(name, view.shape, view.dtype)
            for name, view in plan.variables.items()
        }
        scratch = [self._scratch_arena(*arena, temporary) for arena in enumerate(plan.arenas[plan.own_arenas :])]
        self._require_room(sum(plan.arenas[: plan.own_arenas]))
        program = self.stream.feeding(self.backend.load(plan, variables, scratch), plan)
        if not read:
            return program
        self._add_expressions([one for one in read if one not in self._expressions])
        return _Refreshing(program, self._refresh)

    def _add_expressions(self, expressions: Sequence[Expression]) -> None:
        """Those in fp32 share one plan, which stores each as soon as it has it."""
        whole = {one.value: one.holders[0] for one in expressions if not one.quantized}
        stores: list[Node] = []

        def stored(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            pairs = zip(node.outputs, outputs := node.again(inputs).outputs, strict=True)
            stores.extend(Assign().node(Variable(*whole[old])(), new) for old, new in pairs if old in whole)
            return outputs

        rewrite(list(whole), [], stored)
        self._fillers += [self.load([], stores, {})] if stores else []
        for one in expressions:
            self.changed()
            self._expressions.append(one)
            self.precomputed_bytes += bytes_in(one.holders)

    def _refresh(self) -> None:
        if self._is_fresh:
            return
        for program in self._fillers:
            program.run({}, {})
        for one in self._expressions:
            if one.quantized:  # it passes through the host, as a weight does on its way in
                parts = one.quantized.pack(self.read(one.value))
                for holder, part in zip(one.holders, parts.values(), strict=True):
                    self._variable(*holder).write(part)
        self._is_fresh = True

    def read(self, value: Tensor) -> Array:
        """Of a tensor that follows from its variables."""
        return self.load([value], [], {}, temporary=True).run({}, {})[0]
