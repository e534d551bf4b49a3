"""Lazy tensors, and the ops and nodes that make them."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from types import EllipsisType
from typing import Any, ClassVar, Protocol, Self

from numpy.typing import NDArray

from uzaleat.graph.intervals import Interval
from uzaleat.graph.origin import GraphError, Origin, current_origin, traced_at, traced_at_caller
from uzaleat.graph.shapes import Axis, DType, Shape, Spec, axis_index, check_shape, fixed_size, show, symbolic_axis

Array = NDArray[Any]
Key = int | slice | EllipsisType | None
Gradients = Sequence["Tensor | None"]

OPS: dict[str, type[Op]] = {}
FUNCTIONS: dict[str, Callable[..., Any]] = {}


class DecodeState(Protocol):
    """Makes the variables in which a sequence op keeps its state between decode runs."""

    def cache(self, keys: Tensor, values: Tensor, window: int) -> Sequence[Tensor]:
        """The bounds [slots + 1] of each slot's ring, and where those keys and values are kept, as [places, ...].

        A ring has room for its slot's text; or with a `window`, for a run's tokens and the `window - 1` before them.
        """

    def kept(self, shape: Shape) -> Tensor:
        """[slots, *shape]: the same size however long the text is."""


class Layout(Enum):
    """How an op's kernels need an operand to lie in memory. The planner copies what lies otherwise."""

    ANY = auto()
    ROWS = auto()  # any stride along the first axis, dense after it
    MATRIX = auto()  # dense, or two axes of which one is dense
    TABLE = auto()  # dense, or two axes of which the last is dense
    DENSE = auto()


