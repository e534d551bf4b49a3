"""What rank 0 tells the others."""

import zlib
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from uzaleat.batch import Batch
from uzaleat.engine import Whole


class Probe(NamedTuple):
    """Sum some zeros, so that the network can be timed."""

    values: int


class Begin(NamedTuple):
    """A model file follows, in pieces."""

    choosing: bool


class Step(NamedTuple):
    shard: bytes
    whole: Whole
    rate: float
    averages: bool  # the weights, after it


class Average(NamedTuple):
    pass


class End(NamedTuple):
    result: Any  # None if the run has failed, or was stopped


def shards(batch: Batch, count: int) -> list[tuple[Batch, Whole]]:
    """Of about equal tokens, cut between segments. With too few of those some are empty, but never the first."""
    ideal = np.arange(1, count) * len(batch.inputs) / count
    cuts = np.abs(batch.bounds[1:, None] - ideal).argmin(0) + 1
    edges = pairwise([0, *cuts.tolist(), len(batch.bounds) - 1])
    return [(batch.segments(first, last), Whole.of(batch, int(batch.bounds[first]))) for first, last in edges]


def pack(shard: Batch) -> bytes:
    """Between two averages, the tokens are all that is sent. Most targets are the next input, and so become zeros."""
    changes = shard.targets - np.roll(shard.inputs, -1)
    values = np.concatenate([[len(shard.inputs)], shard.inputs, changes, shard.bounds], dtype="<i4")
    return zlib.compress(values.view(np.uint8).reshape(-1, 4).T.tobytes())  # the high bytes lie together


def unpack(data: bytes) -> Batch:
    values = np.frombuffer(np.frombuffer(zlib.decompress(data), np.uint8).reshape(4, -1).T.tobytes(), "<i4")
    inputs, changes, bounds = np.split(values[1:].astype(np.int32), [values[0], 2 * values[0]])
    return Batch(inputs, changes + np.roll(inputs, -1), bounds)
