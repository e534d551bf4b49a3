"""The recurrence of RWKV-7. Each head has a state matrix S, with a row for each value and a column for each key:

    z = S kappa;   S <- S diag(exp(log_w)) + z b^T + v k^T;   y = S r

The op takes the six vectors of a token as one tensor, x [tokens, 6, heads, D], in the order r, log_w, k, v, kappa, b.

The kernels' backward pass stores no state and never divides by the decay. The gradient G of the state follows a
recurrence of its own, from the last token to the first, in which S has no part; so one sweep makes G, and another makes
S again. Only the gradient of the decay needs both at once, as the column sums of G * S. Those change from one token to
the next by products of the other gradients, so with d for a gradient, from zero at a segment's start:

    d log_w[t] = d log_w[t-1] + (k dk + b db - r dr)[t-1] - (kappa dkappa)[t]
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.recurrence import Recurrence, outer
from uzaleat.graph.ops.views import concat, reshape
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Shape, fixed_length, show
from uzaleat.graph.tensor import Array, Tensor

MAX_HEAD_WIDTH = 128


def _times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(np.einsum("...ij,...j->...i", matrices, vectors))


def _states(x: Array, start: Array | None = None) -> Array:
    """[tokens + 1, heads, D, D]: the state before each token of one segment, and after the last."""
    states = [np.zeros((*x.shape[2:], x.shape[3]), x.dtype) if start is None else start]
    for _, log_w, k, v, kappa, b in x:
        states.append(states[-1] * np.exp(log_w)[:, None] + outer(_times(states[-1], kappa), b) + outer(v, k))
    return np.array(states)


@dataclass(frozen=True)
class Wkv7(Recurrence):
    """It notes z. Its state is the transpose of S."""

    name = "wkv7"

    def state_shape(self, *tensors: Shape) -> Shape:
        return (*tensors[0][2:], tensors[0][3])

    def result_shapes(self, *tensors: Shape) -> list[Shape]:
        return [tensors[0][2:]] * 2

    def gradient_shapes(self, *tensors: Shape) -> list[Shape]:
        """The kernels need the gradient of z on the way."""
        return [tensors[0], (tensors[0][0], *tensors[0][2:])]

    def operations(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> float:
        tokens, _, heads, width = shapes[0]
        return (27 if self.role == "gradient" else 9) * tokens * heads * width**2

    def make_valid(self, *inputs: Array) -> None:
        x = inputs[0]
        x[:, 1], x[:, 4:] = -abs(x[:, 1]), x[:, 4:] / x.shape[-1]
        if self.role == "gradient":
            inputs[2][...] = Wkv7().reference(*inputs[:2])[1]

    def advance(self, state: Array, position: int, *tensors: Array) -> list[Array]:
        (x,) = tensors
        states = _states(x, state.mT)
        state[...] = states[-1].mT
        return [_times(states[1:], x[:, 0]), _times(states[:-1], x[:, 4])]

    def backward(self, *operands: Array) -> list[Array]:
        """By the chain rule."""
        x, z, grad = operands
        grad_x, grad_z, states = np.zeros_like(x), np.zeros_like(z), _states(x)
        grad_state = np.zeros_like(states[0])
        for t in reversed(range(len(x))):
            (r, log_w, k, v, kappa, b), before, after = x[t], states[t], states[t + 1]
            grad_state += outer(grad[t], r)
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
            grad_state = decayed + outer(grad_z[t], kappa)
        return [grad_x, grad_z]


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
    return Wkv7().of(reshape(x, (r.shape[0], len(operands), *r.shape[1:])))
