"""Adds one product straight to another, as LoRA's is to its matrix's, which saves a tensor and a pass over memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from uzaleat.graph.ops.elementwise import Elementwise
from uzaleat.graph.ops.matmul import Contract, Matmul
from uzaleat.graph.ops.quantized import QuantizedMatmul
from uzaleat.graph.ops.views import transpose
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.shapes import Spec, fixed_size
from uzaleat.graph.tensor import Node, Op, Tensor, nodes_behind

THIN = 16  # columns, as many as the widest vector has lanes


@dataclass(frozen=True)
class AddProduct(Op):
    """Its first input, plus the product of the others. It works in place where the first ends here."""

    product: Op

    def infer(self, addend: Tensor, *factors: Tensor) -> list[Spec]:
        return [Spec(addend.shape)]


def _can_add(op: Op) -> bool:
    return isinstance(op, Matmul) or (isinstance(op, QuantizedMatmul) and op.transposed)


def accumulate_products(
    outputs: Sequence[Tensor], effects: Sequence[Node], asides: Sequence[Tensor]
) -> tuple[list[Tensor], list[Node]]:
    """The outputs and then the asides, on which no choice depends; and the effects."""
    nodes = nodes_behind([*(y.node for y in outputs), *effects])
    uses = Counter([*outputs, *(x for node in nodes for x in node.inputs)])

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if (
            isinstance(op := node.op, Contract)
            and fixed_size(inputs[1].shape[-1:]) <= THIN < fixed_size(inputs[0].shape[-1:]) // THIN
        ):
            return [transpose(op(*inputs[::-1]))]  # so that the lanes run along its long side
        is_sum = isinstance(op, Elementwise) and op.formula == "add" and inputs[0].shape == inputs[1].shape
        if not is_sum or any(uses[x] != 1 for x in node.inputs) or not uses[node.outputs[0]]:
            return None
        first, second = sorted(inputs, key=lambda x: (_can_add(x.node.op), x.node.serial))
        if _can_add(second.node.op) and isinstance(first.node.op, Matmul | QuantizedMatmul | AddProduct):
            return [AddProduct(second.node.op)(first, *second.node.inputs)]
        return None

    return rewrite([*outputs, *asides], effects, rule)
