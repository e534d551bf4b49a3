"""The segment table, and the ops that tell a token where it stands.

A segment is a run of tokens from one document. Its row in the table is: start, length, first position, state slot.
Segments lie end to end and cover the live tokens.
"""

import math
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from uzaleat.graph.intervals import Interval
from uzaleat.graph.ops.creation import arange
from uzaleat.graph.ops.elementwise import cos, exp, sin
from uzaleat.graph.ops.leaves import Constant, Input, require_float
from uzaleat.graph.ops.views import reshape
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Axis, Spec, fixed_length, fixed_size, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, ShapedOp, Tensor, within

SEGMENTS = Axis("segments")
SEGMENT_TABLE = Input("segments", (SEGMENTS, 4), "int32")()

traced_context: ContextVar[float] = ContextVar("traced_context", default=math.inf)  # the longest segment


def segments_of(x: Tensor) -> Tensor:
    """The table for an activation. A tensor of fixed length is one segment."""
    if not x.shape:
        raise GraphError("expected a tensor whose first axis is the tokens, and got a single number")
    return SEGMENT_TABLE if x.axis else Constant(np.array([[0, x.shape[0], 0, 0]], np.int32))()


@dataclass(frozen=True)
class Positions(ShapedOp):
    sequence = True
    kernel = "positions"

    def infer(self, segments: Tensor) -> list[Spec]:
        return [Spec(self.shape, "int32")]

    def reference(self, segments: Array) -> Array:
        return np.array([first + i for _, length, first, _ in segments for i in range(length)], np.int32)


@dataclass(frozen=True)
class Rotate(Op):
    """Turns channel i with channel i + P, in every head of x [tokens, heads, D]. cos and sin are [tokens, P]."""

    direction: float

    writes = Layout.ROWS
    overwrites = (0,)
    kernel = "rotate"

    def numbers_for_kernel(self) -> tuple[list[int], list[float]]:
        return [], [self.direction]

    def infer(self, x: Tensor, cos: Tensor, sin: Tensor) -> list[Spec]:
        return [Spec(x.shape)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [Rotate(-self.direction)(grad, *node.inputs[1:]), None, None]

    def reference(self, x: Array, cos: Array, sin: Array) -> Array:
        low, high, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
        cos, sin = cos[:, None], self.direction * sin[:, None]
        return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


@public
def positions(x: Tensor) -> Tensor:
    """Each token's position in its segment, from 0, as whole numbers. `x` is the tokens or any activation."""
    segments = segments_of(x)
    longest = x.shape[0] if isinstance(x.shape[0], int) else traced_context.get()
    return within(Positions(x.shape[:1])(segments), Interval(0.0, longest - 1.0))


@public
def rope(x: Tensor, base: float = 10000.0, frequencies: Tensor | None = None, width: int | None = None) -> Tensor:
    """Rotary positions for `x` of shape [tokens, heads, D]. The first `width` channels of a head turn, by default all.

    As in Llama, channel i pairs with channel `i + width / 2`. Pair i turns by `base` to the power of `-2 * i / width`
    radians at each position, or by `frequencies[i]`, of a constant tensor. Fewer than D/2 turn part of a head.
    """
    require_float("rope", x)
    if len(x.shape) != 3:
        raise GraphError(f"rope takes [tokens, heads, D], and got {show(x.shape)}")
    whole = fixed_length(x.shape, 2, "rotate")
    if width is None:
        width = whole if frequencies is None else min(whole, 2 * fixed_size(frequencies.shape))
    if width % 2 or not 0 < width <= whole:
        raise GraphError(f"rope turns an even number of channels, at most a head's; not {width} of {show(x.shape)}")
    if not 0 < base < np.inf:
        raise GraphError(f"rope: base must be above zero, not {base}")
    if frequencies is None:
        frequencies = exp(arange(width // 2) * float(-2 * np.log(base) / width))
    elif frequencies.shape != (width // 2,) or not frequencies.is_known:
        raise GraphError(f"rope: frequencies must be [{width // 2}] constants, and not weights; got {frequencies}")
    angles = reshape(positions(x), (x.shape[0], 1)) * frequencies
    return Rotate(1.0)(x, cos(angles), sin(angles))
