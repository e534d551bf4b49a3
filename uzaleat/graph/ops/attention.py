"""Attention within segments, and its key and value cache.

Each op's inputs begin with q, k, v, the segments, the slopes and the sinks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from uzaleat.graph.ops.leaves import Constant, require_float
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.ops.sequence import segments_of
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, fixed_length, show
from uzaleat.graph.tensor import Array, DecodeState, Gradients, Layout, Node, Op, Tensor

MAX_HEAD_WIDTH = 1024
MIN_SOFTCAP, MAX_SOFTCAP = 1e-6, 1e30  # a score over the cap must be a float
NO_SINK = -3e38  # a logit whose weight is 0


@dataclass(frozen=True)
class AttentionSpec:
    """Which keys a query sees, and how their dot products become scores."""

    causal: bool
    window: int  # keys this far away or further are hidden; 0 hides none
    scale: float
    softcap: float = 0.0  # 0 caps nothing
    alibi: bool = False  # without it the slopes are not read, and their gradient is 0
    skips_copies: bool = False  # a segment's slot then counts its first queries, whose results nothing reads

    def pairs(self, length: int) -> int:
        """The number of query and key pairs in one segment."""
        reach = min(self.window or length, length)
        behind = reach * (reach + 1) // 2 + (length - reach) * reach
        return behind if self.causal else 2 * behind - length

    def capped(self, q: Array, k: Array) -> Array:
        """[heads, queries, keys]: the dot products, scaled and capped."""
        products: Array = self.scale * np.einsum("qhd,khd->hqk", q, _for_each_head(k, q))
        return self.softcap * np.tanh(products / self.softcap) if self.softcap else products

    def scores(self, q: Array, k: Array, slopes: Array | None = None) -> Array:
        """[heads, queries, keys]. The queries stand where the last keys do."""
        distance, scores = _distances(q, k), self.capped(q, k)
        if self.alibi and slopes is not None:
            scores -= slopes[:, None, None] * abs(distance)
        hidden = (self.causal & (distance < 0)) | (bool(self.window) & (abs(distance) >= self.window))
        return np.where(hidden, -np.inf, scores)

    def attend(self, q: Array, k: Array, v: Array, slopes: Array, sinks: Array) -> tuple[Array, Array]:
        scores, sinks = self.scores(q, k, slopes), sinks[:, None, None]
        peak = np.maximum(scores.max(-1, keepdims=True), sinks)
        weights = np.exp(scores - peak)
        total = weights.sum(-1, keepdims=True) + np.exp(sinks - peak)
        return np.einsum("hqk,khd->qhd", weights / total, _for_each_head(v, q)), (peak + np.log(total))[..., 0].T


def _distances(q: Array, k: Array) -> Array:
    return np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))


def _for_each_head(shared: Array, q: Array) -> Array:
    return shared.repeat(q.shape[1] // shared.shape[1], axis=1)


def _spans(segments: Array) -> Iterator[slice]:
    return (slice(start, start + length) for start, length, _, _ in segments)


def _zero_result(q: Array, v: Array) -> Array:
    return np.zeros((*q.shape[:2], v.shape[2]), q.dtype)


@dataclass(frozen=True)
class _Attending(Op):
    spec: AttentionSpec

    sequence = True
    products: ClassVar[tuple[int, int]] = 1, 1  # for each query and key: of the keys' width, and of the values'

    @property
    def looks_ahead(self) -> bool:
        return not self.spec.causal

    def numbers_for_kernel(self) -> tuple[list[int], list[float]]:
        spec = self.spec
        return [spec.causal, spec.window, spec.alibi, spec.skips_copies], [spec.scale, spec.softcap]

    def operations(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> float:
        (_, heads, key_width), _, (_, _, value_width), *_ = shapes
        channels = self.products[0] * key_width + self.products[1] * value_width
        return 2 * heads * channels * sum(map(self.spec.pairs, lengths))

    def make_valid(self, *inputs: Array) -> None:
        """Sharp scores would magnify rounding."""
        q, _, _, _, slopes, *_ = inputs
        q[...] /= max(1, abs(self.spec.scale) * q.shape[-1] ** 0.5)
        slopes[...] = abs(slopes) / 8


@dataclass(frozen=True)
class Attention(_Attending):
    """Gives the result, and the log of each query's summed weights, from which the gradient makes the scores again."""

    kernel = "attention"

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> list[Spec]:
        return [Spec(q.shape[:2] + v.shape[2:]), Spec(q.shape[:2])]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        *of_qkv, of_slopes, of_sinks = AttentionGrad(self.spec).node(*node.inputs, *node.outputs, grad).outputs
        return [*of_qkv, None, sum_(of_slopes, 0), sum_(of_sinks, 0)]

    def for_inference(self, inputs: Sequence[Tensor], state: DecodeState | None) -> Tensor | None:
        q, k, v, *_ = inputs
        if state is None or not q.axis:
            return None
        return CachedAttention(self.spec)(*inputs, *state.cache(k, v, self.spec.window))

    def reference(self, q: Array, k: Array, v: Array, segments: Array, *by_head: Array) -> tuple[Array, Array]:
        out, log_sum = _zero_result(q, v), np.zeros_like(q[..., 0])
        for span in _spans(segments):
            out[span], log_sum[span] = self.spec.attend(q[span], k[span], v[span], *by_head)
        return out, log_sum


