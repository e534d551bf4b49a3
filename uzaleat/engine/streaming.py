"""Frozen matrices that stay on the disk, and pass through two windows as a plan comes to them.

A plan is cut into stages, each of whose matrices fill a window at most. While one stage runs, a thread reads the next
into the other window. A large matrix is multiplied in pieces, and the host looks up the rows of an embedding itself.
A window that holds a whole layer serves both its recomputing and its backward pass, which saves a third of the reading.
"""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uzaleat.backends.host_memory import zeroed_bytes
from uzaleat.engine.weights import Holder, bytes_in
from uzaleat.errors import UzaleatError
from uzaleat.graph import Axis, GraphError, Tensor
from uzaleat.graph.ops.leaves import Input, Variable
from uzaleat.graph.ops.quantized import QuantizedGather, QuantizedMatmul
from uzaleat.graph.ops.views import Concat, Slice
from uzaleat.graph.plan import ITEM_BYTES, Backend, Block, Buffer, Instruction, Pause, Plan, Program, View
from uzaleat.graph.quantization import PANEL, QuantizedLayout
from uzaleat.graph.shapes import DType, fixed_size
from uzaleat.graph.tensor import Array, Node
from uzaleat.system.files import OpenFile

PIECE_BYTES = 24 * 2**20  # of a matrix, at most; it is also the least window
WINDOWS = "window:0", "window:1"
ALIGNMENT = 64  # words

Transfer = Callable[[int, Array], None]  # between a place in a file, in bytes, and a dense array


@dataclass
class DiskBuffer:
    """A variable in a file."""

    shape: tuple[int, ...]
    dtype: DType
    read_into: Transfer
    write_from: Transfer

    def read(self) -> Array:
        return self.read_part(0, math.prod(self.shape)).reshape(self.shape)

    def write(self, values: Array) -> None:
        self.write_part(0, np.broadcast_to(values, self.shape).ravel())

    def read_part(self, start: int, count: int) -> Array:
        self.read_into(start * ITEM_BYTES, values := np.empty(count, self.dtype))
        return values

    def write_part(self, start: int, values: Array) -> None:
        self.write_from(start * ITEM_BYTES, np.ascontiguousarray(values, self.dtype))


