"""Sums and maxima."""

import math
from dataclasses import dataclass
from typing import Literal

from uzaleat.graph.intervals import Interval, multiply
from uzaleat.graph.ops.creation import ones
from uzaleat.graph.ops.elementwise import compute, elementwise, equal, exp, log, stop_gradient
from uzaleat.graph.ops.views import broadcast_to, reshape
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Axis, Shape, Spec, axis_index, fixed_size, symbolic_axis
from uzaleat.graph.tensor import Array, Gradients, Node, Op, Tensor

Kind = Literal["sum", "max"]

_LARGEST = 3.4e38


@dataclass(frozen=True)
class Reduce(Op):
    """Removes the axes from `first` up to `last`."""

    kind: Kind
    first: int
    last: int

    def kept(self, shape: Shape) -> Shape:
        """The result's shape, with ones in place of the reduced axes."""
        return (*shape[: self.first], *[1] * (self.last - self.first), *shape[self.last :])

    def infer(self, x: Tensor) -> list[Spec]:
        return [Spec(x.shape[: self.first] + x.shape[self.last :])]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        (x,) = node.inputs
        kept = self.kept(x.shape)
        if self.kind == "sum":
            return [broadcast_to(reshape(grad, kept), x.shape)]
        peaks = equal(x, reshape(node.outputs[0], kept))
        return [peaks * reshape(grad / Reduce("sum", self.first, self.last)(peaks), kept)]

    def interval(self, node: Node, *inputs: Interval | None) -> Interval | None:
        (x,), shape = inputs, node.inputs[0].shape[self.first : self.last]
        if not (x and x.whole) or self.kind == "max":
            return x
        count = float(fixed_size(shape))
        total = multiply(x, Interval(count, math.inf if symbolic_axis(shape) else count))
        return total._replace(overflow=max(total.overflow, x.overflow))

    def reference(self, x: Array) -> Array:
        x, axes = compute("copy", x), tuple(range(self.first, self.last))
        result: Array = x.sum(axes) if self.kind == "sum" else x.max(axes, initial=-float("inf"))
        return result


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undoes a broadcast from `shape`, by summing."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    runs: list[range] = []
    for axis, (have, want) in enumerate(zip(x.shape, padded, strict=True)):
        if have != want:
            first = runs.pop().start if runs and runs[-1].stop == axis else axis
            runs.append(range(first, axis + 1))
    for run in reversed(runs):
        x = Reduce("sum", run.start, run.stop)(x)
    return reshape(x, shape)


def _reduce(kind: Kind, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    first = 0 if axis is None else axis_index(x.shape, axis)
    if not x.shape:
        return x
    op = Reduce(kind, first, len(x.shape) if axis is None else first + 1)
    return reshape(op(x), op.kept(x.shape)) if keepdims else op(x)


@public
def sum_(x: Tensor, axis: int | None = -1, keepdims: bool = False) -> Tensor:
    """The sum along `axis`, or of everything if that is nil. `keepdims` leaves a length of 1 in its place."""
    return _reduce("sum", x, axis, keepdims)


@public
def mean(x: Tensor, axis: int | None = -1, keepdims: bool = False) -> Tensor:
    """The mean, along the axes that `sum` takes."""
    total = sum_(x, axis, keepdims)
    reduced = x.shape if axis is None else (x.shape[axis],)
    if reduced and isinstance(reduced[0], Axis):
        return total / (sum_(ones(reduced[:1])) * fixed_size(reduced))
    return total / fixed_size(reduced)


@public
def max_(x: Tensor, axis: int | None = -1, keepdims: bool = False) -> Tensor:
    """The largest value, along the axes that `sum` takes."""
    return _reduce("max", x, axis, keepdims)


@public
def min_(x: Tensor, axis: int | None = -1, keepdims: bool = False) -> Tensor:
    """The smallest value, along the axes that `sum` takes."""
    return -max_(-x, axis, keepdims)


@public
def logsumexp(x: Tensor, axis: int | None = -1, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow, along the axes that `sum` takes."""
    peak = stop_gradient(max_(x, axis, keepdims=True))
    peak = elementwise("maximum", elementwise("minimum", peak, _LARGEST), -_LARGEST)  # infinities do not subtract
    total = sum_(exp(x - peak), axis, keepdims)
    return log(total) + reshape(peak, total.shape)
