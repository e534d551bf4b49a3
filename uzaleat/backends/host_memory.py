"""Buffers and arenas in the process's own memory, as the reference and CPU backends keep them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.ops.attention import CachedAttention
from uzaleat.graph.plan import ITEM_BYTES, Buffer, Plan, View, held_dtype
from uzaleat.graph.shapes import Axis, DType
from uzaleat.graph.tensor import Array
from uzaleat.system.memory import HUGE_PAGE, start_in_small_pages, zeroed_pages

_CACHE_LINE = 64


def zeroed_bytes(size: int) -> Array:
    """Aligned zeros. Large ones cost no memory until they are written, and lie in huge pages where Linux has them."""
    try:
        if size < HUGE_PAGE:
            raw = np.zeros(size + _CACHE_LINE, np.uint8)
            return raw[-raw.ctypes.data % _CACHE_LINE :][:size]
        return np.frombuffer(zeroed_pages(size), np.uint8)
    except (OSError, MemoryError) as error:
        raise UzaleatError(
            f"cannot get {size / 2**20:,.1f} MiB more of memory; choose a smaller model or context"
        ) from error


def _start_in_small_pages(memory: Array) -> None:
    """A KV cache fills a row at a time, so its first row should not cost a huge page."""
    owner: object = memory
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    start_in_small_pages(owner)


class HostBuffer:
    def __init__(self, values: Array) -> None:
        self.shape, self.dtype = values.shape, held_dtype(values)
        self.bytes = values.reshape(-1).view(np.uint8)
        self._values = values

    @classmethod
    def of_zeros(cls, shape: tuple[int, ...], dtype: DType) -> "HostBuffer":
        return cls(zeroed_bytes(math.prod(shape) * ITEM_BYTES).view(dtype).reshape(shape))

    def read(self) -> Array:
        return self._values

    def write(self, values: Array) -> None:
        self._values[...] = values

    def read_part(self, start: int, count: int) -> Array:
        return self._values.reshape(-1)[start : start + count]

    def write_part(self, start: int, values: Array) -> None:
        self.read_part(start, len(values))[:] = values


def _bytes_of(buffer: Buffer) -> Array:
    assert isinstance(buffer, HostBuffer)
    return buffer.bytes


class HostMemory:
    """All the memory of one loaded plan."""

    def __init__(self, plan: Plan, variables: Mapping[str, Buffer], scratch: Sequence[Buffer] = ()) -> None:
        own = plan.arenas[: len(plan.arenas) - len(scratch)]
        self._arenas = [*map(zeroed_bytes, own), *map(_bytes_of, scratch)]
        self._variables = {name: _bytes_of(variables[name]) for name in plan.variables}
        self._inputs = [(name, self.array(view)) for name, view in plan.inputs.items()]
        self._outputs = [(view.axis, self.array(view)) for view in plan.outputs]
        for view, values in plan.constants:
            self.array(view)[...] = values
        for instruction in plan.instructions:
            for cache in instruction.inputs[-2:] if isinstance(instruction.op, CachedAttention) else ():
                _start_in_small_pages(self.array(cache))

    def array(self, view: View) -> Array:
        """The view at its full capacity. NumPy refuses one that reaches outside its memory."""
        block = view.block
        if block.variable is None:
            memory = self._arenas[block.arena][block.offset : block.offset + block.size * ITEM_BYTES]
        else:
            memory = self._variables[block.variable]
        strides = [stride * ITEM_BYTES for stride in view.strides]
        return np.ndarray(view.shape, view.dtype, memory, view.offset * ITEM_BYTES, strides)

    def feed(self, feeds: Mapping[str, Array]) -> None:
        for name, array in self._inputs:
            values = feeds[name]
            (array[: len(values)] if array.ndim else array)[...] = values

    def results(self, counts: Mapping[Axis, int]) -> list[Array]:
        return [array[: counts[axis]] if axis else array for axis, array in self._outputs]
