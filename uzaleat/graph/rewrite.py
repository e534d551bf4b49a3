"""Making a changed copy of a graph."""

from collections.abc import Callable, Sequence

from uzaleat.graph.ops.leaves import Constant
from uzaleat.graph.origin import traced_at
from uzaleat.graph.tensor import Node, Op, Tensor, nodes_behind

# Given a node and the new versions of its inputs: the outputs that replace its own, or None to keep its op.
Rule = Callable[[Node, Sequence[Tensor]], Sequence[Tensor] | None]

SMALL_CONSTANT = 4096


class Rewrite:
    """The graph behind `roots`, made again in the same order under `rule`."""

    def __init__(self, roots: Sequence[Node], rule: Rule) -> None:
        self._tensors: dict[Tensor, Tensor] = {}
        self._effects: dict[Node, Node] = {}
        for node in nodes_behind(roots):
            inputs = [self._tensors[tensor] for tensor in node.inputs]
            with traced_at(node.origin):
                outputs = rule(node, inputs)
            if outputs is None:
                self._effects[node] = node.again(inputs)
                outputs = self._effects[node].outputs
            self._tensors.update(zip(node.outputs, outputs, strict=False))

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self._tensors[tensor]

    def effect(self, node: Node) -> Node:
        return self._effects[node]


def rewrite(outputs: Sequence[Tensor], effects: Sequence[Node], rule: Rule) -> tuple[list[Tensor], list[Node]]:
    new = Rewrite([*(tensor.node for tensor in outputs), *effects], rule)
    return [new[tensor] for tensor in outputs], [new.effect(node) for node in effects]


def merge_repeats() -> Rule:
    """A rule under which equal ops on the same inputs become one node."""
    seen: dict[tuple[object, ...], Sequence[Tensor]] = {}

    def identity(op: Op) -> object:
        if isinstance(op, Constant) and op.array.size <= SMALL_CONSTANT:
            return op.array.shape, op.array.dtype, op.array.tobytes()
        return op

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not node.outputs:
            return None
        key = (identity(node.op), *inputs)
        if (outputs := seen.get(key)) is None:
            outputs = seen[key] = node.again(inputs).outputs
        return outputs

    return rule