@dataclass(frozen=True)
class Op:
    """An entry of the op table: shape rule, gradient and NumPy reference. Its fields are its fixed arguments.

    Equal ops on the same inputs give the same result, which is how repeated work is found.
    """

    reads: ClassVar[Layout] = Layout.ROWS
    writes: ClassVar[Layout] = Layout.DENSE
    accumulates: ClassVar[bool] = False  # its kernels can add the result to what the output holds
    overwrites: ClassVar[tuple[int, ...]] = ()  # inputs whose memory the first output may take
    external: ClassVar[bool] = False  # its values come at run time, from the host or from a variable
    on_last_axis: ClassVar[bool] = False  # it treats all that comes before its one input's last axis alike
    sequence: ClassVar[bool] = False  # it looks across the tokens of a segment; its one int32 input is their table

    infer: ClassVar[Callable[..., Sequence[Spec]]]  # the outputs' shapes, from the input tensors
    reference: ClassVar[Callable[..., Any]]  # the output arrays, from input arrays, in their precision

    def __init_subclass__(cls) -> None:
        if ("reference" in vars(cls)) != ("advance" in vars(cls)):  # a recurrence is defined by the second
            OPS[cls.__name__] = cls

    @property
    def label(self) -> str:
        """Its name in messages and profiles."""
        return re.sub("_grad$", " gradient", re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", type(self).__name__).lower())

    @property
    def kernel(self) -> str:
        """The CPU kernel, if that takes the operands as they lie, with `numbers_for_kernel`."""
        return ""

    @property
    def keeps(self) -> bool:
        """Whether its last input is decode state, with a row for each slot, which it changes."""
        return False

    @property
    def looks_ahead(self) -> bool:
        """Whether it is a sequence op whose result depends on later tokens."""
        return False

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        """The gradient of each input, given that of the first output. Other outputs only serve this method."""
        raise GraphError(f"{type(self).__name__} has no gradient", node.origin)

    def gradients(self, node: Node, grads: Gradients) -> Gradients:
        """As `gradient`, for an op through whose other outputs gradients flow too."""
        assert grads[0] is not None
        return self.gradient(node, grads[0])

    def for_inference(self, inputs: Sequence[Tensor], state: DecodeState | None) -> Tensor | None:
        """What stands in for the first output outside training, if that differs. Decoding gives a `state`."""
        return None

    def interval(self, node: Node, *inputs: Interval | None) -> Interval | None:
        """The range of its first output, if that holds integers, given the ranges of the inputs."""
        return None

    def numbers_for_kernel(self) -> tuple[Sequence[int], Sequence[float]]:
        """The fixed arguments of `kernel`: the whole ones, and the real ones."""
        return (), ()

    def operations(self, shapes: Sequence[tuple[int, ...]], lengths: Sequence[int]) -> float:
        """The multiplications and additions in its products, given its inputs', outputs' and segments' sizes."""
        return 0

    def make_valid(self, *inputs: Array) -> None:
        """Changes random inputs, in place, to ones that a model could give it. A GPU's driver is tested on them."""

    def node(self, *inputs: Tensor) -> Node:
        node = Node(self, inputs, current_origin.get())
        specs = self.infer(*inputs)
        for spec in specs:
            check_shape(spec.shape)
        return node.giving(specs)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.node(*inputs).outputs[0]


@dataclass(frozen=True)
class ShapedOp(Op):
    """An op that is told the shape of its output, since its inputs do not give it."""

    shape: Shape

    def with_shape(self, shape: Shape) -> Self:
        return dataclasses.replace(self, shape=shape)


@dataclass(eq=False)
class Node:
    """One use of an op."""

    op: Op
    inputs: tuple[Tensor, ...] = field(repr=False)
    origin: Origin | None
    outputs: tuple[Tensor, ...] = ()
    is_known: bool = False
    intervals: tuple[Interval | None, ...] = ()  # of the outputs, once `interval_of` has been asked
    serial: int = field(default_factory=itertools.count().__next__)  # nodes run in the order of their making

    def giving(self, outputs: Sequence[Spec | Tensor]) -> Self:
        """Completes a new node with outputs like these."""
        self.outputs = tuple([Tensor(self, y.shape, y.dtype) for y in outputs])
        self.is_known = (
            not self.op.external and all(x.node.is_known for x in self.inputs) and not any(y.axis for y in self.outputs)
        )
        return self

    def again(self, inputs: Sequence[Tensor]) -> Node:
        """The same op, from the same place in the source. On inputs like its own, the shape rule need not run."""
        for new, old in zip(inputs, self.inputs, strict=True):
            if new.shape != old.shape or new.dtype != old.dtype:
                with traced_at(self.origin):
                    return self.op.node(*inputs)
        return Node(self.op, tuple(inputs), self.origin).giving(self.outputs)


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Tensor | float], Tensor]:
    def apply(self: Tensor, other: Tensor | float) -> Tensor:
        with traced_at_caller():
            result: Tensor = FUNCTIONS[name](other, self) if reflected else FUNCTIONS[name](self, other)
        return result

    return apply


_FROM_PYTORCH = {"dim": "axis", "keepdim": "keepdims", "min": "low", "max": "high"}


