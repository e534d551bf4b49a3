"""Turns chains of elementwise ops, and a reduction that follows one, into small programs."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from uzaleat.graph.ops.elementwise import Elementwise, compute
from uzaleat.graph.ops.leaves import Number
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.reductions import Reduce
from uzaleat.graph.origin import traced_at
from uzaleat.graph.plan import Limits
from uzaleat.graph.shapes import DType, Spec, broadcast_shapes, fixed_size
from uzaleat.graph.tensor import Array, Layout, Node, Op, Tensor, nodes_behind

# A result that several programs need is computed again in each, not stored, if it is this cheap.
_CHEAP = frozenset({"add", "subtract", "multiply", "maximum", "minimum", "less", "less_equal", "square", "abs"})


class Step(NamedTuple):
    formula: str
    sources: tuple[int, ...]


@dataclass(frozen=True)
class FusedProgram:
    """A fused program. Values are numbered: the operands, then `numbers`, then each step's. The last is the result."""

    numbers: tuple[float, ...]
    steps: tuple[Step, ...]

    def run(self, operands: Sequence[Array]) -> Array:
        return self.values(operands)[-1]

    def values(self, operands: Sequence[Array]) -> list[Array]:
        with np.errstate(over="ignore"):
            values = [*operands, *(np.array(number, np.float32) for number in self.numbers)]
        for step in self.steps:
            values.append(compute(step.formula, *(values[source] for source in step.sources)))
        return values


COPY = FusedProgram((), ())
ADD = FusedProgram((), (Step("add", (0, 1)),))
ZERO = FusedProgram((0.0,), ())


@dataclass(frozen=True)
class Map(Op):
    fused: FusedProgram
    dtype: DType = "float32"

    reads = writes = Layout.ANY
    overwrites = tuple(range(16))

    def infer(self, *operands: Tensor) -> list[Spec]:
        return [Spec(broadcast_shapes(*(operand.shape for operand in operands)), self.dtype)]

    def reference(self, *operands: Array) -> Array:
        return self.fused.run(operands)


@dataclass(frozen=True)
class MapReduce(Op):
    fused: FusedProgram
    reduce: Reduce

    reads = Layout.ANY

    def infer(self, *operands: Tensor) -> list[Spec]:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return [Spec(shape[: self.reduce.first] + shape[self.reduce.last :])]

    def reference(self, *operands: Array) -> Array:
        return self.reduce.reference(self.fused.run(operands))


@dataclass(frozen=True)
class MapSum(MapReduce):
    accumulates = True


class _Group:
    """The nodes that one program computes, and the tensors that it reads."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.shape = (root.inputs if isinstance(root.op, Reduce) else root.outputs)[0].shape
        self.members = [root] if isinstance(root.op, Elementwise) else []  # last first
        self.sources = dict.fromkeys(root.inputs)

    def sources_with(self, node: Node) -> dict[Tensor, None]:
        return dict.fromkeys(tensor for tensor in (*self.sources, *node.inputs) if tensor is not node.outputs[0])

    def has_room_for(self, node: Node, limits: Limits) -> bool:
        sources = self.sources_with(node)
        return (
            node.outputs[0].shape == self.shape
            and len(_operands(sources)) < limits.operands
            and len(sources) + len(self.members) < limits.program_values
        )

    def absorb(self, node: Node) -> None:
        self.sources = self.sources_with(node)
        self.members.append(node)

    def fused(self, new: Mapping[Tensor, Tensor]) -> Node:
        operands = _operands(self.sources)
        numbers = {tensor: tensor.node.op.number for tensor in self.sources if isinstance(tensor.node.op, Number)}
        values, steps = {x: number for number, x in enumerate([*operands, *numbers])}, []
        for node in reversed(self.members):
            assert isinstance(node.op, Elementwise)
            steps.append(Step(node.op.formula, tuple(values[x] for x in node.inputs)))
            values[node.outputs[0]] = len(values)
        fused, op = FusedProgram(tuple(map(float, numbers.values())), tuple(steps)), self.root.op
        if isinstance(op, Reduce):
            op = MapSum(fused, op) if op.kind == "sum" else MapReduce(fused, op)
        else:
            op = Map(fused, self.root.outputs[0].dtype)
        with traced_at(self.root.origin):
            return op.node(*(new[tensor] for tensor in operands))


def _operands(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not isinstance(tensor.node.op, Number)]


def _is_cheap(node: Node) -> bool:
    """Whether computing it again reads no more memory than loading its result would."""
    assert isinstance(node.op, Elementwise)
    y = node.outputs[0]
    large = {x for x in node.inputs if x.axis == y.axis and fixed_size(x.shape) == fixed_size(y.shape)}
    return node.op.formula in _CHEAP and len(large) <= 1


def _grouped(nodes: Sequence[Node], outputs: Sequence[Tensor], limits: Limits) -> dict[Node, _Group | None]:
    """The nodes that remain, each with its program if it has one."""
    stored = set(outputs)  # tensors that must reach memory
    readers: defaultdict[Tensor, dict[_Group, None]] = defaultdict(dict)
    groups: dict[Node, _Group] = {}
    absorbed = set()
    for node in reversed(nodes):
        hosts = list(readers[node.outputs[0]]) if node.outputs else []
        if (
            isinstance(node.op, Elementwise)
            and node.outputs[0] not in stored
            and (len(hosts) == 1 or _is_cheap(node))
            and all(group.has_room_for(node, limits) for group in hosts)
        ):
            absorbed.add(node)
            for group in hosts:
                group.absorb(node)
        elif isinstance(node.op, Elementwise | Reduce):
            groups[node] = _Group(node)
            hosts = [groups[node]]
        else:
            stored.update(node.inputs)
            continue
        for tensor in node.inputs:
            readers[tensor].update(dict.fromkeys(hosts))
    return {node: groups.get(node) for node in nodes if node not in absorbed}


def fuse(
    outputs: Sequence[Tensor], effects: Sequence[Node], limits: Limits, asides: Sequence[Tensor] = ()
) -> tuple[list[Tensor], list[Node]]:
    """The same graph with every `Elementwise` and `Reduce` inside a `Map` or a `MapReduce`.

    The `asides` follow the outputs, and change none of their kernels: they compute again what those do not store. That
    takes in a matmul, which a GPU may join to the sum after it only while nothing else reads it.
    """
    main = _grouped(nodes_behind([*(tensor.node for tensor in outputs), *effects]), outputs, limits)
    own, pending = set(), [y.node for y in asides]
    while pending:
        if (node := pending.pop()) not in own and (node not in main or isinstance(node.op, Matmul)):
            own.add(node)
            pending += [x.node for x in node.inputs]
    aside = _grouped(sorted(own, key=lambda node: node.serial), asides, limits)

    new: dict[Tensor, Tensor] = {}
    new_aside = ChainMap[Tensor, Tensor]({}, new)
    made: dict[Node, Node] = {}
    for node in sorted({*main, *aside}, key=lambda node: node.serial):
        for groups, tensors in ((aside, new_aside), (main, new)):
            if node in groups:
                group = groups[node]
                made[node] = group.fused(tensors) if group else node.again([tensors[x] for x in node.inputs])
                tensors.update(zip(node.outputs, made[node].outputs, strict=True))
    return [*(new[y] for y in outputs), *(new_aside[y] for y in asides)], [made[node] for node in effects]
