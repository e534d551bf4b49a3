"""Linear attention, with a decay and the delta rule. Each head has a state S [K, D], and for each token:

    S <- exp(log_decay) S;   u = beta (v - S^T k), or just v;   S <- S + k u^T;   y = S^T q

The op takes all of a token's vectors as one row of x, and notes u for the gradient.

The kernels take a chunk of tokens at a time, as matmuls. With S the state before the chunk, L(j, i) the product of the
decays after token j up to token i, P[i] that from the chunk's start, E[j] that to its end, and e = -beta k:

    u[i] = beta[i] v[i] + (e[i] P[i]) S + the sum over j < i of (e[i] . k[j] L(j, i)) u[j]
    y[i] =                (q[i] P[i]) S + the sum over j <= i of (q[i] . k[j] L(j, i)) u[j]
    S   <- P[last] S + the sum over j of (k[j] E[j]) u[j]^T

Decays are only ever multiplied together, so none is too strong. The state's gradient G takes the transposed steps, from
the last chunk to the first, and gives du. Then q and e, which read the state, get their gradients from S, and k, which
writes it, from G. With d for a gradient, that of the decay changes from one token to the next by

    d log_decay[t + 1] - d log_decay[t] = (k dk - q dq - e de)[t]

A token's product of its own q and k cancels there. The kernels leave it out: it would drown what strong decays leave.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.graph.ops.leaves import Operand, as_tensor, require_float
from uzaleat.graph.ops.recurrence import Recurrence, outer
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.ops.views import broadcast_to, concat, reshape, split
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Shape, fixed_length, fixed_size, show
from uzaleat.graph.tensor import Array, Gradients, Node, Tensor

MAX_KEY_WIDTH, MAX_VALUE_WIDTH = 256, 512
MAX_STATE = 2**16  # numbers in a head's

Q, K, V, LOG_DECAY, BETA = range(5)


def _read(state: Array, keys: Array) -> Array:
    return np.asarray((keys[:, None] @ state)[:, 0])


@dataclass(frozen=True)
class LinearAttention(Recurrence):
    """In a row of x lie q, k, v, log_decay and beta, each as [its heads, its width]. One that is absent has width 0.

    In the gradient's rows, each has the result's heads.
    """

    heads: tuple[int, ...]
    widths: tuple[int, ...]

    name = "linear_attention"

    @property
    def all_heads(self) -> int:
        return max(self.heads)

    def sizes(self, ungrouped: bool = False) -> list[int]:
        return [(self.all_heads if ungrouped else n) * width for n, width in zip(self.heads, self.widths, strict=True)]

    def starts(self, ungrouped: bool = False) -> list[int]:
        return [0, *itertools.accumulate(self.sizes(ungrouped)[:-1])]

    def state_shape(self, *tensors: Shape) -> Shape:
        return (self.all_heads, self.widths[K], self.widths[V])

    def result_shapes(self, *tensors: Shape) -> list[Shape]:
        return [(self.all_heads, self.widths[V])] * 2

    def gradient_shapes(self, *tensors: Shape) -> list[Shape]:
        return [(tensors[0][0], sum(self.sizes(ungrouped=True)))]

    def whole_numbers(self) -> list[int]:
        return [*self.heads, *self.widths]

    def operations(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> float:
        products = (7 if self.widths[BETA] else 5) if self.role == "gradient" else 2 + self.widths[BETA]
        return 2 * products * shapes[0][0] * self.all_heads * self.widths[K] * self.widths[V]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        whole, _ = super().gradient(node, grad)
        assert whole is not None
        if self.sizes() == self.sizes(ungrouped=True):
            return [whole, None]
        tokens, parts = whole.shape[0], split(whole, [size for size in self.sizes(ungrouped=True) if size])
        given = [(heads, width) for heads, width in zip(self.heads, self.widths, strict=True) if width]
        summed = (
            x if heads == self.all_heads else sum_(reshape(x, (tokens, heads, -1, width)), 2)
            for x, (heads, width) in zip(parts, given, strict=True)
        )
        return [concat([reshape(x, (tokens, -1)) for x in summed]), None]

    def make_valid(self, *inputs: Array) -> None:
        _, k, _, log_decay, beta = np.split(inputs[0], self.starts()[1:], 1)
        k[...], log_decay[...], beta[...] = k / math.sqrt(self.widths[K]), -abs(log_decay) / 8, abs(beta)

    def _by_token(self, x: Array) -> list[Array]:
        """q, k, v, the decay and beta, each as [tokens, all heads, its width]."""
        parts = zip(np.split(x, self.starts()[1:], 1), self.heads, self.widths, strict=True)
        q, k, v, log_decay, beta = (
            part.reshape(len(x), heads, width).repeat(self.all_heads // heads, 1) for part, heads, width in parts
        )
        return [q, k, v, np.exp(log_decay) if log_decay.size else np.ones_like(k), beta]

    def advance(self, state: Array, position: int, *tensors: Array) -> list[Array]:
        ys, us = [], []
        for q, k, v, decay, beta in zip(*self._by_token(*tensors), strict=True):
            state *= decay[..., None]
            us.append(beta * (v - _read(state, k)) if beta.size else v)
            state += outer(k, us[-1])
            ys.append(_read(state, q))
        return [np.array(ys), np.array(us)]

    def backward(self, *operands: Array) -> list[Array]:
        """By the chain rule. Like the kernels, it takes the u that it is given."""
        x, us, grads = operands
        tokens = list(zip(*self._by_token(x), us, grads, strict=True))
        states = [np.zeros((self.all_heads, self.widths[K], self.widths[V]), x.dtype)]
        for _, k, _, decay, _, u, _ in tokens:
            states.append(states[-1] * decay[..., None] + outer(k, u))
        rows, grad_state = [], np.zeros_like(states[0])
        for q, k, v, decay, beta, u, grad in reversed(tokens):
            after, faded = states.pop(), states[-1] * decay[..., None]
            grad_state += outer(q, grad)
            grad_v, grad_k, grad_beta = _read(grad_state, k), _read(grad_state.mT, u), beta
            if beta.size:
                grad_beta, grad_v = (grad_v * (v - _read(faded, k))).sum(1), beta * grad_v
                grad_k -= _read(faded.mT, grad_v)
                grad_state -= outer(k, grad_v)
            grad_decay = (grad_state * faded).sum(2)
            if self.widths[LOG_DECAY] < 2:
                grad_decay = grad_decay.sum(1, keepdims=True)[:, : self.widths[LOG_DECAY]]
            grad_state *= decay[..., None]
            rows.append(np.concatenate([_read(after.mT, grad), grad_k, grad_v, grad_decay, grad_beta], None))
        return [np.array(rows[::-1])]


def _for_each_token(gate: Operand | None, q: Tensor) -> Tensor | None:
    """One number, or one for each head, serves all the tokens."""
    if gate is None:
        return None
    gate = as_tensor(gate)
    if gate.axis or len(gate.shape) > 1:
        return gate
    return broadcast_to(gate, (*q.shape[:1], fixed_size(gate.shape)))


@public
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Operand | None = None, beta: Operand | None = None
) -> Tensor:
    """RetNet, GLA, Mamba-2 and the gated delta net. `q` and `k` are [tokens, heads, K], and `v` is [tokens, heads, D].

    Each head has a K x D state `S`, which is zero at a segment's start. For each token it decays by `exp(log_decay)`.
    `log_decay` is 0 or less, and [tokens, heads] or [tokens, heads, K]. `S` then gains `k v^T`, or with `beta`
    [tokens, heads] it gains `beta k (v - S^T k)^T`. The result is `S^T q`, with no scale. Either gate may be one
    number, or [heads]. An operand may have fewer heads, each shared by a group. Decoding keeps the state for you.
    """
    named = {"q": q, "k": k, "v": v, "log_decay": _for_each_token(log_decay, q), "beta": _for_each_token(beta, q)}
    given = {name: x for name, x in named.items() if x is not None}
    require_float("linear_attention", *given.values())
    got = "got " + ", ".join(f"{name} {show(x.shape)}" for name, x in given.items())
    key = q.shape[-1:]
    single: list[Shape] = [(), (1,)]
    ends = {"q": [key], "k": [key], "v": [v.shape[-1:]], "log_decay": [*single, key], "beta": single}
    if any(len(x.shape) < 2 or x.shape[0] != q.shape[0] or x.shape[2:] not in ends[name] for name, x in given.items()):
        raise GraphError(
            "linear_attention takes q and k [tokens, heads, K], v [tokens, heads, D], "
            f"log_decay [tokens, heads] or [tokens, heads, K], and beta [tokens, heads]; {got}"
        )
    heads = tuple(1 if x is None else fixed_length(x.shape, 1, "attend") for x in named.values())
    widths = tuple(0 if x is None else fixed_length((*x.shape, 1), 2, "attend") for x in named.values())
    if any(max(heads) % count for count in heads):
        raise GraphError(f"linear_attention: each operand's heads must divide the most that any has; {got}")
    if widths[K] > MAX_KEY_WIDTH or widths[V] > MAX_VALUE_WIDTH or widths[K] * widths[V] > MAX_STATE:
        limits = f"K can be {MAX_KEY_WIDTH}, D {MAX_VALUE_WIDTH} and their product {MAX_STATE:,}"
        raise GraphError(f"linear_attention: {limits}; {got}; use more heads")
    return LinearAttention(heads, widths).of(concat([reshape(x, (q.shape[0], -1)) for x in given.values()]))
