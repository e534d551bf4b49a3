"""Shapes, whose first axis may have a length that is known only at run time."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal, NamedTuple

from uzaleat.graph.origin import GraphError

MAX_RANK = 6
MAX_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Axis:
    """A symbolic length. A plan is built for a capacity, and each run says how much of it is live."""

    name: str

    def __repr__(self) -> str:
        return self.name


TOKENS = Axis("tokens")

Dim = int | Axis
Shape = tuple[Dim, ...]
DType = Literal["float32", "int32"]


class Spec(NamedTuple):
    """What a shape rule says of one output."""

    shape: Shape
    dtype: DType = "float32"


def show(shape: Shape) -> str:
    return str(list(shape))


def symbolic_axis(shape: Shape) -> Axis | None:
    return shape[0] if shape and isinstance(shape[0], Axis) else None


def fixed_dims(shape: Shape) -> tuple[int, ...]:
    """The shape without a symbolic axis."""
    return tuple([dim for dim in shape if isinstance(dim, int)])


def fixed_size(shape: Shape) -> int:
    """The number of elements, with a symbolic axis counted as one."""
    return math.prod(fixed_dims(shape))


def check_shape(shape: Shape) -> None:
    if Axis in map(type, shape[1:]):
        raise GraphError(f"the result would have shape {show(shape)}, but only the first axis can be the tokens")
    lengths = fixed_dims(shape)
    if lengths and min(lengths) < 1:
        raise GraphError(f"the result would have shape {show(shape)}, but every axis needs a length of 1 or more")
    if len(shape) > MAX_RANK:
        raise GraphError(f"a tensor can have {MAX_RANK} axes, and {show(shape)} has {len(shape)}")
    if math.prod(lengths) > MAX_ELEMENTS:
        raise GraphError(f"a tensor can have {MAX_ELEMENTS:,} elements, and {show(shape)} has {fixed_size(shape):,}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule: shapes are lined up at their last axis, and a length of 1 stretches."""
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result: list[Dim] = []
    for dims in zip_longest(*map(reversed, shapes), fillvalue=1):
        lengths = set(dims) - {1}
        if len(lengths) > 1:
            raise GraphError(f"shapes {' and '.join(map(show, shapes))} do not broadcast")
        result.insert(0, lengths.pop() if lengths else 1)
    return tuple(result)


def axis_index(shape: Shape, axis: int) -> int:
    """`axis` counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise GraphError(f"shape {show(shape)} has no axis {axis}")
    return axis % len(shape)


def fixed_length(shape: Shape, axis: int, action: str) -> int:
    """The length of an axis that `action` needs to know while tracing."""
    dim = shape[axis_index(shape, axis)]
    if isinstance(dim, Axis):
        raise GraphError(
            f"cannot {action} along the tokens of {show(shape)}: only sequence ops, such as attention, look across them"
        )
    return dim
