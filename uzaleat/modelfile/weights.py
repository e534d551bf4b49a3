"""Moves weights and the optimiser's state between a model file and an engine, a piece at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from uzaleat.engine import Adapter, Engine
from uzaleat.engine.quantization import LazyWeight, Quantized, StoredWeight, Values, is_large_matrix
from uzaleat.engine.updating import states_of
from uzaleat.engine.weights import Holder, Weight
from uzaleat.errors import UzaleatError
from uzaleat.graph.ops.quantized_adamw import pack
from uzaleat.graph.ops.updates import AdamW
from uzaleat.graph.plan import ITEM_BYTES, Buffer
from uzaleat.graph.quantization import TALL, Parts, RowsOf, StoredMatrix
from uzaleat.graph.tensor import Array
from uzaleat.modelfile.container import PIECE_BYTES, Content
from uzaleat.modelfile.reading import Checkpoint
from uzaleat.packs import HOST

_PIECE = PIECE_BYTES // ITEM_BYTES

Read = Callable[[str], Values | None]  # a weight by its name; None for one that the model did not have


def content_of(buffer: Buffer) -> Content:
    """It is read as it is written, and a number that is not finite ends the save."""

    def pieces() -> Iterator[Array]:
        size = math.prod(buffer.shape)
        for start in range(0, size, _PIECE):
            piece = buffer.read_part(start, min(_PIECE, size - start))
            if not np.isfinite(piece).all():
                raise UzaleatError("the weights are no longer finite numbers, so they were not saved; use a lower --lr")
            yield piece

    return Content(buffer.dtype, buffer.shape, pieces())


def require_finite(file: Checkpoint, name: str, values: Array) -> None:
    if values.dtype.kind == "f" and values.size and not np.isfinite([values.min(), values.max()]).all():
        raise file.damaged(f"{name!r} holds numbers that are not finite")


def load_tensors(file: Checkpoint, buffers: Mapping[str, Buffer]) -> None:
    for name, buffer in buffers.items():
        start = 0
        for piece in file.pieces(name, buffer.dtype, buffer.shape):
            require_finite(file, name, piece)
            buffer.write_part(start, piece)
            start += len(piece)


@dataclass(frozen=True)
class FileWeights:
    file: Checkpoint
    quantized: Mapping[str, Quantized]
    adapter: Adapter | None
    overlay: Mapping[str, Values] = field(default_factory=dict)  # weights from --adapter, which count before the file's

    def _tensor(self, name: str, rows: slice = slice(None)) -> Array:
        require_finite(self.file, name, values := self.file.tensor(name, "float32", rows=rows))
        return values

    def stored(self, name: str) -> StoredWeight | None:
        """One that the file has in fewer bits."""
        if name in self.overlay or not (quantized := self.quantized.get(name)):
            return values if isinstance(values := self.overlay.get(name), StoredWeight) else None

        def some(part: str, holder: Holder, panels: slice) -> Array:
            values = self.file.tensor(
                holder.name, holder.dtype, holder.shape, slice(None) if part == "columns" else panels
            )
            require_finite(self.file, holder.name, values)
            return values

        def read(panels: slice) -> Parts:
            return {part: some(part, holder, panels) for part, holder in holders.items()}

        for holder in (holders := quantized.holders(name)).values():
            self.file.shape(holder.name, holder.dtype, holder.shape)
        return StoredWeight(StoredMatrix(quantized.layout, read), quantized.transposed)

    def lazily(self, name: str) -> Values | None:
        return self.stored(name) or self.read(name)

    def read(self, name: str) -> Array | None:
        if name in self.overlay:
            return np.asarray(self.overlay[name]).copy()
        if stored := self.stored(name):
            return np.asarray(stored)
        return self._tensor(f"weights.{name}") if f"weights.{name}" in self.file else None

    def _table(self, name: str) -> LazyWeight | None:
        """A tall matrix in fp32, such as an embedding, which may be many times as large as any other."""
        shape = self.file.shape(held := f"weights.{name}", "float32") if f"weights.{name}" in self.file else ()
        if name in self.overlay or len(shape) != 2 or not is_large_matrix(shape) or shape[0] < TALL * shape[1]:
            return None
        return LazyWeight(RowsOf(shape, partial(self._tensor, held)), transposed=False)

    def merged(self, name: str) -> Values:
        """With its adapter's change."""
        if (values := self._table(name) or self.lazily(name)) is None:
            raise self.file.damaged(f"it has no weight {name!r}")
        try:
            return self.adapter.merged(name, values, self.read) if self.adapter else values
        except (ValueError, IndexError) as error:
            raise self.file.damaged(f"the adapter of {name!r} does not fit it") from error

    def lazy(self) -> dict[str, LazyWeight]:
        """Those that need not be read whole, each with its adapter's change."""
        names = {name.removeprefix("weights.").partition(":")[0] for name in self.file.contents()}
        merged = {name: self.merged(name) for name in names if self.stored(name) or self._table(name)}
        return {name: values for name, values in merged.items() if isinstance(values, LazyWeight)}

    def load(self, engine: Engine, maps: bool = False) -> None:
        """Into an engine of the same model. With `maps`, the system reads them as they are used, and may drop them."""
        holders: list[Holder] = []
        if self.quantized:  # then what it has in fp32 was left so on purpose
            engine.trace = engine.trace.keeping_whole(engine.trace.quantized.keys() - self.quantized.keys())
        for weight in largest_first(engine):
            is_as_held = self.quantized.get(weight.name) == engine.trace.quantized.get(weight.name)
            if is_as_held and weight.name not in self.overlay:
                holders += engine.trace.holders(weight)
            elif (values := self.lazily(weight.name)) is None or values.shape != weight.shape:
                raise self.file.damaged(f"it has no weight {weight.name!r} of shape {list(weight.shape)}")
            else:
                engine.set_weight(weight, values)
        for name, shape, dtype in holders:
            if streamed := engine.device.stream.buffers.get(name):
                self.file.shape(name, dtype, shape)
                streamed.read_into = partial(self.file.read_into, name)
        holders = [holder for holder in holders if holder.name not in engine.device.stream.buffers]
        if not maps:
            load_tensors(self.file, {holder.name: engine.device.variable(*holder) for holder in holders})
            return
        for holder, values in zip(holders, self.file.mapped(holders), strict=True):
            require_finite(self.file, holder.name, values)
            engine.device.adopt(holder.name, values)


