"""Matrix products in which each row chooses its matrix.

The kernels take the rows expert by expert, in an `order` that all products over the same ids share.
"""

from dataclasses import dataclass

import numpy as np

from uzaleat.graph.ops.indexing import check_ids
from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.views import broadcast_to, reshape
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, fixed_length, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor

MAX_EXPERTS = 2**16


@dataclass(frozen=True)
class OrderByExpert(Op):
    """The places of the ids, counted through all their axes, in a stable sort. Ids of no expert go to the two ends."""

    experts: int

    reads = Layout.DENSE

    def infer(self, ids: Tensor) -> list[Spec]:
        return [Spec(ids.shape, "int32")]

    def reference(self, ids: Array) -> Array:
        return np.argsort(ids.clip(-1, self.experts), axis=None, stable=True).astype(np.int32).reshape(ids.shape)


@dataclass(frozen=True)
class ExpertMatmul(Op):
    """Each row of x [..., K] times the matrix of w [experts, K, N] that its id names, or times its transpose."""

    transposed: bool

    reads = Layout.DENSE

    def infer(self, x: Tensor, w: Tensor, ids: Tensor, order: Tensor) -> list[Spec]:
        return [Spec((*ids.shape, w.shape[1 if self.transposed else 2]))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        x, w, *routes = node.inputs
        sides = (grad, x) if self.transposed else (x, grad)
        grad_w = ExpertContract(fixed_length(w.shape, 0, "choose"))(*sides, *routes)
        return [ExpertMatmul(not self.transposed)(grad, w, *routes), grad_w, None, None]

    def reference(self, x: Array, w: Array, ids: Array, order: Array) -> Array:
        check_ids(ids, len(w))
        w = w.mT if self.transposed else w
        y = np.zeros((*ids.shape, w.shape[2]), x.dtype)
        for expert in np.unique(ids):
            y[ids == expert] = x[ids == expert] @ w[expert]
        return y


@dataclass(frozen=True)
class ExpertContract(Op):
    """[..., K] and [..., N] to [experts, K, N], summed over each expert's rows: the gradient of the weights."""

    experts: int

    reads = Layout.DENSE
    accumulates = True

    def infer(self, a: Tensor, b: Tensor, ids: Tensor, order: Tensor) -> list[Spec]:
        return [Spec((self.experts, a.shape[-1], b.shape[-1]))]

    def reference(self, a: Array, b: Array, ids: Array, order: Array) -> Array:
        check_ids(ids, self.experts)
        return np.array([a[ids == expert].T @ b[ids == expert] for expert in range(self.experts)])


@public
def expert_matmul(x: Tensor, w: Tensor, ids: Tensor) -> Tensor:
    """Each row of `x` times the matrix that its id picks from `w` of shape [experts, K, N]. Only those are computed.

    With `ids` of shape [tokens, chosen], the result is [tokens, chosen, N], and `x` is [tokens, chosen, K], or
    [tokens, K] if a token gives all its experts the same row. `ids` of shape [tokens] give [tokens, N].
    """
    require_float("expert_matmul", x, w)
    if ids.dtype != "int32":
        raise GraphError(f"expert_matmul takes whole-number ids (see top_k and to_int), and got {ids}")
    is_shared = len(ids.shape) > 1 and x.shape[:-1] == ids.shape[:-1]
    if len(w.shape) != 3 or w.axis or x.shape[-1:] != w.shape[1:2] or not (is_shared or x.shape[:-1] == ids.shape):
        raise GraphError(
            "expert_matmul takes x [..., K], w [experts, K, N] and one id, or a last axis of ids, for each row of x; "
            f"got {show(x.shape)}, {show(w.shape)} and {show(ids.shape)}"
        )
    if (experts := fixed_length(w.shape, 0, "choose")) > MAX_EXPERTS:
        raise GraphError(f"expert_matmul: there can be {MAX_EXPERTS:,} experts, and got {show(w.shape)}")
    if is_shared:
        x = broadcast_to(reshape(x, (*x.shape[:-1], 1, x.shape[-1])), (*ids.shape, x.shape[-1]))
    return ExpertMatmul(False)(x, w, ids, OrderByExpert(experts)(ids))
