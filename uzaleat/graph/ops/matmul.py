"""Matrix products."""

from dataclasses import dataclass

import numpy as np

from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.views import transpose
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor


def _product(a: Array, b: Array) -> Array:
    """In doubles: how BLAS rounds a row of floats depends on the CPU, and on the rows around it."""
    return np.asarray(np.matmul(a, b, dtype=np.float64), np.result_type(a, b))


@dataclass(frozen=True)
class Matmul(Op):
    """[..., K] times [K, N]."""

    reads = Layout.MATRIX

    def infer(self, x: Tensor, w: Tensor) -> list[Spec]:
        require_float("matmul", x, w)
        if len(w.shape) != 2 or w.axis or x.shape[-1:] != w.shape[:1]:
            raise GraphError(f"matmul takes [..., K] and [K, N], and got {show(x.shape)} and {show(w.shape)}")
        return [Spec((*x.shape[:-1], w.shape[1]))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        x, w = node.inputs
        grad_w = Contract()(x, grad)  # first, so that x is free for reuse when its gradient is made
        return [self(grad, transpose(w)), grad_w]

    def reference(self, x: Array, w: Array) -> Array:
        return _product(x, w)


@dataclass(frozen=True)
class Contract(Op):
    """[..., K] and [..., N] to [K, N], summed over the leading axes: the gradient of a weight."""

    reads = Layout.MATRIX
    accumulates = True

    def infer(self, a: Tensor, b: Tensor) -> list[Spec]:
        return [Spec((a.shape[-1], b.shape[-1]))]

    def reference(self, a: Array, b: Array) -> Array:
        return _product(a.reshape(-1, a.shape[-1]).T, b.reshape(-1, b.shape[-1]))


@public
def matmul(x: Tensor, w: Tensor) -> Tensor:
    """`x` of shape [..., K] times the matrix `w` of shape [K, N]. A `transpose` of `w` costs nothing."""
    return Matmul()(x, w)
