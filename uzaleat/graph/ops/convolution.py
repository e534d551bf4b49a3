"""The tokens just before: one of them, or a weighted sum. Their state is a ring of the last rows, by position."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.graph.intervals import Interval, union
from uzaleat.graph.ops.elementwise import to_int
from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.recurrence import Recurrence
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Shape, fixed_length, show
from uzaleat.graph.tensor import Array, Gradients, Node, Tensor

MAX_SHIFT = 4096
MAX_TAPS = 128


def _after_the_ring(ring: Array, position: int, x: Array) -> Array:
    """The ring's rows in order, and then those of `x`, whose last the ring takes in."""
    rows = np.concatenate([np.roll(ring, -position, 0), x])
    ring[...] = np.roll(rows[len(x) :], position + len(x), 0)
    return rows


@dataclass(frozen=True)
class Shift(Recurrence):
    """Moves each row of a segment `step` tokens on, or back if that is negative. Zeros fill the gap."""

    step: int

    name = "shift"

    @property
    def looks_ahead(self) -> bool:
        return self.step < 0

    def state_shape(self, *tensors: Shape) -> Shape:
        return (abs(self.step), *tensors[0][1:])

    def result_shapes(self, *tensors: Shape) -> list[Shape]:
        return [tensors[0][1:]]

    def whole_numbers(self) -> list[int]:
        return [self.step]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [Shift(-self.step)(grad, node.inputs[1]), None]

    def interval(self, node: Node, *inputs: Interval | None) -> Interval | None:
        return union(inputs[0], Interval(0, 0))

    def advance(self, state: Array, position: int, *tensors: Array) -> list[Array]:
        (x,), direction = tensors, np.sign(self.step)
        return [_after_the_ring(state, position, x[::direction])[: len(x)][::direction]]


@dataclass(frozen=True)
class CausalConv(Recurrence):
    """Of x [tokens, channels] and w [taps, channels], with two taps or more."""

    name = "causal_conv"

    def is_shared(self, place: int) -> bool:
        return place == 1

    def state_shape(self, *tensors: Shape) -> Shape:
        return (fixed_length(tensors[1], 0, "convolve") - 1, tensors[1][1])

    def result_shapes(self, *tensors: Shape) -> list[Shape]:
        return [tensors[0][1:]]

    def operations(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> float:
        return (4 if self.role == "gradient" else 2) * shapes[0][0] * shapes[1][0] * shapes[1][1]

    def advance(self, state: Array, position: int, *tensors: Array) -> list[Array]:
        x, w = tensors
        rows = _after_the_ring(state, position, x)
        return [np.sum([weights * rows[tap:][: len(x)] for tap, weights in enumerate(w)], 0)]

    def backward(self, *operands: Array) -> list[Array]:
        x, w, grad = operands
        (grad_x,) = self.advance(np.zeros_like(w[1:]), 0, grad[::-1], w)
        rows = np.concatenate([np.zeros_like(w[1:]), x])
        return [grad_x[::-1], np.array([(grad * rows[tap:][: len(x)]).sum(0) for tap in range(len(w))])]


@public
def shift(x: Tensor, n: int = 1) -> Tensor:
    """The `x` of the token `n` places before, and zeros where the segment has none. Decoding keeps those for you.

    A negative `n` looks ahead, which only an encoder or an extra loss may do.
    """
    if abs(n) > MAX_SHIFT:
        raise GraphError(f"shift can move by {MAX_SHIFT:,} tokens, and not by {n:,}")
    if not n:
        return x
    return to_int(shift(x * 1.0, n)) if x.dtype == "int32" else Shift(n).of(x)


@public
def causal_conv(x: Tensor, w: Tensor) -> Tensor:
    """A convolution of each channel of `x` [tokens, channels] with its column of `w` [taps, channels], within segments.

    The last tap weighs the token itself, as in PyTorch's depthwise `conv1d`. Decoding keeps the last tokens for you.
    """
    require_float("causal_conv", x, w)
    if len(x.shape) != 2 or w.shape[1:] != x.shape[1:] or w.axis:
        got = f"{show(x.shape)} and {show(w.shape)}"
        raise GraphError(f"causal_conv takes x [tokens, channels] and w [taps, channels], and got {got}")
    if (taps := fixed_length(w.shape, 0, "convolve")) > MAX_TAPS:
        raise GraphError(f"causal_conv: there can be {MAX_TAPS} taps, and got {show(w.shape)}")
    return CausalConv().of(x, w) if taps > 1 else x * w
