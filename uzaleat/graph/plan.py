"""A plan: a flat list of kernel calls on strided views of memory. This is all that a backend sees."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, Protocol, runtime_checkable

from uzaleat.graph.origin import GraphError, Origin
from uzaleat.graph.shapes import Axis, DType
from uzaleat.graph.tensor import Array, Layout, Op

ITEM_BYTES = 4

Precision = Literal["fp32", "half", "int8"]  # of a matmul's inputs; sums and variables are always fp32
TOLERANCE = {"fp32": 1e-3, "half": 3e-2}  # between two backends, as a share of a tensor's largest value


@dataclass(frozen=True)
class Limits:
    """What fusion, the memory plan and a model's variables must keep to on a backend."""

    alignment: int = 64  # bytes
    memory_bytes: int = 2**62  # all allocations together
    free_bytes: int = 2**62  # of a device's, when it was opened; no plan may depend on it, or results would not repeat
    shares_memory: bool = True  # with the host
    host_bytes: int = 0  # that running it takes of the host's memory, whatever the plan
    arena_bytes: int = 2**62  # the largest single allocation
    binding_bytes: int = 2**62  # the largest tensor that a sequence op can take; other ops work on parts
    operands: int = 8  # of a fused program, with its output
    program_values: int = 32  # its operands, numbers and steps together
    breadth: int = 1  # how many times more work than a CPU it wants at once
    pays_for_capacity: bool = False  # a run costs it about what a full one would, however few rows are live
    adds_products: bool = False  # it takes the stage of graph/accumulation.py
    chunk_bytes: int = 0  # that a chunk of logits may take, where memory is plentiful and no cache would hold it
    last_stage: Callable[[Plan], None] | None = None  # its own changes to a plan whose blocks have no place yet


@dataclass(eq=False)
class Block:
    """Memory for one tensor: a named variable, or a place in an arena, which the memory plan gives it."""

    size: int  # elements
    variable: str | None = None
    pinned: bool = False  # the host reads or writes it, so no other block may share its place
    arena: int = -1
    offset: int = -1  # bytes
    item_bytes: int = ITEM_BYTES  # fewer where a backend's last stage stores it in fewer bits


@lru_cache(maxsize=1024)  # a model has few shapes, and lowering asks about each many times
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def held_dtype(values: Array) -> DType:
    """The dtype of an array that kernels can use without a copy."""
    if values.dtype not in ("float32", "int32") or not (values.flags.c_contiguous and values.flags.aligned):
        raise ValueError(f"a buffer holds dense, aligned float32 or int32, not {values.dtype} strided {values.strides}")
    return "int32" if values.dtype == "int32" else "float32"


@dataclass(frozen=True)
class View:
    """A tensor within a block. With an `axis`, `shape[0]` is a capacity, for that axis's rows from `start` on."""

    block: Block
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # elements
    dtype: DType
    axis: Axis | None = None
    offset: int = 0  # elements
    start: int = 0

    def live_shape(self, counts: Mapping[Axis, int]) -> tuple[int, ...]:
        if self.axis is None:
            return self.shape
        return (min(max(counts[self.axis] - self.start, 0), self.shape[0]), *self.shape[1:])

    def _is_dense_from(self, first: int) -> bool:
        if self.strides == dense_strides(self.shape):
            return True
        pairs = list(zip(self.shape, self.strides, dense_strides(self.shape), strict=True))[first:]
        return all(length == 1 or stride == dense for length, stride, dense in pairs)

    def lies(self, layout: Layout) -> bool:
        if layout is Layout.ANY or self._is_dense_from(0):
            return True
        if layout is Layout.ROWS:
            return len(self.shape) > 1 and self._is_dense_from(1)
        if layout is Layout.TABLE:
            return len(self.shape) == 2 and self._is_dense_from(1)
        return layout is Layout.MATRIX and len(self.shape) == 2 and 1 in self.strides

    def reshaped(self, shape: tuple[int, ...]) -> View | None:
        """The view in another shape; None if the strides do not allow it."""
        if self._is_dense_from(0):
            return replace(self, shape=shape, strides=dense_strides(shape))
        if shape[:1] == self.shape[:1] and self._is_dense_from(1):
            return replace(self, shape=shape, strides=self.strides[:1] + dense_strides(shape[1:]))
        return None

    def broadcast(self, shape: tuple[int, ...], axis: Axis | None) -> View:
        kept = [0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(kept)) + tuple(kept), axis=axis)

    def sliced(self, axis: int, start: int, stop: int) -> View:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def transposed(self, first: int, second: int) -> View:
        order = [{first: second, second: first}.get(axis, axis) for axis in range(len(self.shape))]
        return replace(self, shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))


