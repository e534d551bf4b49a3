"""A piece of graph that can be built again on other tensors."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from uzaleat.graph.ops.leaves import Number
from uzaleat.graph.origin import GraphError, Origin, traced_at
from uzaleat.graph.shapes import Axis, Dim, Spec
from uzaleat.graph.tensor import Array, Node, Op, ShapedOp, Tensor

# The first axis of a body that treats each row alike, and so can run on one turn's rows or on those of all turns.
ROWS = Axis("rows")


@dataclass(frozen=True)
class Slot(Op):
    """Stands for an argument while a body is traced."""

    spec: Spec
    number: int = field(default_factory=itertools.count().__next__)

    external = True

    def infer(self) -> list[Spec]:
        return [self.spec]


def refuse_slots(nodes: Sequence[Node]) -> None:
    """For a graph that is to be run, into which a step may have let one of its own tensors escape."""
    for node in nodes:
        if isinstance(node.op, Slot):
            message = "a tensor within this scan's step has no values of its own; return it as the step's output"
            raise GraphError(message, node.origin)


def slot_like(x: Tensor) -> Tensor:
    return Slot(Spec(x.shape, x.dtype))()


def nodes_between(slots: Iterable[Tensor], results: Iterable[Tensor]) -> list[Node]:
    """What the results need, short of the slots, in running order."""
    known, found = set(slots), set()
    pending = list(results)
    while pending:
        x = pending.pop()
        if x not in known and x.node not in found:
            found.add(x.node)
            pending += x.node.inputs
    return sorted(found, key=lambda node: node.serial)


def depending_on(slots: Iterable[Tensor], nodes: Iterable[Node]) -> list[Node]:
    reached, found = set(slots), []
    for node in nodes:
        if reached.intersection(node.inputs):
            reached.update(node.outputs)
            found.append(node)
    return found


def borrowed(slots: Sequence[Tensor], nodes: Sequence[Node], results: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that these nodes and results take from elsewhere. Numbers stay with them, to be fused."""
    own = {*slots, *(y for node in nodes for y in node.outputs)}
    used = dict.fromkeys([*(x for node in nodes for x in node.inputs), *results])
    return [x for x in used if x not in own and not isinstance(x.node.op, Number)]


def _with_rows(op: Op, rows: Dim) -> Op:
    return op.with_shape((rows, *op.shape[1:])) if isinstance(op, ShapedOp) and op.shape[:1] == (ROWS,) else op


@dataclass(frozen=True)
class Body:
    """Values are numbered: the slots, then each step's outputs. Bodies of one structure are equal."""

    slots: tuple[Spec, ...]
    steps: tuple[tuple[Op, tuple[int, ...]], ...]
    results: tuple[int, ...]
    origins: tuple[Origin | None, ...] = field(compare=False, repr=False)

    @classmethod
    def between(cls, slots: Sequence[Tensor], results: Sequence[Tensor]) -> "Body":
        """Any tensors can be the slots, as long as the results need nothing else but numbers."""
        nodes = nodes_between(slots, results)
        values = [*slots, *(y for node in nodes for y in node.outputs)]
        numbers = {x: number for number, x in reversed(list(enumerate(values)))}
        return cls(
            tuple(Spec(x.shape, x.dtype) for x in slots),
            tuple((node.op, tuple(numbers[x] for x in node.inputs)) for node in nodes),
            tuple(numbers[x] for x in results),
            tuple(node.origin for node in nodes),
        )

    def call(self, arguments: Sequence[Tensor], rows: Dim = ROWS) -> list[Tensor]:
        values = list(arguments)
        for (op, sources), origin in zip(self.steps, self.origins, strict=True):
            with traced_at(origin):
                values += _with_rows(op, rows).node(*(values[source] for source in sources)).outputs
        return [values[result] for result in self.results]

    def opened(self, rows: Dim = ROWS) -> tuple[list[Tensor], list[Tensor]]:
        """New slots, and the results on them."""
        specs = (spec._replace(shape=(rows, *spec.shape[1:])) if ROWS in spec.shape else spec for spec in self.slots)
        slots = [Slot(spec)() for spec in specs]
        return slots, self.call(slots, rows)

    def reference(self, arguments: Sequence[Array], rows: int) -> list[Array]:
        values = list(arguments)
        for op, sources in self.steps:
            if isinstance(op, Number):
                values.append(np.array(op.number, values[0].dtype))
            else:
                made = _with_rows(op, rows).reference(*(values[source] for source in sources))
                values += made if isinstance(made, tuple) else [made]
        return [values[result] for result in self.results]
