"""Sequence ops whose state has one size, however long the text is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import numpy as np

from uzaleat.graph.ops.indexing import check_ids
from uzaleat.graph.ops.sequence import segments_of
from uzaleat.graph.shapes import Shape, Spec, fixed_size
from uzaleat.graph.tensor import Array, DecodeState, Gradients, Node, Op, Tensor

Role = Literal["forward", "decoding", "gradient"]


def outer(rows: Array, columns: Array) -> Array:
    """The outer product for each head."""
    return np.asarray(rows[..., :, None] * columns[..., None, :])


@dataclass(frozen=True)
class Recurrence(Op):
    """A subclass declares such an op whole: its shapes, and in NumPy its way through one segment and back.

    Segments, the state that decoding keeps, and the gradient's place in the graph follow from that. Its operands are:

        forward    tensors, segments                -> result, notes
        decoding   tensors, segments, kept          -> result, notes
        gradient   tensors, segments, notes, grad   -> the tensors' gradients

    Notes are what the gradient needs of the forward pass. `kept` is [slots, *state], and a segment that does not start
    at position 0 goes on from its slot. The CPU kernels are NAME, whose first int is `keeps`, and NAME_grad.
    """

    role: Role = field(default="forward", kw_only=True)

    sequence = True
    name: ClassVar[str]

    def state_shape(self, *tensors: Shape) -> Shape:
        raise NotImplementedError

    def result_shapes(self, *tensors: Shape) -> Sequence[Shape]:
        """Of the result and the notes, without their tokens."""
        raise NotImplementedError

    def gradient_shapes(self, *tensors: Shape) -> Sequence[Shape]:
        """Any after the tensors' own are for the kernels' use."""
        return tensors

    def advance(self, state: Array, position: int, *tensors: Array) -> Sequence[Array]:
        """The result and the notes for a segment's tokens from `position` on. It updates `state` in place."""
        raise NotImplementedError

    def backward(self, *operands: Array) -> Sequence[Array]:
        """The gradients for a whole segment, from its tensors, its notes and the result's gradient."""
        raise NotImplementedError

    def is_shared(self, place: int) -> bool:
        """Whether that tensor is one that all tokens see whole, such as a weight."""
        return False

    def whole_numbers(self) -> Sequence[int]:
        """The CPU kernels' ints after the first."""
        return ()

    def of(self, *tensors: Tensor) -> Tensor:
        return self(*tensors, segments_of(next(x for place, x in enumerate(tensors) if not self.is_shared(place))))

    @property
    def label(self) -> str:
        return self.name + " gradient" * (self.role == "gradient")

    @property
    def keeps(self) -> bool:
        return self.role == "decoding"

    @property
    def kernel(self) -> str:
        return self.name + "_grad" * (self.role == "gradient")

    def numbers_for_kernel(self) -> tuple[list[int], list[float]]:
        return [self.keeps, *self.whole_numbers()], []

    def _shapes(self, tensors: Sequence[Shape]) -> Sequence[Shape]:
        if self.role == "gradient":
            return self.gradient_shapes(*tensors)
        tokens = next(shape[0] for place, shape in enumerate(tensors) if not self.is_shared(place))
        return [(tokens, *shape) for shape in self.result_shapes(*tensors)]

    def infer(self, *inputs: Tensor) -> list[Spec]:
        table = [x.dtype for x in inputs].index("int32")
        return [*map(Spec, self._shapes([x.shape for x in inputs[:table]]))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        grads = replace(self, role="gradient").node(*node.inputs, *node.outputs[1:], grad).outputs
        return [*grads[: len(node.inputs) - 1], None]

    def for_inference(self, inputs: Sequence[Tensor], state: DecodeState | None) -> Tensor | None:
        *tensors, segments = inputs
        if state is None or not segments.axis:
            return None
        return replace(self, role="decoding")(*inputs, state.kept(self.state_shape(*(x.shape for x in tensors))))

    def reference(self, *arrays: Array) -> tuple[Array, ...]:
        table = [x.dtype.kind for x in arrays].index("i")
        tensors, segments, others = arrays[:table], arrays[table], arrays[table + 1 :]
        shapes, is_gradient = [x.shape for x in tensors], self.role == "gradient"

        def zeros(shape: Shape) -> Array:
            return np.zeros([fixed_size((dim,)) for dim in shape], tensors[0].dtype)

        results = [*map(zeros, self._shapes(shapes))]
        if self.keeps:
            check_ids(segments[:, 3], len(others[0]))
        for start, length, position, slot in segments:
            span = slice(start, start + length)
            own = [x if self.is_shared(place) else x[span] for place, x in enumerate(tensors)]
            if is_gradient:
                parts = self.backward(*own, *(x[span] for x in others))
            elif self.keeps:
                if not position:
                    others[0][slot] = 0
                parts = self.advance(others[0][slot, ...], int(position), *own)
            else:
                parts = self.advance(zeros(self.state_shape(*shapes)), 0, *own)
            for place, (result, part) in enumerate(zip(results, parts, strict=True)):
                result[... if is_gradient and self.is_shared(place) else span] += part
        return tuple(results)
