"""Cuts a batch into the runs of a plan that takes so many tokens at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.engine.device import Device
from uzaleat.engine.head import PICKED
from uzaleat.engine.lanes import Track
from uzaleat.engine.trace import Trace
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS, Axis, Tensor
from uzaleat.graph.loops.lanes import whole_stretches
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.plan import ITEM_BYTES, Program
from uzaleat.graph.tensor import Array, Node

# A chunk's logits should stay in cache, but each chunk reads the whole head again, which takes enough rows to repay.
CHUNK_LOGITS = 2**20
CHUNK_ROWS = 512
CHUNK_TILE = 128  # rows, so that no tile of a matmul is left half empty


class Run(NamedTuple):
    feeds: dict[str, Array]
    counts: dict[Axis, int]


class MicroBatches:
    def __init__(self, trace: Trace, tokens: int, context: int) -> None:
        self._vocab = trace.vocab
        self._track = Track(max(1, tokens // context), whole_stretches(context)) if trace.has_scan else None
        self.capacity = self._track.count * self._track.turns if self._track else tokens
        self.lanes = self._track.inputs if self._track else None

    def load(self, device: Device, output: Tensor, effects: Sequence[Node] = (), recomputes: bool = False) -> Program:
        limits = device.backend.limits
        logits = max(CHUNK_LOGITS * limits.breadth, limits.chunk_bytes // ITEM_BYTES)
        rows = max(CHUNK_ROWS, logits // self._vocab // CHUNK_TILE * CHUNK_TILE)
        capacities = dict.fromkeys([TOKENS, PICKED, SEGMENTS], self.capacity)
        return device.load([output], effects, capacities, (PICKED, rows), recomputes)

    def of(self, batch: Batch) -> Iterator[Run]:
        if not self._track:
            yield from map(self._run, batch.split(self.capacity))
            return
        for part, lanes, turns in self._track.fill(batch):
            feeds, counts = self._run(part)
            yield Run(feeds | self._track.feeds(feeds["segments"], lanes, turns, holding=False), counts)

    def _run(self, part: Batch) -> Run:
        if (length := len(part.inputs)) > self.capacity:
            raise UzaleatError(f"a segment of {length:,} tokens does not fit a micro-batch of {self.capacity:,}")
        picks = np.flatnonzero(part.targets != UNSCORED)
        segments = np.zeros((len(part.bounds) - 1, 4), np.int32)
        segments[:, 0] = part.bounds[:-1]
        segments[:, 1] = part.bounds[1:] - part.bounds[:-1]
        targets = part.targets[picks]
        feeds: dict[str, Array] = {"tokens": part.inputs, "picks": picks, "targets": targets, "segments": segments}
        return Run(feeds, {TOKENS: length, PICKED: len(picks), SEGMENTS: len(segments)})
