"""A kernel call, as the kernels' modules describe it: on views, with no Vulkan object yet."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.tuning import ELEMENT_WORK, ROW_ELEMENTS, THREADS
from uzaleat.graph.packs.call import PackCall
from uzaleat.graph.plan import ITEM_BYTES, Block, Pause, View, dense_strides
from uzaleat.graph.shapes import Axis

FAULT = View(Block(1), (), (), "int32")  # the word in which kernels report an id outside its table
HALF_BYTES = 2
OCTET = 8  # elements that move at once, in fp16
HALF_SLOTS = 255  # the specialization constant that marks the bindings in fp16, in a shader's `_half` build


@dataclass(eq=False)
class Padded(Block):
    """A matrix whose rows take whole octets. Zeros follow each row, as far as its readers' vectors go."""

    columns: int = 0

    @property
    def stride(self) -> int:
        return ceil_div(self.columns, OCTET) * OCTET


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
    on_host: PackCall | Pause | None = None  # with this there is no shader: the plan pauses, and the CPU runs it
    on_matrices: bool = False  # cooperative ones
    instruction: int = 0  # its number in the plan

    @property
    def half_slots(self) -> int:
        """A bit for each binding whose tensor is stored in fp16."""
        return sum(is_half(view) << slot for slot, view in enumerate([*self.reads, *self.writes]))

    @property
    def build(self) -> str:
        """The name of its SPIR-V. That and the specialization constants make its pipeline."""
        return self.shader.removesuffix("_half") + "_half" if self.half_slots else self.shader

    @property
    def specialization(self) -> dict[int, int]:
        constants = dict(enumerate([self.threads, *self.constants]))
        return constants | {HALF_SLOTS: slots} if (slots := self.half_slots) else constants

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


def zero_filled(values: Sequence[float], count: int) -> list[float]:
    """For an argument that is an array of `count` in the shader."""
    return [*values, *[0] * (count - len(values))]


def scratch(*shape: int, item_bytes: int = ITEM_BYTES) -> View:
    """Memory that lasts for one instruction's launches."""
    return View(Block(math.prod(shape), item_bytes=item_bytes), shape, dense_strides(shape), "float32")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def groups_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def lanes_for(width: int) -> int:
    """The threads that share a row."""
    return min(THREADS, power_of_two(ceil_div(width, ROW_ELEMENTS)))


def is_half(view: View) -> bool:
    return view.block.item_bytes == HALF_BYTES


def with_padding(view: View) -> View:
    """The view and the padding that follows its rows, if any does."""
    if not isinstance(block := view.block, Padded):
        return view
    left, padding = block.columns - view.offset % block.stride, block.stride - block.columns
    axes = zip(view.shape, view.strides, strict=True)
    return replace(view, shape=tuple(length + padding * ((length, stride) == (left, 1)) for length, stride in axes))


def run_of(*views: View) -> int:
    """The elements that a thread of runs.glsl takes at a time."""
    return 4 if all(map(in_quads, views)) else 1


def in_quads(view: View, axis: int = -1, size: int = 4) -> bool:
    """Whether the view can be read along `axis` in aligned fours, or in runs of another size."""
    axis %= len(view.shape)
    others = (stride for i, stride in enumerate(view.strides) if i != axis and view.shape[i] > 1)
    whole_quads = view.shape[axis] % size == 0 and not (view.axis and axis == 0)
    return whole_quads and view.strides[axis] == 1 and all(place % size == 0 for place in (view.offset, *others))
