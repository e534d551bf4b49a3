"""One rank's copy of the model, and the orders by which it keeps up with rank 0."""

import math
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from uzaleat.backends.host_memory import HostBuffer
from uzaleat.batch import Batch
from uzaleat.engine import Whole
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import Buffer
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.plugins.runtime import Runtime
from uzaleat.training.cluster.network import Network

EXTENSION = ("model_get_weight_count", "model_get_weights", "model_set_weights")


class Probe(NamedTuple):
    """Sum some zeros, so that the network can be timed."""

    values: int


class Begin(NamedTuple):
    """A model file follows, in pieces."""

    task: str  # the built-in objective that the model and the data call for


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


def require_extension(runtime: Runtime) -> None:
    if not runtime.has_optimizer and (missing := [hook for hook in EXTENSION if hook not in runtime.plugin]):
        raise UzaleatError(
            f"--cluster needs {', '.join(missing)}, which the plugin {runtime.source.name} lacks; "
            "add them, or train it on one machine"
        )


class Replica:
    """A plugin with its own learning rule shows no gradients, so its weights are averaged even after every step."""

    def __init__(self, runtime: Runtime, network: Network, sync_every: int) -> None:
        self._runtime, self._network = runtime, network
        self._engine = runtime.engine if isinstance(runtime, EngineRuntime) and runtime.has_optimizer else None
        self.sums_gradients = bool(self._engine) and sync_every == 1
        self._is_sound = True  # its losses have been finite

    def weight_count(self) -> int:
        return self._engine.learning_parameters if self._engine else int(self._runtime.plugin.call(EXTENSION[0]) or 0)

    def step(self, shard: Batch, whole: Whole, rate: float, averages: bool) -> float:
        """The whole batch's loss where gradients are summed, else the shard's. NaN, if another rank's was."""
        if self.sums_gradients and isinstance(self._runtime, EngineRuntime):
            return self._runtime.step(shard, rate, whole, self._add_up)
        loss = self._runtime.step(shard, rate) if len(shard.inputs) else 0.0
        if not len(shard.inputs) and self._engine:
            self._engine.count_step()
        self._is_sound &= math.isfinite(loss)
        return loss if not averages or self.average() else math.nan

    def _add_up(self, numbers: Sequence[float], buffers: Sequence[Buffer], divisor: int = 1) -> list[float]:
        """The numbers travel with the buffers."""
        totals = np.array(numbers, np.float32)
        self._network.add_up([HostBuffer(totals), *buffers], divisor)
        return [float(total) for total in totals]

    def average(self) -> bool:
        """Returns whether every rank is sound. The optimiser's state stays each rank's own."""
        faults, plugin = [float(not self._is_sound)], self._runtime.plugin
        self._runtime.reader.forget()
        if engine := self._engine:
            holders = (holder for weight in engine.trace.learning_weights for holder in engine.trace.holders(weight))
            return not any(self._add_up(faults, [engine.device.variable(*one) for one in holders], self._network.ranks))
        weights = np.zeros(self.weight_count(), np.float32)
        plugin.call("model_get_weights", weights=weights, count=len(weights))
        faults = self._add_up(faults, [HostBuffer(weights)], self._network.ranks)
        plugin.call("model_set_weights", weights=weights, count=len(weights))
        return not any(faults)
