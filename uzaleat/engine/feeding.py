"""Gradient accumulation: cuts a batch into micro-batches, which a plan takes one at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.engine.device import Device
from uzaleat.engine.head import PICKED
from uzaleat.engine.prefixes import DISTINCT, Distinct, distinct_room, with_shared_prefixes
from uzaleat.engine.trace import Result, Trace
from uzaleat.errors import TextTooLongError, UzaleatError
from uzaleat.graph import TOKENS, Axis, Tensor
from uzaleat.graph.loops.lanes import Lanes, whole_stretches
from uzaleat.graph.ops.leaves import Input
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.ops.views import is_view
from uzaleat.graph.plan import ITEM_BYTES, Limits, Program
from uzaleat.graph.shapes import fixed_size
from uzaleat.graph.tensor import Array, Node, nodes_behind

# A chunk's logits should stay in cache, but each chunk reads the whole head again, which takes enough rows to repay.
CHUNK_LOGITS = 2**20
CHUNK_ROWS = 512
CHUNK_TILE = 128  # rows, so that no tile of a matmul is left half empty

MICRO_BATCH_TOKENS = 1024  # enough to fill a CPU's kernels; more only costs memory and cache
LANES = 8  # a recurrence reads its weights in every turn, so it wants several rows to spend them on
STACKED = 16  # activations that a fused loop may hold in one tensor
COPIES_OF_WEIGHTS = 4  # with their gradients and two moments
SHARE_OF_MEMORY = 0.7  # the rest is for the loss's chunk, scoring, decoding and the desktop


@dataclass(frozen=True)
class Track:
    """Lays a batch's segments in `count` lanes of `turns` steps each, for a model that has a `scan`."""

    count: int
    turns: int

    @property
    def inputs(self) -> Lanes:
        cells = (self.turns * self.count,)
        tokens, places = Input("lane_tokens", cells, "int32")(), Input("lane_places", (TOKENS,), "int32")()
        return Lanes(self.count, self.turns, tokens, Input("lane_starts", cells)(), Input("lane_live", cells)(), places)

    def feeds(self, segments: Array, lanes: Sequence[int], turns: Sequence[int], holding: bool) -> dict[str, Array]:
        """For segments that begin in these lanes and turns. An idle lane is `holding` its state, or else drops it."""
        starts, lengths, first_positions, _ = segments.T
        tokens = np.arange(lengths.sum())
        places = (tokens + (turns - starts).repeat(lengths)) * self.count + np.repeat(lanes, lengths)
        cells = np.zeros((3, self.turns * self.count), np.int32)
        cells[0, places], cells[2, places] = tokens, 1
        cells[1] = 0 if holding else 1 - cells[2]  # an idle lane that ran on could overflow, and spoil the gradients
        cells[1, places[starts]] = first_positions == 0
        return {"lane_tokens": cells[0], "lane_starts": cells[1], "lane_live": cells[2], "lane_places": places}

    def fill(self, batch: Batch) -> Iterator[tuple[Batch, list[int], list[int]]]:
        """Parts of the batch, with each segment's lane and first turn. Kept in order, they fit as they were packed."""
        lanes: list[int] = []
        turns: list[int] = []
        first = lane = used = 0
        for index, length in enumerate(np.diff(batch.bounds).tolist()):
            if length > self.turns:
                raise UzaleatError(f"a segment of {length:,} tokens does not fit a context of {self.turns:,}")
            if used + length > self.turns:
                lane, used = lane + 1, 0
            if lane == self.count:
                yield batch.segments(first, index), lanes, turns
                first, lanes, turns, lane = index, [], [], 0
            lanes.append(lane)
            turns.append(used)
            used += length
        if lanes:
            yield batch.segments(first, first + len(lanes)), lanes, turns


class Run(NamedTuple):
    feeds: dict[str, Array]
    counts: dict[Axis, int]


def _targets_ahead(batch: Batch, ahead: int) -> Array:
    places = np.arange(len(batch.targets)) + ahead
    ends = batch.bounds[1:].repeat(np.diff(batch.bounds))
    return np.where(places < ends, batch.targets.take(places, mode="clip"), UNSCORED)


