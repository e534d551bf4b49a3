"""The token before, which a recurrent model mixes with its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.graph.intervals import Interval, union
from uzaleat.graph.ops.elementwise import to_int
from uzaleat.graph.ops.indexing import check_ids
from uzaleat.graph.ops.sequence import segments_of
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec
from uzaleat.graph.tensor import Array, DecodeState, Gradients, Node, Op, Tensor


@dataclass(frozen=True)
class Shift(Op):
    """Moves each row of a segment to the next token, or with a `step` of -1 to the one before. Zeros fill the gap."""

    step: int

    sequence = True

    def infer(self, x: Tensor, segments: Tensor) -> list[Spec]:
        return [Spec(x.shape)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [Shift(-self.step)(grad, node.inputs[1]), None]

    def interval(self, node: Node, *inputs: Interval | None) -> Interval | None:
        return union(inputs[0], Interval(0, 0))

    def for_inference(self, inputs: Sequence[Tensor], state: DecodeState | None) -> Tensor | None:
        x, _ = inputs
        return KeptShift()(*inputs, state.kept(x.shape[1:])) if state and x.axis else None

    def reference(self, x: Array, segments: Array) -> Array:
        moved = np.roll(x, self.step, axis=0)
        starts, lengths = segments[:, 0], segments[:, 1]
        moved[starts if self.step > 0 else starts + lengths - 1] = 0
        return moved


@dataclass(frozen=True)
class KeptShift(Op):
    """A segment that goes on from an earlier run starts with its slot of `kept`, and leaves its last row there."""

    sequence = True
    keeps = True

    def infer(self, x: Tensor, segments: Tensor, kept: Tensor) -> list[Spec]:
        return [Spec(x.shape)]

    def reference(self, x: Array, segments: Array, kept: Array) -> Array:
        check_ids(segments[:, 3], len(kept))
        moved = np.roll(x, 1, axis=0)
        for start, length, first, slot in segments:
            moved[start] = kept[slot] if first else 0
            kept[slot] = x[start + length - 1]
        return moved


@public
def shift(x: Tensor) -> Tensor:
    """The previous token's `x`, and zeros at the start of a segment. Decoding keeps the last token for you."""
    return to_int(shift(x * 1.0)) if x.dtype == "int32" else Shift(1)(x, segments_of(x))
