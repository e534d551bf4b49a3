"""Ops that rearrange values. All but `Concat` cost nothing where the strides allow it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral
from typing import TypeGuard, cast

import numpy as np

from uzaleat.graph.intervals import Interval, union
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import (
    Dim,
    Spec,
    axis_index,
    broadcast_shapes,
    fixed_length,
    fixed_size,
    show,
    symbolic_axis,
)
from uzaleat.graph.tensor import Array, Gradients, Node, Op, ShapedOp, Tensor

MAX_PARTS = 4096


@dataclass(frozen=True)
class _Rearrangement(Op):
    def interval(self, node: Node, *inputs: Interval | None) -> Interval | None:
        return inputs[0] if len(inputs) == 1 else union(*inputs)


@dataclass(frozen=True)
class Reshape(ShapedOp, _Rearrangement):
    def infer(self, x: Tensor) -> list[Spec]:
        if symbolic_axis(self.shape) != x.axis or fixed_size(self.shape) != fixed_size(x.shape):
            reason = "the first axis must stay the tokens" if x.axis != symbolic_axis(self.shape) else "sizes differ"
            raise GraphError(f"cannot reshape {show(x.shape)} to {show(self.shape)}: {reason}")
        return [Spec(self.shape, x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [reshape(grad, node.inputs[0].shape)]

    def reference(self, x: Array) -> Array:
        return x.reshape(cast(tuple[int, ...], self.shape))


@dataclass(frozen=True)
class Broadcast(ShapedOp, _Rearrangement):
    def infer(self, x: Tensor) -> list[Spec]:
        if broadcast_shapes(x.shape, self.shape) != self.shape:
            raise GraphError(f"cannot broadcast {show(x.shape)} to {show(self.shape)}")
        return [Spec(self.shape, x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        from uzaleat.graph.ops.reductions import sum_to

        return [sum_to(grad, node.inputs[0].shape)]

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, cast(tuple[int, ...], self.shape))


@dataclass(frozen=True)
class Transpose(_Rearrangement):
    first: int
    second: int

    def infer(self, x: Tensor) -> list[Spec]:
        shape = list(x.shape)
        shape[self.first] = fixed_length(x.shape, self.second, "transpose")
        shape[self.second] = fixed_length(x.shape, self.first, "transpose")
        return [Spec(tuple(shape), x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        from uzaleat.graph.ops.matmul import Contract

        if isinstance(grad.node.op, Contract):  # a tied head: its gradient can go straight to the embedding's
            return [Contract()(*reversed(grad.node.inputs))]
        return [self(grad)]

    def reference(self, x: Array) -> Array:
        return x.swapaxes(self.first, self.second)


@dataclass(frozen=True)
class Slice(_Rearrangement):
    """Its gradient is put together in `autodiff`, where the slices of one tensor meet."""

    axis: int
    start: int
    stop: int

    def infer(self, x: Tensor) -> list[Spec]:
        return [Spec((*x.shape[: self.axis], self.stop - self.start, *x.shape[self.axis + 1 :]), x.dtype)]

    def reference(self, x: Array) -> Array:
        return x[(slice(None),) * self.axis + (slice(self.start, self.stop),)]


@dataclass(frozen=True)
class Concat(_Rearrangement):
    axis: int

    def slices(self, parts: Sequence[Tensor]) -> list[Slice]:
        """Where each part lies in the result."""
        stops = list(accumulate(fixed_length(part.shape, self.axis, "concat") for part in parts))
        return [Slice(self.axis, start, stop) for start, stop in zip([0, *stops], stops, strict=False)]

    def infer(self, *parts: Tensor) -> list[Spec]:
        if len({(len(p.shape), p.shape[: self.axis], p.shape[self.axis + 1 :]) for p in parts}) > 1:
            shapes = " and ".join(show(part.shape) for part in parts)
            raise GraphError(f"concat: shapes {shapes} may differ only along axis {self.axis}")
        shape = list(parts[0].shape)
        shape[self.axis] = self.slices(parts)[-1].stop
        return [Spec(tuple(shape), "int32" if all(part.dtype == "int32" for part in parts) else "float32")]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [cut(grad) for cut in self.slices(node.inputs)]

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@public
def shape(x: Tensor) -> list[Dim]:
    """The lengths of the axes. An activation's first is the tokens, which can be handed on but is no number."""
    return list(x.shape)