class MicroBatches:
    """With a `distinct_share` under 1, each has room for only so many distinct tokens, and shares its prefixes."""

    def __init__(self, trace: Trace, tokens: int, context: int, distinct_share: float = 1.0) -> None:
        self._vocab, self._targets = trace.vocab, trace.targets
        self._track = Track(max(1, tokens // context), whole_stretches(context)) if trace.has_scan else None
        self.capacity = self._track.count * self._track.turns if self._track else tokens
        self.lanes = self._track.inputs if self._track else None
        room = distinct_room(tokens, context, distinct_share)
        self._distinct = room if room and trace.shares_prefixes else 0

    def shared(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """The results of a trace, as they follow from what these feed."""
        return with_shared_prefixes(results) if self._distinct else results

    def load(
        self,
        device: Device,
        outputs: Sequence[Tensor],
        effects: Sequence[Node] = (),
        recomputes: bool = False,
        temporary: bool = False,
    ) -> Program:
        limits = device.backend.limits
        logits = max(CHUNK_LOGITS * limits.breadth, limits.chunk_bytes // ITEM_BYTES)
        rows = max(CHUNK_ROWS, logits // self._vocab // CHUNK_TILE * CHUNK_TILE)
        rows = CHUNK_TILE if device.small_chunks else rows
        capacities = dict.fromkeys([TOKENS, PICKED, SEGMENTS], self.capacity)
        capacities |= {DISTINCT: self._distinct} if self._distinct else {}
        planned = device.plan(outputs, effects, capacities, (PICKED, rows), recomputes, temporary)
        # Training has a memory plan. Reading takes what its text needs, and the system would grant more than it has.
        if not effects and (needed := device.bytes_to_start(planned.plan)) > (spare := device.spare_bytes()):
            raise TextTooLongError(
                f"reading up to {self.capacity:,} tokens at once takes {needed >> 20:,} MiB, and {spare >> 20:,} MiB "
                "are free; use a shorter text, or give a shorter --context"
            )
        return device.start(planned)

    def of(self, batch: Batch) -> Iterator[Run]:
        if self._track:
            for part, lanes, turns in self._track.fill(batch):
                feeds, counts = self._run(part)
                yield Run(feeds | self._track.feeds(feeds["segments"], lanes, turns, holding=False), counts)
        elif self._distinct:
            for part, distinct in self._with_distinct(batch):
                feeds, counts = self._run(part)
                yield Run(distinct.feeds(feeds), counts | {DISTINCT: len(distinct.firsts)})
        else:
            yield from map(self._run, batch.split(self.capacity))

    def _with_distinct(self, batch: Batch) -> Iterator[tuple[Batch, Distinct]]:
        while len(batch.inputs):
            distinct = Distinct.of(part := next(batch.split(self.capacity)))
            if len(distinct.firsts) > self._distinct:
                count = int(np.searchsorted(part.bounds, distinct.firsts[self._distinct], side="right")) - 1
                if not count:
                    raise UzaleatError(f"a segment of {part.bounds[1]:,} tokens does not fit {self._distinct:,}")
                distinct = Distinct.of(part := part.segments(0, count))
            yield part, distinct
            batch = batch.segments(len(part.bounds) - 1, len(batch.bounds) - 1)

    def _run(self, part: Batch) -> Run:
        if (length := len(part.inputs)) > self.capacity:
            raise UzaleatError(f"a segment of {length:,} tokens does not fit a micro-batch of {self.capacity:,}")
        picks = np.flatnonzero(part.targets != UNSCORED)
        segments = np.zeros((len(part.bounds) - 1, 4), np.int32)
        segments[:, 0] = part.bounds[:-1]
        segments[:, 1] = part.bounds[1:] - part.bounds[:-1]
        targets = part.targets[picks]
        feeds: dict[str, Array] = {"tokens": part.inputs, "picks": picks, "targets": targets, "segments": segments}
        feeds["weights"] = np.ones(len(picks), np.float32) if part.weights is None else part.weights[picks]
        feeds |= {op.name: _targets_ahead(part, op.ahead) for op in self._targets}
        return Run(feeds, {TOKENS: length, PICKED: len(picks), SEGMENTS: len(segments)})


def suitable_tokens(trace: Trace, context: int, limits: Limits, distinct_share: float = 1.0) -> int:
    """As many as the backend wants, as far as its memory goes. Fusion keeps fewer activations than are counted here."""
    logits, *_ = trace.for_training()
    nodes = [n for n in nodes_behind([logits.node]) if not is_view(n)]
    sizes = [fixed_size(y.shape) * ITEM_BYTES for node in nodes for y in node.outputs if y.axis == TOKENS]
    sizes = sizes or [ITEM_BYTES]  # logits that are the same for every token
    weights = COPIES_OF_WEIGHTS * ITEM_BYTES * sum(math.prod(weight.shape) for weight in trace.weights)
    fitting = max(MICRO_BATCH_TOKENS, int(SHARE_OF_MEMORY * limits.memory_bytes - weights) // sum(sizes))
    wanted = max(MICRO_BATCH_TOKENS * limits.breadth, LANES * context * trace.has_scan)
    return min(
        int(min(wanted, fitting) / distinct_share),
        limits.binding_bytes // (max(sizes) * (STACKED if trace.has_scan else 1)),
    )


class Readout:
    """Computes a result of the forward pass itself, such as its hidden states, for whole texts."""

    def __init__(self, device: Device, trace: Trace, result: Result, capacity: int, context: int) -> None:
        self._parts = MicroBatches(trace, capacity, context)
        self.capacity = capacity
        output = trace.for_inference(self._parts.lanes, result)
        self._nothing = np.zeros([dim if isinstance(dim, int) else 0 for dim in output.shape], np.float32)
        self._program = self._parts.load(device, [output])

    def of(self, batch: Batch) -> Array:
        """A row for each token; of the logits, for each that has a target."""
        return np.concatenate([self._nothing, *(self._program.run(*run)[0].copy() for run in self._parts.of(batch))])
