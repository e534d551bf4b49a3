"""The recurrence of RWKV-7. Each head has a state matrix S, with a row for each value and a column for each key:

    z = S kappa;   S <- S diag(exp(log_w)) + z b^T + v k^T;   y = S r

The ops take the six vectors of a token as one tensor, x [tokens, 6, heads, D], in the order r, log_w, k, v, kappa, b.

The kernels' backward pass stores no state and never divides by the decay. The gradient G of the state follows a
recurrence of its own, from the last token to the first, in which S has no part; so one sweep makes G, and another makes
S again. Only the gradient of the decay needs both at once, as the column sums of G * S. Those change from one token to
the next by products of the other gradients, so with d for a gradient, from zero at a segment's start:

    d log_w[t] = d log_w[t-1] + (k dk + b db - r dr)[t-1] - (kappa dkappa)[t]
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.graph.ops.indexing import check_ids
from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.sequence import segments_of
from uzaleat.graph.ops.views import concat, reshape
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, fixed_length, show
from uzaleat.graph.tensor import Array, DecodeState, Gradients, Node, Op, Tensor

MAX_HEAD_WIDTH = 128


def _outer(rows: Array, columns: Array) -> Array:
    return np.asarray(rows[..., :, None] * columns[..., None, :])


def _times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(np.einsum("...ij,...j->...i", matrices, vectors))


def _states(x: Array, start: Array | None = None) -> Array:
    """[tokens + 1, heads, D, D]: the state before each token of one segment, and after the last."""
    states = [np.zeros((*x.shape[2:], x.shape[3]), x.dtype) if start is None else start]
    for _, log_w, k, v, kappa, b in x:
        states.append(states[-1] * np.exp(log_w)[:, None] + _outer(_times(states[-1], kappa), b) + _outer(v, k))
    return np.array(states)


def _y_and_z(x: Array, states: Array) -> tuple[Array, Array]:
    return _times(states[1:], x[:, 0]), _times(states[:-1], x[:, 4])


def _make_decaying(x: Array) -> None:
    x[:, 1] = -abs(x[:, 1])
    x[:, 4:] /= x.shape[-1]


def _two_of_a_vector(x: Tensor) -> list[Spec]:
    return [Spec((x.shape[0], *x.shape[2:]))] * 2


@dataclass(frozen=True)
class Wkv7(Op):
    """Gives y, and z for the gradient."""

    sequence = True
    kernel = "wkv7"

    def operations(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> float:
        return 9 * shapes[0][0] * shapes[0][-2] * shapes[0][-1] ** 2

    def make_valid(self, *inputs: Array) -> None:
        _make_decaying(inputs[0])

    def infer(self, x: Tensor, segments: Tensor) -> list[Spec]:
        return _two_of_a_vector(x)

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [Wkv7Grad()(*node.inputs, node.outputs[1], grad), None]

    def for_inference(self, inputs: Sequence[Tensor], state: DecodeState | None) -> Tensor | None:
        x, _ = inputs
        return KeptWkv7()(*inputs, state.kept((*x.shape[2:], x.shape[3]))) if state and x.axis else None

    def reference(self, x: Array, segments: Array) -> tuple[Array, Array]:
        y, z = np.zeros_like(x[:, 0]), np.zeros_like(x[:, 0])
        for start, length, _, _ in segments:
            span = slice(start, start + length)
            y[span], z[span] = _y_and_z(x[span], _states(x[span]))
        return y, z


@dataclass(frozen=True)
class Wkv7Grad(Op):
    """Gives the gradient of x, and that of z, which the kernels need on the way. The reference is the chain rule."""

    sequence = True
    kernel = "wkv7_grad"

    def operations(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> float:
        return 27 * shapes[0][0] * shapes[0][-2] * shapes[0][-1] ** 2

    def make_valid(self, *inputs: Array) -> None:
        _make_decaying(inputs[0])
        inputs[2][...] = Wkv7().reference(*inputs[:2])[1]

    def infer(self, x: Tensor, segments: Tensor, z: Tensor, grad: Tensor) -> list[Spec]:
        return [Spec(x.shape), Spec(z.shape)]

    def reference(self, x: Array, segments: Array, z: Array, grad: Array) -> tuple[Array, Array]:
        grad_x, grad_z = np.zeros_like(x), np.zeros_like(z)
        for start, length, _, _ in segments:
            states = _states(x[start : start + length])
            grad_state = np.zeros_like(states[0])
            for t in reversed(range(start, start + length)):
                (r, log_w, k, v, kappa, b), before, after = x[t], states[t - start], states[t - start + 1]
                grad_state += _outer(grad[t], r)
                decayed = grad_state * np.exp(log_w)[:, None]
                grad_z[t] = _times(grad_state, b)
                grad_x[t] = (
                    _times(after.mT, grad[t]),
                    (decayed * before).sum(1),
                    _times(grad_state.mT, v),
                    _times(grad_state, k),
                    _times(before.mT, grad_z[t]),
                    _times(grad_state.mT, z[t]),
                )
                grad_state = decayed + _outer(grad_z[t], kappa)
        return grad_x, grad_z


@dataclass(frozen=True)
class KeptWkv7(Op):
    """`kept` [slots, heads, D, D] has the transpose of each slot's state, for a segment that goes on from it."""

    sequence = True
    keeps = True
    kernel = "kept_wkv7"

    def make_valid(self, *inputs: Array) -> None:
        _make_decaying(inputs[0])

    def infer(self, x: Tensor, segments: Tensor, kept: Tensor) -> list[Spec]:
        return _two_of_a_vector(x)

    def reference(self, x: Array, segments: Array, kept: Array) -> tuple[Array, Array]:
        check_ids(segments[:, 3], len(kept))
        y, z = np.zeros_like(x[:, 0]), np.zeros_like(x[:, 0])
        for start, length, first, slot in segments:
            span = slice(start, start + length)
            states = _states(x[span], kept[slot].mT if first else None)
            y[span], z[span] = _y_and_z(x[span], states)
            kept[slot] = states[-1].mT
        return y, z


@public
def wkv7(r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, kappa: Tensor, a: Tensor) -> Tensor:
    """The recurrence of RWKV-7 within each segment. All operands and the result are [tokens, heads, D], D up to 128.

    Each head has a D x D state that starts at zero. For each token, `S = S diag(w) - (S kappa)(kappa * a)^T + v k^T`,
    and the result is `S r`. The decay `w` is given as its logarithm. Decoding keeps the state for you.
    """
    operands = r, log_w, k, v, kappa, a
    require_float("wkv7", *operands)
    if len(r.shape) != 3 or any(x.shape != r.shape for x in operands):
        shapes = ", ".join(show(x.shape) for x in operands)
        raise GraphError(f"wkv7 takes six tensors of one shape, [tokens, heads, D], and got {shapes}")
    if fixed_length(r.shape, 2, "run wkv7") > MAX_HEAD_WIDTH:
        raise GraphError(f"wkv7: a head can be {MAX_HEAD_WIDTH} wide, and got {show(r.shape)}; use more heads")
    x = concat([r, log_w, k, v, kappa, -kappa * a], axis=1)
    return Wkv7()(reshape(x, (r.shape[0], len(operands), *r.shape[1:])), segments_of(r))
