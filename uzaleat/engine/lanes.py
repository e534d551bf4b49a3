"""Lays a batch's segments in lanes, for a model that has a `scan`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.batch import Batch
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS
from uzaleat.graph.loops.lanes import Lanes
from uzaleat.graph.ops.leaves import Input
from uzaleat.graph.tensor import Array


@dataclass(frozen=True)
class Track:
    """So many lanes, each so many turns long."""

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
