"""Matrix products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.graph.ops.creation import arange
from uzaleat.graph.ops.elementwise import to_int
from uzaleat.graph.ops.experts import expert_matmul
from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.views import Transpose, broadcast_to, reshape, transpose
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Shape, Spec, broadcast_shapes, fixed_size, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor

MAX_BATCHED_SIDE = 2**15


def _product(a: Array, b: Array) -> Array:
    """In doubles: how BLAS rounds a row of floats depends on the CPU, and on the rows around it."""
    return np.asarray(np.matmul(a, b, dtype=np.float64), np.result_type(a, b))


@dataclass(frozen=True)
class Matmul(Op):
    """[..., K] times [K, N]."""

    reads = Layout.MATRIX

    def infer(self, x: Tensor, w: Tensor) -> list[Spec]:
        require_float("matmul", x, w)
        if x.shape[-1:] != w.shape[:1]:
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


@dataclass(frozen=True)
class BatchedMatmul(Op):
    """[..., M, K] times [..., K, N], with the same axes in front. Either may be given transposed."""

    a_transposed: bool = False
    b_transposed: bool = False

    kernel = "batched_matmul"

    def infer(self, a: Tensor, b: Tensor) -> list[Spec]:
        rows, columns = a.shape[-1 if self.a_transposed else -2], b.shape[-2 if self.b_transposed else -1]
        return [Spec((*a.shape[:-2], rows, columns))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        (a, b), ta, tb = node.inputs, self.a_transposed, self.b_transposed
        return [
            BatchedMatmul(tb, True)(b, grad) if ta else BatchedMatmul(False, not tb)(grad, b),
            BatchedMatmul(True, ta)(grad, a) if tb else BatchedMatmul(not ta, False)(a, grad),
        ]

    def numbers_for_kernel(self) -> tuple[list[int], list[float]]:
        return [self.a_transposed, self.b_transposed], []

    def operations(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> float:
        return 2 * math.prod(shapes[0]) * shapes[-1][-1]

    def reference(self, a: Array, b: Array) -> Array:
        return _product(a.mT if self.a_transposed else a, b.mT if self.b_transposed else b)


def _as_it_lies(x: Tensor, batch: Shape) -> tuple[Tensor, bool]:
    """With the batch's axes in front, and whether it is given transposed."""
    op, last = x.node.op, len(x.shape) - 1
    is_transposed = isinstance(op, Transpose) and {op.first, op.second} == {last - 1, last}
    x = x.node.inputs[0] if is_transposed else x
    return broadcast_to(x, (*batch, *x.shape[-2:])), is_transposed


def _by_weights(x: Tensor, w: Tensor, batch: Shape) -> Tensor:
    """Each matrix of `w` serves all the tokens, so the rows are routed to it as to an expert."""
    if len(w.shape) == 2:
        return Matmul()(x, w)
    ids = reshape(to_int(arange(count := fixed_size(w.shape[:-2]))), (*w.shape[:-2], 1))
    x = broadcast_to(x, (*batch, *x.shape[-2:]))
    return expert_matmul(x, reshape(w, (count, *w.shape[-2:])), broadcast_to(ids, x.shape[:-1]))


def _within_tokens(x: Tensor, w: Tensor) -> Tensor:
    """`matmul` where `w` is no single matrix. The tokens aside, the rules are NumPy's."""
    require_float("matmul", x, w)
    fault = GraphError(
        "matmul takes [..., M, K] and [..., K, N], or a vector in place of either, after any tokens; "
        f"got {show(x.shape)} and {show(w.shape)}"
    )
    own_x, own_w = (t.shape[bool(t.axis) :] for t in (x, w))
    if not own_x or not own_w or own_x[-1] != own_w[-2:][0]:
        raise fault
    sides = (1, *own_x)[-2:], own_w[-2:] if len(own_w) > 1 else (*own_w, 1)
    if max(fixed_size((side,)) for matrix in sides for side in matrix) > MAX_BATCHED_SIDE:
        raise GraphError(f"matmul: within a token, a matrix's side can be {MAX_BATCHED_SIDE:,} long; got {x} and {w}")
    try:
        between = broadcast_shapes(own_x[:-2], own_w[:-2])
    except GraphError:
        raise fault from None
    batch = (*filter(None, [x.axis or w.axis]), *between)

    def as_matrices(t: Tensor, own: Shape, matrix: Shape) -> Tensor:
        front: Shape = (t.axis, *[1] * (len(between) - len(own[:-2]))) if t.axis else ()
        return reshape(t, (*front, *own[:-2], *matrix))

    a, b = map(as_matrices, (x, w), (own_x, own_w), sides)
    if not b.axis and (a.axis or not between):
        y = _by_weights(a, b, batch)
    elif b.axis and not a.axis:
        y = transpose(_by_weights(transpose(b), transpose(a), batch))
    else:
        (a, a_transposed), (b, b_transposed) = _as_it_lies(a, batch), _as_it_lies(b, batch)
        y = BatchedMatmul(a_transposed, b_transposed)(a, b)
    return reshape(y, (*batch, *own_x[-2:-1], *own_w[1:][-1:]))


@public
def matmul(x: Tensor, w: Tensor) -> Tensor:
    """`x` of shape [..., K] times the matrix `w` of shape [K, N]. A `transpose` of `w` costs nothing.

    Two activations are multiplied within each token, by NumPy's rules for the axes after the tokens:
    [tokens, M, K] times [tokens, K, N] is [tokens, M, N]. So are stacks of matrices, such as a `w` of [heads, K, N].
    """
    return Matmul()(x, w) if len(w.shape) == 2 and not w.axis else _within_tokens(x, w)