def largest_first(engine: Engine) -> list[Weight]:
    """A weight passes through fp32 on its way in, and the largest does so before the others take memory."""
    return sorted(engine.trace.weights, key=lambda weight: -math.prod(weight.shape))


def load_optimizer_state(file: Checkpoint, engine: Engine, stored_bits: int) -> None:
    """AdamW's state that was stored in 32 bits is quantized a piece at a time, if the engine now holds it in 8."""
    buffers, trace, settings = engine.optimizer_state(), engine.trace, engine.optimizer_settings
    states = (states_of(trace, trace.learning_weights, settings, bits) for bits in (stored_bits, engine.optimizer_bits))
    for (weight, stored), (_, held) in zip(*states, strict=True):
        entry = settings.optimizer._entry
        if entry and entry.pack != HOST and (lacking := [key for key, one in stored.items() if one.name not in file]):
            raise entry.fault(
                "in `state`", f"asks for `{lacking[0]}`, which {file.path} lacks; has it or --set changed?"
            )
        load_tensors(file, {one.name: buffers[one.name] for key, one in held.items() if key in stored})
        if "codes" in held.keys() - stored.keys():
            moments, block = (file.pieces(m.name, m.dtype, m.shape) for m in (stored["mean"], stored["variance"])), 0
            for mean, variance in zip(*moments, strict=True):
                if not (np.isfinite(mean) & np.isfinite(variance) & (variance >= 0)).all():
                    raise file.damaged(f"the optimiser's state for {weight.name!r} is out of range")
                quantized = pack(mean, variance, engine.step, AdamW.eps)
                for key, values in zip(("codes", "scales"), quantized, strict=True):
                    buffers[held[key].name].write_part(block * values.shape[1], values.ravel())
                block += len(quantized[0])