@public
def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The same values in another shape. In an activation, a first length of -1 is the tokens; one other may be -1."""
    dims = list(shape)
    if x.shape and dims[:1] == [-1] and (x.axis or -1 in dims[1:]):  # in `train_step`, the tokens are a plain length
        dims[0] = x.shape[0]
    if dims.count(-1) == 1 and (rest := -fixed_size(tuple(dims))) > 0 and fixed_size(x.shape) % rest == 0:
        dims[dims.index(-1)] = fixed_size(x.shape) // rest
    return x if tuple(dims) == x.shape else Reshape(tuple(dims))(x)


@public
def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x`, repeated along the axes that it lacks or where its length is 1."""
    return x if tuple(shape) == x.shape else Broadcast(tuple(shape))(x)


@public
def transpose(x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    """Swaps two axes, by default the last two. The tokens stay first."""
    first, second = axis_index(x.shape, first), axis_index(x.shape, second)
    return x if first == second else Transpose(first, second)(x)


@public
def split(x: Tensor, parts: int | Sequence[int], axis: int = -1) -> list[Tensor]:
    """Cuts an axis into that many equal parts, or into parts of the listed lengths."""
    length = fixed_length(x.shape, axis, "split")
    count = len(parts) if isinstance(parts, Sequence) else parts
    if not 1 <= count <= MAX_PARTS:
        raise GraphError(f"split makes 1 to {MAX_PARTS} parts, not {count}")
    lengths = list(parts) if isinstance(parts, Sequence) else [length // parts] * parts
    if sum(lengths) != length or min(lengths) < 1:
        raise GraphError(f"cannot split the {length} of {show(x.shape)} into {parts} parts")
    stops = accumulate(lengths)
    return [Slice(axis_index(x.shape, axis), stop - n, stop)(x) for n, stop in zip(lengths, stops, strict=True)]


@public
def concat(parts: Sequence[Tensor], axis: int = -1) -> Tensor:
    """Joins tensors along an axis."""
    if not 1 <= len(parts) <= MAX_PARTS:
        raise GraphError(f"concat joins 1 to {MAX_PARTS} tensors, not {len(parts)}")
    return Concat(axis_index(parts[0].shape, axis))(*parts)


def _every(x: Tensor, axis: int, span: range) -> Tensor:
    """The places of `span` along an axis. With a step, they are the first column of a table that is a step wide."""
    if len(span) < 2 or span.step == 1:
        return Slice(axis, span.start, span.start + len(span))(x)
    rows = Slice(axis, span.start, span[-1])(x)
    table = reshape(rows, (*x.shape[:axis], len(span) - 1, span.step, *x.shape[axis + 1 :]))
    firsts = index(table, [*[slice(None)] * (axis + 1), 0])
    return Concat(axis)(firsts, Slice(axis, span[-1], span[-1] + 1)(x))


def _is_span(key: object) -> TypeGuard[slice]:
    if not isinstance(key, slice) or not all(isinstance(n, Integral | None) for n in (key.start, key.stop, key.step)):
        return False
    return key.step is None or bool(key.step > 0)


def index(x: Tensor, keys: Sequence[object]) -> Tensor:
    """`x[keys]`, with NumPy's meaning for whole numbers, slices that run forwards, `...` and None."""
    given = sum(key is not None and key is not ... for key in keys)
    if given > len(x.shape):
        raise GraphError(f"{given} indices are too many for shape {show(x.shape)}")
    gap = next((place for place, key in enumerate(keys) if key is ...), len(keys))
    result, axis = x, len(x.shape)
    for key in reversed([*keys[:gap], *[slice(None)] * (len(x.shape) - given), *keys[gap + 1 :]]):
        axis -= key is not None
        if key is None:
            result = reshape(result, (*result.shape[:axis], 1, *result.shape[axis:]))
        elif isinstance(key, Integral):
            if not -(length := fixed_length(x.shape, axis, "index")) <= int(key) < length:
                raise GraphError(f"index {key} is outside axis {axis} of shape {show(x.shape)}")
            result = _every(result, axis, range(length)[int(key) :][:1])
            result = reshape(result, result.shape[:axis] + result.shape[axis + 1 :])
        elif not _is_span(key):
            raise GraphError(
                "a tensor's indices are whole numbers, slices that run forwards, None and one `...`; "
                "for ids, use embedding"
            )
        elif key != slice(None):
            result = _every(result, axis, range(fixed_length(x.shape, axis, "index"))[key])
    return result


def is_view(node: Node) -> bool:
    """Then it has no memory of its own."""
    return isinstance(node.op, Broadcast | Reshape | Slice | Transpose)