@dataclass(frozen=True)
class Pause(Op):
    """Once all before it has run, the host gets a turn, in which it may write the variables that are its outputs."""

    turn: Callable[[Mapping[Axis, int]], None]  # given the live counts


@dataclass(frozen=True)
class Instruction:
    op: Op
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    accumulate: bool = False  # add to the output
    origin: Origin | None = None

    @property
    def views(self) -> tuple[View, ...]:
        return self.inputs + self.outputs

    def index_error(self) -> GraphError:
        shapes = " and ".join(str(list(view.shape)) for view in self.inputs if view.dtype == "float32")
        advice = "; where a target is -1, put 0 in its place and mask its loss" * self.op.label.startswith("cross_")
        return GraphError(f"an id or position lies outside its table, of shape {shapes}{advice}", self.origin)


@dataclass
class Plan:
    instructions: list[Instruction]
    inputs: dict[str, View]
    outputs: list[View]
    constants: list[tuple[View, Array]]
    variables: dict[str, View]
    axes: list[Axis]
    arenas: list[int] = field(default_factory=list)  # bytes
    own_arenas: int = 0  # the first so many hold the pinned blocks; the rest are scratch, void between runs


class Buffer(Protocol):
    """A variable's memory on a device. One that is allocated starts as zeros."""

    shape: tuple[int, ...]
    dtype: DType

    def read(self) -> Array:
        """The values. They may be the memory itself, and then change with it."""

    def write(self, values: Array) -> None:
        """`values` are broadcast to the variable's shape."""

    def read_part(self, start: int, count: int) -> Array:
        """Some of the values, as if they lay in one row. They too may be the memory itself."""

    def write_part(self, start: int, values: Array) -> None: ...


class Program(Protocol):
    """A plan that is loaded on a device."""

    def run(self, feeds: Mapping[str, Array], counts: Mapping[Axis, int]) -> list[Array]:
        """The live rows of each output, good until the next run. Feeds that the plan does not use are ignored."""


@runtime_checkable
class TimedProgram(Protocol):
    """A program that can be profiled."""

    plan: Plan

    def run(self, feeds: Mapping[str, Array], counts: Mapping[Axis, int], seconds: Array | None = None) -> list[Array]:
        """`seconds`, a float64 for each instruction, has each one's time added to it."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def gpu_calls(self) -> int:
        """The kernels that it has run on a GPU so far."""

    @property
    def cpu_fallbacks(self) -> int:
        """The ops that it has run on the CPU so far, for want of a GPU kernel."""

    def avoid_fp16(self) -> None:
        """Before any plan is loaded, for a model whose activations pass 65,504. A half that was asked for stays."""

    def prefer_int8(self) -> bool:
        """Likewise, for quantized matrices. Returns whether it changes: once at most, and only under `auto`."""

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Buffer: ...

    def hold(self, values: Array) -> Buffer:
        """A buffer with these values, which are dense, and float32 or int32. On the host it is that very memory."""

    def load(self, plan: Plan, variables: Mapping[str, Buffer], scratch: Sequence[Buffer] = ()) -> Program:
        """With `scratch`, those buffers serve as the plan's scratch arenas."""

    def extra_bytes(self, plan: Plan) -> int:
        """What a loaded plan would take besides its variables and arenas."""
