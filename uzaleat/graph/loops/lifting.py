"""From a graph on one token's shapes to the same graph on many rows at once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from uzaleat.graph.loops.body import ROWS
from uzaleat.graph.ops.cumsum import Cumsum
from uzaleat.graph.ops.elementwise import Elementwise
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.matmul import BatchedMatmul, Matmul
from uzaleat.graph.ops.quantized import QuantizedGather, QuantizedMatmul
from uzaleat.graph.ops.reductions import Reduce, sum_
from uzaleat.graph.ops.views import Broadcast, Concat, Reshape, Slice, Transpose, broadcast_to, reshape
from uzaleat.graph.origin import GraphError
from uzaleat.graph.packs.call import PackCall
from uzaleat.graph.tensor import Node, Tensor


def _aligned(x: Tensor, rank: int) -> Tensor:
    """With `rank` axes after the rows, so that it broadcasts as it did without them."""
    return reshape(x, (ROWS, *[1] * (rank + 1 - len(x.shape)), *x.shape[1:])) if x.axis else x


def on_rows(x: Tensor, lifted: Mapping[Tensor, Tensor]) -> Tensor:
    """What has no rows of its own is the same in each."""
    return lifted[x] if x in lifted else broadcast_to(x, (ROWS, *x.shape))


def lift(node: Node, lifted: Mapping[Tensor, Tensor]) -> Sequence[Tensor]:
    """The outputs of a node of which some inputs have been lifted."""
    inputs, shape = [lifted.get(x, x) for x in node.inputs], node.outputs[0].shape
    match op := node.op:
        case Elementwise():
            return [op(*(_aligned(x, len(shape)) for x in inputs))]
        case Matmul() if inputs[1].axis:  # each row has its own matrix
            x, w = reshape(inputs[0], (*inputs[0].shape, 1)), inputs[1]
            return [sum_(x * _aligned(w, len(shape) + 1), -2)]
        case BatchedMatmul():
            return [op(*(on_rows(x, lifted) for x in node.inputs))]
        case Reshape() | Broadcast():
            return [
                op.with_shape((ROWS, *shape))(inputs[0] if isinstance(op, Reshape) else _aligned(inputs[0], len(shape)))
            ]
        case Reduce():
            return [replace(op, first=op.first + 1, last=op.last + 1)(*inputs)]
        case Transpose():
            return [Transpose(op.first + 1, op.second + 1)(*inputs)]
        case Slice() | Concat() | Cumsum():
            return [replace(op, axis=op.axis + 1)(*(on_rows(x, lifted) for x in node.inputs))]
        case Matmul() | Gather() if not inputs[isinstance(op, Matmul)].axis:
            return [op(*inputs)]
        case QuantizedMatmul() | QuantizedGather() if not any(x.axis for x in inputs[-len(op.layout.panel_parts) :]):
            return [op(*inputs)]
        case PackCall() if not op.sequence:
            given = list(zip(node.inputs, op.shared, strict=True))
            if any(shared and x in lifted for x, shared in given):
                raise GraphError(f"{op.entry.name}: a shared tensor cannot change from token to token", node.origin)
            return [op(*(x if shared else on_rows(x, lifted) for x, shared in given))]
        case _ if op.on_last_axis:
            return op.node(*inputs).outputs
    what = "look up rows of a value that changes" if isinstance(op, Gather) else f"use {op.label}"
    raise GraphError(f"the step of a scan sees one token, and cannot {what}; do that outside it", node.origin)
