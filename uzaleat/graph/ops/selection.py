"""The largest values of each row, and where they are."""

from dataclasses import dataclass

import numpy as np

from uzaleat.graph.intervals import Interval
from uzaleat.graph.ops.creation import arange
from uzaleat.graph.ops.elementwise import equal, where
from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.ops.views import reshape, transpose
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, axis_index, fixed_length, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor

MAX_WIDTH = 2**21


@dataclass(frozen=True)
class TopK(Op):
    """Gives the values, the largest first, and their indices. NaN counts as largest, and ties go to the lower index."""

    k: int

    reads = Layout.DENSE

    def infer(self, x: Tensor) -> list[Spec]:
        shape = (*x.shape[:-1], self.k)
        return [Spec(shape), Spec(shape, "int32")]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        (x,), column = node.inputs, (*grad.shape, 1)
        is_chosen = equal(reshape(node.outputs[1], column), arange(fixed_length(x.shape, -1, "rank")))
        return [sum_(where(is_chosen, reshape(grad, column), 0), -2)]

    def reference(self, x: Array) -> tuple[Array, Array]:
        indices = np.lexsort((-x, ~np.isnan(x)))[..., : self.k]
        return np.take_along_axis(x, indices, -1), indices.astype(np.int32)


@public
def top_k(x: Tensor, k: int) -> list[Tensor]:
    """`[values, indices]` of the `k` largest along the last axis, the largest first. Ties go to the lower index."""
    require_float("top_k", x)
    width = fixed_length(x.shape, -1, "rank")
    if not 1 <= k <= width:
        raise GraphError(f"top_k: k must be from 1 to the {width} of {show(x.shape)}, not {k}")
    if width > MAX_WIDTH:
        raise GraphError(f"top_k: the last axis can be {MAX_WIDTH:,} long, and got {show(x.shape)}")
    node = TopK(k).node(x)
    node.intervals = (None, Interval(0.0, width - 1.0))
    return list(node.outputs)


@public
def argmax(x: Tensor, axis: int = -1, keepdims: bool = False) -> Tensor:
    """The index of the largest value along `axis`, as a whole number. Ties go to the lower index."""
    fixed_length(x.shape, axis := axis_index(x.shape, axis), "take argmax")
    kept = transpose(top_k(transpose(x if x.dtype == "float32" else x * 1.0, axis, -1), 1)[1], axis, -1)
    return kept if keepdims else reshape(kept, x.shape[:axis] + x.shape[axis + 1 :])
