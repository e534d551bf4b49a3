"""Attention within segments, and its key and value cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.sequence import segments_of
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, fixed_length, show
from uzaleat.graph.tensor import Array, DecodeState, Gradients, Layout, Node, Op, Tensor

MAX_HEAD_WIDTH = 1024


@dataclass(frozen=True)
class AttentionSpec:
    """Which keys a query sees, and the factor on their scores."""

    causal: bool
    window: int  # keys this far away or further are hidden; 0 hides none
    scale: float

    def pairs(self, length: int) -> int:
        """The number of query and key pairs in one segment."""
        reach = min(self.window or length, length)
        behind = reach * (reach + 1) // 2 + (length - reach) * reach
        return behind if self.causal else 2 * behind - length

    def scores(self, q: Array, k: Array, first: int = 0) -> Array:
        """[heads, queries, keys], for queries that start at position `first` and keys that start at 0."""
        distance = first + np.arange(len(q))[:, None] - np.arange(len(k))
        hidden = (self.causal & (distance < 0)) | (bool(self.window) & (abs(distance) >= self.window))
        return np.where(hidden, -np.inf, self.scale * np.einsum("qhd,khd->hqk", q, _for_each_head(k, q)))

    def attend(self, q: Array, k: Array, v: Array, first: int = 0) -> tuple[Array, Array]:
        scores = self.scores(q, k, first)
        peak = scores.max(-1, keepdims=True)
        weights = np.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        return np.einsum("hqk,khd->qhd", weights / total, _for_each_head(v, q)), (peak + np.log(total))[..., 0].T


def _for_each_head(shared: Array, q: Array) -> Array:
    return shared.repeat(q.shape[1] // shared.shape[1], axis=1)


def _spans(segments: Array) -> Iterator[slice]:
    return (slice(start, start + length) for start, length, _, _ in segments)


@dataclass(frozen=True)
class _Attending(Op):
    spec: AttentionSpec

    sequence = True
    products: ClassVar[int] = 2  # for each query and key

    def numbers_for_kernel(self) -> tuple[list[int], list[float]]:
        return [self.spec.causal, self.spec.window], [self.spec.scale]

    def operations(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> float:
        return 2 * self.products * math.prod(shapes[0][1:]) * sum(map(self.spec.pairs, lengths))

    def make_valid(self, *inputs: Array) -> None:
        """Sharp scores would magnify rounding."""
        inputs[0][...] /= max(1, abs(self.spec.scale) * inputs[0].shape[-1] ** 0.5)


@dataclass(frozen=True)
class Attention(_Attending):
    """Gives the result, and the log of each query's summed weights, from which the gradient makes the scores again."""

    kernel = "attention"

    def infer(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor) -> list[Spec]:
        return [Spec(q.shape), Spec(q.shape[:2])]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [*AttentionGrad(self.spec).node(*node.inputs, *node.outputs, grad).outputs, None]

    def for_inference(self, inputs: Sequence[Tensor], state: DecodeState | None) -> Tensor | None:
        q, k, v, _ = inputs
        if state is None or not q.axis:
            return None
        return CachedAttention(self.spec)(*inputs, state.cache(k.shape[1:]), state.cache(v.shape[1:]))

    def reference(self, q: Array, k: Array, v: Array, segments: Array) -> tuple[Array, Array]:
        out, log_sum = np.zeros_like(q), np.zeros_like(q[..., 0])
        for span in _spans(segments):
            out[span], log_sum[span] = self.spec.attend(q[span], k[span], v[span])
        return out, log_sum


@dataclass(frozen=True)
class AttentionGrad(_Attending):
    writes = Layout.ROWS
    kernel = "attention_grad"
    products = 5

    def make_valid(self, *inputs: Array) -> None:
        super().make_valid(*inputs)
        q, k, v = (x.astype(np.float32) for x in inputs[:3])
        inputs[4][...], inputs[5][...] = Attention(self.spec).reference(q, k, v, inputs[3])

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> list[Spec]:
        return [Spec(q.shape), Spec(k.shape), Spec(v.shape)]

    def reference(
        self, q: Array, k: Array, v: Array, segments: Array, out: Array, log_sum: Array, grad: Array
    ) -> tuple[Array, Array, Array]:
        def summed_over_groups(x: Array) -> Array:
            return np.asarray(x.reshape(len(x), k.shape[1], -1, k.shape[2]).sum(2))

        grad_q, grad_k, grad_v = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
        for span in _spans(segments):
            weights = np.exp(self.spec.scores(q[span], k[span]) - log_sum[span].T[..., None])
            grad_weights = np.einsum("qhd,khd->hqk", grad[span], _for_each_head(v[span], q))
            grad_scores = self.spec.scale * weights * (grad_weights - (grad[span] * out[span]).sum(-1).T[..., None])
            grad_q[span] = np.einsum("hqk,khd->qhd", grad_scores, _for_each_head(k[span], q))
            grad_k[span] = summed_over_groups(np.einsum("hqk,qhd->khd", grad_scores, q[span]))
            grad_v[span] = summed_over_groups(np.einsum("hqk,qhd->khd", weights, grad[span]))
        return grad_q, grad_k, grad_v


@dataclass(frozen=True)
class CachedAttention(_Attending):
    """Writes k and v to caches of shape [slots, positions, heads, D], then attends to all that a slot holds."""

    keeps = True
    kernel = "cached_attention"

    def infer(self, q: Tensor, *rest: Tensor) -> list[Spec]:
        return [Spec(q.shape)]

    def reference(self, q: Array, k: Array, v: Array, segments: Array, keys: Array, values: Array) -> Array:
        out = np.zeros_like(q)
        for span, (_, length, first, slot) in zip(_spans(segments), segments, strict=True):
            end = first + length
            if min(first, slot) < 0 or end > keys.shape[1]:
                raise IndexError
            keys[slot, first:end], values[slot, first:end] = k[span], v[span]
            out[span], _ = self.spec.attend(q[span], keys[slot, :end], values[slot, :end], first)
        return out


@public
def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = True, window: int = 0, scale: float | None = None
) -> Tensor:
    """Attention within each segment. `q` and the result are [tokens, heads, D].

    `k` and `v` may have fewer heads, each shared by a group of queries. With a `window`, a token sees only those that
    are fewer than `window` places away. `scale` is `1 / sqrt(D)` by default. Decoding keeps the cache for you.
    """
    require_float("attention", q, k, v)
    got = f"got q {show(q.shape)}, k {show(k.shape)} and v {show(v.shape)}"
    if len(q.shape) != 3 or len(k.shape) != 3 or k.shape != v.shape or q.shape[::2] != k.shape[::2]:
        raise GraphError(f"attention takes q [tokens, heads, D], and k and v [tokens, key heads, D]; {got}")
    heads, key_heads, width = (fixed_length(x.shape, axis, "attend") for x, axis in ((q, 1), (k, 1), (q, 2)))
    if heads % key_heads:
        raise GraphError(f"attention: the heads of q must be a multiple of those of k; {got}")
    if width > MAX_HEAD_WIDTH:
        raise GraphError(f"attention: a head can be {MAX_HEAD_WIDTH} wide; {got}")
    if not 0 <= window < 2**31:
        raise GraphError(f"attention: window cannot be {window}")
    spec = AttentionSpec(causal, window, 1 / math.sqrt(width) if scale is None else float(scale))
    return Attention(spec)(q, k, v, segments_of(q))
