"""A kernel call, as the kernels' modules describe it: on views, with no Vulkan object yet."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.tuning import ELEMENT_WORK, ROW_ELEMENTS, THREADS
from uzaleat.graph.packs.call import PackCall
from uzaleat.graph.plan import Block, View, dense_strides
from uzaleat.graph.shapes import Axis

FAULT = View(Block(1), (), (), "int32")  # the word in which kernels report an id outside its table


@dataclass(frozen=True)
class Length:
    """What `live` in kernel.glsl takes."""

    axis: Axis | None
    start: int
    capacity: int
    factor: int

    @property
    def most(self) -> int:
        return self.capacity * self.factor


def length_of(view: View, axes: int | None = 1) -> Length:
    """The elements of a view's first so many axes, or of all."""
    shape = view.shape[:axes]
    return Length(view.axis, view.start, shape[0], math.prod(shape[1:])) if shape else Length(None, 0, 1, 1)


Arguments = Sequence[float | Length | Sequence[float]]  # in the order of a shader's ARGUMENTS


class Setting(NamedTuple):
    """What a kernel's module is told besides the instruction."""

    device: DeviceInfo
    half: bool
    number: int  # of the instruction, to report a fault with


@dataclass(frozen=True)
class Launch:
    shader: str
    reads: Sequence[View]  # bound in this order, and then
    writes: Sequence[View]
    arguments: Arguments
    groups: int
    constants: Sequence[int] = ()
    threads: int = THREADS
    operations: float = 0  # besides moving its views
    advances: Sequence[int] = ()  # in a loop: how many elements each binding moves on with every turn
    spirv: bytes | None = None  # of a shader from a pack
    on_host: PackCall | None = None  # with this there is no shader: the plan pauses, and the CPU computes it
    instruction: int = 0  # its number in the plan

    @property
    def work(self) -> float:
        return self.operations + ELEMENT_WORK * sum(math.prod(view.shape) for view in {*self.reads, *self.writes})

    def packed_arguments(self, axes: Sequence[Axis]) -> bytes:
        """As std140 lays them out, given that vectors come first."""
        words: list[float] = []
        for argument in self.arguments:
            if isinstance(argument, Length):
                axis = axes.index(argument.axis) if argument.axis else -1
                words += [axis, argument.start, argument.capacity, argument.factor]
            else:
                words += argument if isinstance(argument, Sequence) else [argument]
        return b"".join(
            _real(word) if isinstance(word, float) else struct.pack("I", int(word) % 2**32) for word in words
        )


def _real(number: float) -> bytes:
    try:
        return struct.pack("=f", number)
    except OverflowError:
        return struct.pack("=f", math.copysign(math.inf, number))


def scratch(*shape: int) -> View:
    """Memory that lasts for one instruction's launches."""
    return View(Block(math.prod(shape)), shape, dense_strides(shape), "float32")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def groups_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def lanes_for(width: int) -> int:
    """The threads that share a row."""
    return min(THREADS, power_of_two(ceil_div(width, ROW_ELEMENTS)))


def in_quads(view: View, axis: int = -1) -> bool:
    """Whether the view can be read along `axis` in aligned fours."""
    axis %= len(view.shape)
    others = (stride for i, stride in enumerate(view.strides) if i != axis and view.shape[i] > 1)
    whole_quads = view.shape[axis] % 4 == 0 and not (view.axis and axis == 0)
    return whole_quads and view.strides[axis] == 1 and all(place % 4 == 0 for place in (view.offset, *others))