@dataclass(frozen=True)
class AttentionGrad(_Attending):
    """Gives the gradients of q, k and v, and each query's share [tokens, heads] in those of the slopes and sinks."""

    writes = Layout.ROWS
    kernel = "attention_grad"
    products = 3, 2

    def make_valid(self, *inputs: Array) -> None:
        super().make_valid(*inputs)
        q, k, v, *rest, out, log_sum, _ = inputs
        out[...], log_sum[...] = Attention(self.spec).reference(*(x.astype(np.float32) for x in (q, k, v)), *rest)

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> list[Spec]:
        return [Spec(q.shape), Spec(k.shape), Spec(v.shape), Spec(q.shape[:2]), Spec(q.shape[:2])]

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        q, k, v, segments, slopes, sinks, out, log_sum, grad = inputs

        def summed_over_groups(x: Array) -> Array:
            return np.asarray(x.reshape(len(x), k.shape[1], -1, x.shape[2]).sum(2))

        spec, expected = self.spec, (grad * out).sum(-1)
        grad_q, grad_k, grad_v, grad_slopes = map(np.zeros_like, (q, k, v, log_sum))
        for span in _spans(segments):
            weights = np.exp(spec.scores(q[span], k[span], slopes) - log_sum[span].T[..., None])
            grad_weights = np.einsum("qhd,khd->hqk", grad[span], _for_each_head(v[span], q))
            surprise = grad_weights - expected[span].T[..., None]
            if spec.alibi:
                grad_slopes[span] = -(weights * surprise * abs(_distances(q[span], k[span]))).sum(-1).T
            grad_products = spec.scale * weights * surprise
            if spec.softcap:
                grad_products *= 1 - (spec.capped(q[span], k[span]) / spec.softcap) ** 2
            grad_q[span] = np.einsum("hqk,khd->qhd", grad_products, _for_each_head(k[span], q))
            grad_k[span] = summed_over_groups(np.einsum("hqk,qhd->khd", grad_products, q[span]))
            grad_v[span] = summed_over_groups(np.einsum("hqk,qhd->khd", weights, grad[span]))
        return grad_q, grad_k, grad_v, grad_slopes, -np.exp(sinks - log_sum) * expected


@dataclass(frozen=True)
class CachedAttention(_Attending):
    """Writes k and v to caches of shape [places, heads, D], then attends to what a slot holds.

    Slot i has the places from bounds[i] to bounds[i + 1]. They are a ring, in which position p lies at p modulo their
    number. It must have room for a segment and for all that this sees.
    """

    keeps = True
    kernel = "cached_attention"

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> list[Spec]:
        return [Spec(q.shape[:2] + v.shape[2:])]

    def reference(self, *inputs: Array) -> Array:
        q, k, v, segments, slopes, sinks, bounds, keys, values = inputs
        out, window = _zero_result(q, v), self.spec.window
        for span, (_, length, first, slot) in zip(_spans(segments), segments.tolist(), strict=True):
            behind = min(first, window - 1) if window else first
            start, end = int(bounds[slot]), int(bounds[slot + 1])
            if min(first, slot, start) < 0 or not start + behind + length <= end <= len(keys):
                raise IndexError
            seen = start + np.arange(first - behind, first + length) % (end - start)
            keys[seen[behind:]], values[seen[behind:]] = k[span], v[span]
            out[span], _ = self.spec.attend(q[span], keys[seen], values[seen], slopes, sinks)
        return out


def _by_head(name: str, given: Tensor | None, heads: int, default: float) -> Tensor:
    if given is None:
        return Constant(np.full(heads, default, np.float32))()
    require_float("attention", given)
    if given.shape != (heads,):
        raise GraphError(f"attention: {name} must be [{heads}], one for each head of q; got {show(given.shape)}")
    return given


@public
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = True,
    window: int = 0,
    scale: float | None = None,
    softcap: float | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention within each segment. `q` is [tokens, heads, D], and the result is as wide as `v`, which may differ.

    `k` and `v` may have fewer heads, each shared by a group of queries. With a `window`, a token sees only those that
    are fewer than `window` places away. `scale` is `1 / sqrt(D)` by default. A `softcap` other than 0 then makes each
    score `softcap * tanh(score / softcap)`. `slopes` [heads] then take `slope * abs(distance)` off it, which is ALiBi.
    `sinks` [heads] are logits that join each softmax and have no value. Both can be learned. Decoding keeps the KV
    cache for you.
    """
    require_float("attention", q, k, v)
    got = f"got q {show(q.shape)}, k {show(k.shape)} and v {show(v.shape)}"
    if any(len(x.shape) != 3 for x in (q, k, v)) or k.shape[:2] != v.shape[:2] or q.shape[::2] != k.shape[::2]:
        raise GraphError(
            f"attention takes q [tokens, heads, D], k [tokens, key heads, D] and v [tokens, key heads, any]; {got}"
        )
    heads, key_heads, width, value_width = (
        fixed_length(x.shape, axis, "attend") for x, axis in ((q, 1), (k, 1), (q, 2), (v, 2))
    )
    if heads % key_heads:
        raise GraphError(f"attention: the heads of q must be a multiple of those of k; {got}")
    if max(width, value_width) > MAX_HEAD_WIDTH:
        raise GraphError(f"attention: a head can be {MAX_HEAD_WIDTH} wide; {got}")
    if not 0 <= window < 2**31:
        raise GraphError(f"attention: window cannot be {window}")
    if softcap and not MIN_SOFTCAP <= softcap <= MAX_SOFTCAP:
        raise GraphError(
            f"attention: softcap must be from {MIN_SOFTCAP:g} to {MAX_SOFTCAP:g}, or 0 for none; got {softcap}"
        )
    scale = 1 / math.sqrt(width) if scale is None else float(scale)
    spec = AttentionSpec(causal, window, scale, float(softcap or 0), alibi=slopes is not None)
    by_head = _by_head("slopes", slopes, heads, 0), _by_head("sinks", sinks, heads, NO_SINK)
    return Attention(spec)(q, k, v, segments_of(q), *by_head)
