"""Running sums."""

from dataclasses import dataclass

import numpy as np

from uzaleat.graph.intervals import Interval, multiply, union
from uzaleat.graph.ops.creation import ones
from uzaleat.graph.ops.linear_attention import MAX_VALUE_WIDTH, linear_attention
from uzaleat.graph.ops.views import reshape
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, axis_index, fixed_length, fixed_size, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor

MAX_LENGTH = 2**19


@dataclass(frozen=True)
class Cumsum(Op):
    """Along an axis of fixed length."""

    axis: int
    reverse: bool = False

    reads = Layout.DENSE
    overwrites = (0,)
    kernel = "cumsum"

    def infer(self, x: Tensor) -> list[Spec]:
        return [Spec(x.shape)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [Cumsum(self.axis, not self.reverse)(grad)]

    def interval(self, node: Node, *inputs: Interval | None) -> Interval | None:
        x, length = union(*inputs), fixed_length(node.inputs[0].shape, self.axis, "sum")
        return x and union(x, multiply(x, Interval(1, length)))

    def numbers_for_kernel(self) -> tuple[list[int], list[float]]:
        return [self.axis, self.reverse], []

    def reference(self, x: Array) -> Array:
        return np.flip(np.flip(x, self.axis).cumsum(self.axis), self.axis) if self.reverse else x.cumsum(self.axis)


def _along_tokens(x: Tensor) -> Tensor:
    """It is linear attention whose queries and keys are 1."""
    width, unit = fixed_size(x.shape), ones((x.shape[0], 1, 1))
    part = next(part for part in range(MAX_VALUE_WIDTH, 0, -1) if width % part == 0)
    return reshape(linear_attention(unit, unit, reshape(x, (x.shape[0], -1, part))), x.shape)


@public
def cumsum(x: Tensor, axis: int = -1) -> Tensor:
    """Each value plus all before it along `axis`. Along the tokens, axis 0, it starts again in each segment."""
    x, axis = x if x.dtype == "float32" else x * 1.0, axis_index(x.shape, axis)
    if x.axis and not axis:
        return _along_tokens(x)
    if fixed_length(x.shape, axis, "sum") > MAX_LENGTH:
        raise GraphError(f"cumsum: the axis can be {MAX_LENGTH:,} long, and got {show(x.shape)}")
    return Cumsum(axis)(x)