def _method(name: str, takes_shape: bool = False, **defaults: object) -> Callable[..., Any]:
    """The tensor function of that name. `defaults` are for a call with no argument by position."""

    def apply(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if takes_shape and args and not isinstance(args[0], Sequence):
            args = (args,)
        named = ({} if args else defaults) | {_FROM_PYTORCH.get(key, key): value for key, value in kwargs.items()}
        with traced_at_caller():
            return FUNCTIONS[name](self, *args, **named)

    return apply


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A value that is not computed until it is read or a plan needs it.

    As in NumPy, `==` compares values. Sets and dicts go by identity, and lists and tuples cannot be searched.
    """

    node: Node
    shape: Shape
    dtype: DType

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to us

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", reflected=True)
    __matmul__ = _operator("matmul")
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)

    abs = __abs__ = _method("abs")
    sign, round, floor, clamp = _method("sign"), _method("round"), _method("floor"), _method("clamp")
    square, sqrt, rsqrt, pow = _method("square"), _method("sqrt"), _method("rsqrt"), _method("pow")
    exp, log, sin, cos, tanh = _method("exp"), _method("log"), _method("sin"), _method("cos"), _method("tanh")
    sigmoid, relu = _method("sigmoid"), _method("relu")
    softmax, log_softmax = _method("softmax"), _method("log_softmax")
    sum, mean = _method("sum", axis=None), _method("mean", axis=None)  # of everything, as in NumPy
    max, min = _method("max", axis=None), _method("min", axis=None)
    argmax, cumsum, logsumexp = _method("argmax"), _method("cumsum"), _method("logsumexp")
    reshape = view = _method("reshape", takes_shape=True)
    broadcast_to = _method("broadcast_to", takes_shape=True)
    transpose, split, detach = _method("transpose"), _method("split"), _method("stop_gradient")
    T = mT = property(transpose)

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if isinstance(other, str | None) else FUNCTIONS["equal"](self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if isinstance(other, str | None) else FUNCTIONS["not_equal"](self, other)

    def __contains__(self, value: object) -> bool:
        raise GraphError("`in` cannot search a tensor, whose values come later; use max(x == value)")

    def __neg__(self) -> Tensor:
        return self * -1

    def __getitem__(self, key: Key | tuple[Key, ...]) -> Tensor:
        from uzaleat.graph.ops.views import index

        with traced_at_caller():
            return index(self, key if isinstance(key, tuple) else (key,))

    def unsqueeze(self, axis: int) -> Tensor:
        axis = axis_index((*self.shape, 1), axis)
        return self[(*[slice(None)] * axis, None)]

    def squeeze(self, axis: int) -> Tensor:
        if self.shape[axis := axis_index(self.shape, axis)] != 1:
            raise GraphError(f"cannot squeeze axis {axis} of {show(self.shape)}, whose length is not 1")
        return self[(*[slice(None)] * axis, 0)]

    def flatten(self, first: int = 0) -> Tensor:
        """Joins the axes from `first` on."""
        first = axis_index(self.shape, first)
        result: Tensor = self.reshape(*self.shape[:first], fixed_size(self.shape[first:]))
        return result

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __bool__(self) -> bool:
        raise GraphError(
            "cannot branch on a tensor, whose values come later; use where(condition, a, b). "
            "For `x in (a, b)` write (x == a) + (x == b), and to tell two tensors apart use `is`"
        )

    def __repr__(self) -> str:
        return f"tensor({self.dtype} {show(self.shape)})"

    @property
    def axis(self) -> Axis | None:
        """The first axis, if it is symbolic."""
        return symbolic_axis(self.shape)

    @property
    def is_known(self) -> bool:
        """Whether the values follow from constants alone."""
        return self.node.is_known


def within(x: Tensor, interval: Interval | None) -> Tensor:
    """Declares the interval of a new tensor whose op cannot know it."""
    x.node.intervals = (interval,)
    return x


def interval_of(x: Tensor) -> Interval | None:
    """The range of an integer tensor's values; None for real numbers."""

    def found(y: Tensor) -> Interval | None:
        return next(interval for output, interval in zip(y.node.outputs, y.node.intervals, strict=True) if output is y)

    pending = [x.node]
    while pending:
        node = pending.pop()
        if missing := [y.node for y in node.inputs if not y.node.intervals]:
            pending += [node, *missing]
        elif not node.intervals:
            first, *others = (Interval() if y.dtype == "int32" else None for y in node.outputs)
            node.intervals = (node.op.interval(node, *map(found, node.inputs)) or first, *others)
    return found(x)


def nodes_behind(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they need, in running order."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for tensor in pending.pop().inputs:
            if tensor.node not in seen:
                seen.add(tensor.node)
                pending.append(tensor.node)
    return sorted(seen, key=lambda node: node.serial)
