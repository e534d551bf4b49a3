"""The loss of a batch, with or without its gradients. The logits exist only a chunk of rows at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.engine.device import Device
from uzaleat.engine.lanes import Track
from uzaleat.engine.optimizer import gradient_name, gradient_of
from uzaleat.engine.trace import PICKED, Trace
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS, Axis, Tensor
from uzaleat.graph.autodiff import gradients
from uzaleat.graph.loops.lanes import whole_stretches
from uzaleat.graph.ops.leaves import Input
from uzaleat.graph.ops.loss import CrossEntropy
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.ops.updates import add_to
from uzaleat.graph.ops.views import broadcast_to
from uzaleat.graph.plan import Program
from uzaleat.graph.tensor import Array, Node

_TARGETS = Input("targets", (PICKED,), "int32")()
_SHARES = Input("shares", (2,))()  # of the step's loss: one target's, and this micro-batch's extra loss's

# A chunk's logits should stay in cache, but each chunk reads the whole head again, which takes enough rows to repay.
CHUNK_LOGITS = 2**20
CHUNK_ROWS = 512

Run = tuple[dict[str, Array], dict[Axis, int]]  # a plan's feeds and counts


class _MicroBatches:
    """What a plan for so many tokens at a time is built for, and fed."""

    def __init__(self, trace: Trace, tokens: int, context: int) -> None:
        self._vocab = trace.vocab
        self._track = Track(max(1, tokens // context), whole_stretches(context)) if trace.has_scan else None
        self._capacity = self._track.count * self._track.turns if self._track else tokens
        self.lanes = self._track.inputs if self._track else None

    def load(self, device: Device, losses: Tensor, effects: Sequence[Node], recomputes: bool = False) -> Program:
        rows = max(CHUNK_ROWS, CHUNK_LOGITS * device.backend.limits.breadth // self._vocab)
        capacities = dict.fromkeys([TOKENS, PICKED, SEGMENTS], self._capacity)
        return device.load([losses], effects, capacities, (PICKED, rows), recomputes)

    def of(self, batch: Batch) -> Iterator[Run]:
        if not self._track:
            yield from map(self._run, batch.split(self._capacity))
            return
        for part, lanes, turns in self._track.fill(batch):
            feeds, counts = self._run(part)
            yield feeds | self._track.feeds(feeds["segments"], lanes, turns, holding=False), counts

    def _run(self, part: Batch) -> Run:
        if (length := len(part.inputs)) > self._capacity:
            raise UzaleatError(f"a segment of {length:,} tokens does not fit a micro-batch of {self._capacity:,}")
        picks = np.flatnonzero(part.targets != UNSCORED)
        segments = np.zeros((len(part.bounds) - 1, 4), np.int32)
        segments[:, 0] = part.bounds[:-1]
        segments[:, 1] = part.bounds[1:] - part.bounds[:-1]
        targets = part.targets[picks]
        feeds: dict[str, Array] = {"tokens": part.inputs, "picks": picks, "targets": targets, "segments": segments}
        return feeds, {TOKENS: length, PICKED: len(picks), SEGMENTS: len(segments)}


class Scorer:
    """Losses alone, with no dropout."""

    def __init__(self, device: Device, trace: Trace, capacity: int, context: int) -> None:
        self._parts = _MicroBatches(trace, capacity, context)
        self._program = self._parts.load(device, CrossEntropy()(trace.for_inference(self._parts.lanes), _TARGETS), [])

    def losses(self, batch: Batch) -> Array:
        """One for each scored target, in order."""
        parts = [self._program.run(*run)[0].copy() for run in self._parts.of(batch)]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)


class Accumulator:
    """Adds the gradients of a batch's mean loss to the gradient variables, a micro-batch at a time."""

    def __init__(self, device: Device, trace: Trace, capacity: int, context: int, recomputes: bool) -> None:
        self._parts = _MicroBatches(trace, capacity, context)
        logits, extra = trace.for_training(self._parts.lanes)
        losses = CrossEntropy()(logits, _TARGETS)
        seeds = {losses: broadcast_to(_SHARES[0], losses.shape)}
        if extra is not None:
            seeds[extra] = broadcast_to(_SHARES[1], extra.shape)
        learning = trace.learning_weights
        grads = gradients(seeds, [trace.tensors[weight.name] for weight in learning])
        reached = [(weight, grad) for weight, grad in zip(learning, grads, strict=True) if grad is not None]
        effects = [effect for weight, grad in reached for effect in add_to(gradient_of(weight), grad)]
        self.weights = [weight for weight, _ in reached]
        self.program = self._parts.load(device, losses, effects, recomputes)
        self._gradients = [device.variable(gradient_name(weight), weight.shape) for weight in self.weights]

    def accumulate(self, batch: Batch, seed: int, step: int, loss_scale: float = 1.0) -> float:
        """Returns the mean loss. It is divided once, by the whole batch's targets, so any split gives one update."""
        try:
            return self._accumulate(batch, seed, step, loss_scale)
        except BaseException:  # a bad id, or Ctrl-C: half a batch must not leak into the next step
            for gradient in self._gradients:
                gradient.write(np.zeros((), np.float32))
            raise

    def _accumulate(self, batch: Batch, seed: int, step: int, loss_scale: float) -> float:
        scored, total, first = max(batch.scored, 1), 0.0, 0
        for feeds, counts in self._parts.of(batch):
            feeds["shares"] = loss_scale * np.array([1 / scored, counts[TOKENS] / len(batch.inputs)])
            feeds["random"] = np.array([seed % 2**31, step % 2**31, first % 2**31])
            total += float(self.program.run(feeds, counts)[0].sum(dtype=np.float64))
            first += counts[TOKENS]
        return total / scored
