"""Gives a model the weights of another, one at a time: into its engine, or straight into its file."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from uzaleat.engine import Engine
from uzaleat.engine.quantization import LazyWeight, StoredWeight, Values, rows_of
from uzaleat.engine.trace import Trace
from uzaleat.engine.weights import Weight
from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator
from uzaleat.graph.quantization import PANEL, Parts, Rows, RowsOf, StoredMatrix, is_bf16, row_pieces
from uzaleat.graph.tensor import Array
from uzaleat.modelfile.container import PIECE_BYTES, Content
from uzaleat.modelfile.weights import Read, largest_first
from uzaleat.monitor import Monitor


def with_mean_rows(matrix: Rows, count: int) -> Rows:
    """Those that it has keep their bits, unless all their columns are scaled together, as a tall int8 matrix's are."""
    had, columns = matrix.shape
    mean = np.float32(sum(piece.sum(0, dtype=np.float64) for _, piece in row_pieces(matrix)) / had)

    def rows(some: slice) -> Array:
        old = matrix[min(some.start, had) : min(some.stop, had)]
        return np.vstack([old, np.broadcast_to(mean, (some.stop - some.start - len(old), columns))])

    if not isinstance(matrix, StoredMatrix) or "columns" in (layout := replace(matrix.layout, rows=count)).parts:
        return RowsOf((count, columns), rows)

    def parts(panels: slice) -> Parts:
        if panels.stop * PANEL <= had:
            return matrix.read(panels)
        grown = layout.of_values(rows(slice(panels.start * PANEL, panels.stop * PANEL)))
        if (kept := had - panels.start * PANEL) > 0:
            for name, old in matrix.read(slice(panels.start, matrix.layout.panels)).items():
                is_old = np.arange(len(old) * PANEL).reshape(-1, 1, PANEL) < kept
                np.copyto(grown[name][: len(old)], old, where=is_old)
        return grown

    return StoredMatrix(layout, parts)


def _grown(values: Values, weight: Weight, trace: Trace, is_own: bool) -> Values:
    """A token that is new to the model starts as the mean of the others. One new to the adapter starts unchanged."""
    if values.shape == weight.shape:
        return values
    adapter = trace.additions.adapter
    tokens = {trace.vocab} if is_own or not adapter else {trace.vocab, len(adapter.tokens)}
    if len(values.shape) != len(weight.shape) or not all(
        had == has or (had < has and has in tokens) for had, has in zip(values.shape, weight.shape, strict=True)
    ):
        raise UzaleatError(f"the weight {weight.name!r} has shape {list(values.shape)}, not {list(weight.shape)}")
    if (
        is_own
        and isinstance(values, LazyWeight)
        and (shape := weight.shape[:: -1 if values.transposed else 1])[1] == values.matrix.shape[1]
    ):
        return replace(values, matrix=with_mean_rows(values.matrix, shape[0]))
    widths = [(0, has - had) for had, has in zip(values.shape, weight.shape, strict=True)]
    return np.pad(values, widths, "mean") if is_own else np.pad(values, widths)


class _Incoming:
    """From a model that may have fewer tokens, and lack the adapter or the scorer, which then start afresh."""

    def __init__(self, engine: Engine, read: Read) -> None:
        self._engine, self._read = engine, read
        self._own, self._evaluator = {w.name for w in engine.trace.own_weights}, Evaluator(engine.device.backend)
        self.inexact: set[str] = set()  # of the weights read so far, those that bf16 is to hold and would round

    def __call__(self, weight: Weight) -> Values:
        trace, is_own = self._engine.trace, weight.name in self._own
        if (values := self._read(weight.name)) is None:
            if is_own:
                raise UzaleatError(f"the weight {weight.name!r} is missing; the model's file may be damaged")
            values = weight.first_values(self._engine.seed, self._evaluator)
        held = trace.quantized.get(weight.name)
        is_exact = isinstance(values, StoredWeight) and values.held.form == "bf16"
        if held and held.form == "bf16" and not is_exact and len(values.shape) == 2:
            values = self._watched(weight.name, rows_of(values, held.transposed), held.transposed)
        return _grown(values, weight, trace, is_own)

    def _watched(self, name: str, matrix: Rows, transposed: bool) -> LazyWeight:
        def rows(some: slice) -> Array:
            if not is_bf16(values := matrix[some]):
                self.inexact.add(name)
            return values

        return LazyWeight(RowsOf(matrix.shape, rows), transposed)


def fill(engine: Engine, read: Read, from_bf16: bool = False) -> None:
    """A checkpoint in bf16 may have some matrices in fp32. With `from_bf16`, those stay so, and nothing is rounded."""
    values_of = _Incoming(engine, read)
    engine.unquantize_sensitive(values_of)
    for weight in largest_first(engine):
        engine.set_weight(weight, values_of(weight))
        if from_bf16 and weight.name in values_of.inexact:
            for holder in engine.trace.holders(weight):
                engine.device.forget(holder.name)
            engine.trace = engine.trace.keeping_whole([weight.name])
            engine.set_weight(weight, values_of(weight))


def stream(engine: Engine, read: Read, write: Callable[[dict[str, Content]], None], monitor: Monitor) -> None:
    """As `fill` from bf16, but the engine takes no memory: each weight is read as `write` comes to its tensors.

    A file names its tensors before their values, so it is written again if bf16 turns out not to hold some.
    """
    values_of = _Incoming(engine, read)
    engine.unquantize_sensitive(values_of)
    write(_contents(engine.trace, values_of, monitor))
    if values_of.inexact:
        engine.trace = engine.trace.keeping_whole(values_of.inexact)
        write(_contents(engine.trace, values_of, monitor))


def _contents(trace: Trace, values_of: Callable[[Weight], Values], monitor: Monitor) -> dict[str, Content]:
    total, done = sum(math.prod(weight.shape) for weight in trace.weights), 0

    def taken(weight: Weight) -> Values:
        nonlocal done
        monitor.preparing("Importing", done / total)
        done += math.prod(weight.shape)
        return values_of(weight)

    def whole(weight: Weight) -> Iterator[Array]:
        """In pieces, since the writer copies a transposed view."""
        values = np.atleast_1d(np.asarray(taken(weight)))
        yield from np.array_split(values, min(len(values), values.nbytes // PIECE_BYTES + 1))

    def packed(weight: Weight, part: str, later: dict[str, list[Array]]) -> Iterator[Array]:
        """The codes come first in a file. The other parts are small, and wait in `later` for their turn."""
        if part != "codes":
            yield from later.pop(part)
            return
        for name, _, piece in trace.quantized[weight.name].packed_pieces(weight.name, taken(weight)):
            if name == "codes":
                yield piece
            else:
                later.setdefault(name, []).append(piece)

    contents: dict[str, Content] = {}
    for weight in trace.weights:
        if quantized := trace.quantized.get(weight.name):
            later: dict[str, list[Array]] = {}
            for part, holder in quantized.holders(weight.name).items():
                contents[holder.name] = Content(holder.dtype, holder.shape, packed(weight, part, later))
        else:
            contents[weight.variable] = Content("float32", weight.shape, whole(weight))
    return contents