class _Spill:
    """A file with no name, for what no model file holds yet. Until it is first written, it reads as zeros."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self._file: OpenFile | None = None
        self._size = 0

    def buffer(self, holder: Holder) -> DiskBuffer:
        start, self._size = self._size, self._size + math.prod(holder.shape) * ITEM_BYTES
        return DiskBuffer(holder.shape, holder.dtype, partial(self._read, start), partial(self._write, start))

    def _read(self, start: int, offset: int, values: Array) -> None:
        count = self._file.read_into(start + offset, values.data) if self._file else 0
        values.view(np.uint8)[count:] = 0

    def _write(self, start: int, offset: int, values: Array) -> None:
        try:
            self._file = self._file or OpenFile(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
            self._file.write(start + offset, values.data)
        except OSError as error:
            raise UzaleatError(
                f"cannot write the {self._size >> 20:,} MiB of weights that are streamed from the model's folder: "
                f"{error.strerror}"
            ) from error


class _Span(NamedTuple):
    """Of a variable, in words."""

    variable: str
    start: int
    length: int


@dataclass(eq=False)
class _Stage:
    window: int
    needs: tuple[Axis | None, int]  # it has work only if that axis has more rows than this
    places: dict[_Span, int] = field(default_factory=dict)  # in the window
    size: int = 0

    def is_live(self, counts: Mapping[Axis, int]) -> bool:
        axis, start = self.needs
        return axis is None or counts[axis] > start

    def place(self, span: _Span) -> int:
        if span not in self.places:
            self.places[span], self.size = self.size, self.size + _aligned(span.length)
        return self.places[span]


class _Lookup(NamedTuple):
    ids: str  # the input that has them
    layout: QuantizedLayout
    parts: Sequence[str]


def _aligned(words: int) -> int:
    return words + -words % ALIGNMENT


def _span_of(view: View) -> _Span:
    reach = sum((length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True))
    return _Span(view.block.variable or "", view.offset, reach + 1)


def _needs(one: Instruction) -> tuple[Axis | None, int]:
    return one.outputs[0].axis, one.outputs[0].start


def _stage_starts(readers: Sequence[tuple[Instruction, set[_Span]]], words: int) -> set[int]:
    """The readers at which stages begin, so that the fewest words are read; of such ways, one with few stages."""
    best = [(0, 0, 0)]  # for the first n readers: the words, the stages, and where the last stage begins
    for end, (last, own) in enumerate(readers, 1):
        held, size, ways = set[_Span](), 0, []
        for start in reversed(range(end)):
            one, spans = readers[start]
            size += sum(_aligned(span.length) for span in spans - held)
            if size > words or _needs(one) != _needs(last):
                break
            held |= spans
            ways.append((best[start][0] + size, best[start][1] + 1, start))
        if not ways:
            raise GraphError(f"{last.op.label} needs the whole of {min(own).variable}, which is streamed")
        best.append(min(ways))
    starts = [len(readers)]
    while starts[-1]:
        starts.append(best[starts[-1]][2])
    return set(starts[1:])


class Stream:
    """Of one device. It leaves a plan as it is unless that reads one of its `buffers`."""

    def __init__(self, backend: Backend, matrices: Sequence[Sequence[Holder]] = (), window_bytes: int = 0) -> None:
        """Each matrix is its panel parts. No result depends on the window."""
        self._backend, self.spill = backend, _Spill()
        self.buffers = {holder.name: self.spill.buffer(holder) for parts in matrices for holder in parts}
        self.bytes = sum(map(bytes_in, matrices))
        self._piece_words = min(PIECE_BYTES, max(map(bytes_in, matrices), default=0)) // ITEM_BYTES
        self._words = max(self._piece_words + 2 * ALIGNMENT, window_bytes // ITEM_BYTES)
        self.staging_bytes = len(WINDOWS) * self._words * ITEM_BYTES * bool(matrices)
        self.bytes_read = 0  # for stages, so far
        self._lookups: dict[str, _Lookup] = {}
        self._reader = ThreadPoolExecutor(1, "uzaleat-stream")
        self._ahead: dict[_Stage, Future[None]] = {}  # the one that is being read

    @cached_property
    def _staging(self) -> list[Array]:
        return [zeroed_bytes(self._words * ITEM_BYTES).view(np.int32) for _ in WINDOWS]

    @cached_property
    def windows(self) -> dict[str, Buffer]:
        """On the CPU they are the very memory that is read into."""
        return dict(zip(WINDOWS, map(self._backend.hold, self._staging), strict=True))

    def rule(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """After this rewrite, no op needs more of the streamed matrices than a window holds."""
        if not isinstance(op := node.op, QuantizedMatmul | QuantizedGather):
            return None
        others, parts = inputs[: -len(op.layout.panel_parts)], inputs[-len(op.layout.panel_parts) :]
        names = [part.node.op.name for part in parts if isinstance(part.node.op, Variable)]
        if not self.buffers.keys() & names:
            return None
        if isinstance(op, QuantizedMatmul):
            return [self._in_pieces(op, others, parts)]
        ids = others[0].node.op
        assert isinstance(ids, Input)
        self._lookups[name := f"{names[0]}[{ids.name}]"] = _Lookup(ids.name, op.layout, names)
        return [Input(name, node.outputs[0].shape)()]

    def _in_pieces(self, op: QuantizedMatmul, activations: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
        layout, products = op.layout, []
        panel_words = sum(fixed_size(part.shape[1:]) for part in parts)
        count = math.ceil(layout.panels / max(1, self._piece_words // panel_words))
        if count == 1:
            return op(*activations, *parts)
        for first in range(0, layout.panels, step := math.ceil(layout.panels / count)):
            start, stop = first * PANEL, min((first + step) * PANEL, layout.rows)
            some = map(Slice(0, first, min(first + step, layout.panels)), parts)
            taken = [x[..., start:stop] for x in activations] if op.transposed else activations
            products.append(replace(op, layout=replace(layout, rows=stop - start))(*taken, *some))
        return sum(products[1:], products[0]) if op.transposed else Concat(len(products[0].shape) - 1)(*products)

    def add_stages(self, plan: Plan) -> None:
        """Points its instructions to the windows, and has it pause wherever one must have been filled."""
        if not self.buffers.keys() & plan.variables:
            return
        windows = [View(Block(self._words, name), (self._words,), (1,), "int32") for name in WINDOWS]
        stages: list[_Stage] = []
        instructions: list[Instruction] = []

        def moved(view: View) -> View:
            if view.block.variable not in self.buffers:
                return view
            return replace(view, block=windows[stages[-1].window].block, offset=stages[-1].place(_span_of(view)))

        spans = [{_span_of(x) for x in one.inputs if x.block.variable in self.buffers} for one in plan.instructions]
        readers = [index for index, own in enumerate(spans) if own]
        starts = {readers[n] for n in _stage_starts([(plan.instructions[i], spans[i]) for i in readers], self._words)}
        for index, one in enumerate(plan.instructions):
            if index in starts:
                stages.append(_Stage(len(stages) % len(WINDOWS), _needs(one)))
                pause = Pause(partial(self._arrive, stages, len(stages) - 1))
                instructions.append(Instruction(pause, (), tuple(windows), origin=one.origin))
            instructions.append(replace(one, inputs=tuple(map(moved, one.inputs))) if spans[index] else one)
        plan.instructions = instructions
        plan.variables = {name: view for name, view in plan.variables.items() if name not in self.buffers}
        plan.variables |= dict(zip(WINDOWS, windows, strict=True))

    def _read(self, stage: _Stage) -> None:
        for (variable, start, count), place in stage.places.items():
            self.buffers[variable].read_into(start * ITEM_BYTES, self._staging[stage.window][place : place + count])

    def _arrive(self, stages: Sequence[_Stage], number: int, counts: Mapping[Axis, int]) -> None:
        """All that comes before this stage has run. What was read ahead may be for a run that was cut short."""
        if not (stage := stages[number]).is_live(counts):
            return
        wait(self._ahead.values())
        ahead, self._ahead = self._ahead, {}
        ahead[stage].result() if stage in ahead else self._read(stage)
        self.bytes_read += stage.size * ITEM_BYTES
        following = next((one for one in stages[number + 1 :] if one.is_live(counts)), stage)
        if following.window != stage.window:
            self._ahead[following] = self._reader.submit(self._read, following)
        self.windows[WINDOWS[stage.window]].write_part(0, self._staging[stage.window][: stage.size])

    def _rows(self, lookup: _Lookup, ids: Array) -> Array:
        layout, buffers = lookup.layout, [self.buffers[name] for name in lookup.parts]
        wanted, places = np.unique(ids, return_inverse=True)
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < layout.rows:
            raise GraphError(f"an id lies outside its table, of shape {[layout.rows, layout.columns]}")
        rows = np.empty((len(wanted), layout.columns), np.float32)
        for first in range(0, len(wanted), PANEL):
            some, panel = wanted[first : first + PANEL].tolist(), {}
            for name, buffer in zip(layout.panel_parts, buffers, strict=True):
                size, panel[name] = buffer.shape[1] * PANEL, np.zeros((1, *buffer.shape[1:]), buffer.dtype)
                for lane, row in enumerate(some):
                    panel[name][0, :, lane] = buffer.read_part(row // PANEL * size, size)[row % PANEL :: PANEL]
            rows[first : first + PANEL] = layout.values_in(panel)[: len(some)]
        return rows[places]

    def feeding(self, program: Program, plan: Plan) -> Program:
        """The program, fed the rows of embeddings that it looks up."""
        lookups = {name: lookup for name, lookup in self._lookups.items() if name in plan.inputs}

        def rows(feeds: Mapping[str, Array]) -> dict[str, Array]:
            return {name: self._rows(lookup, feeds[lookup.ids]) for name, lookup in lookups.items()}

        return _Fed(program, rows) if lookups else program


@dataclass
class _Fed:
    program: Program
    more_feeds: Callable[[Mapping[str, Array]], dict[str, Array]]

    def run(self, feeds: Mapping[str, Array], counts: Mapping[Axis, int]) -> list[Array]:
        return self.program.run({**feeds, **self.more_feeds(feeds)}, counts)
