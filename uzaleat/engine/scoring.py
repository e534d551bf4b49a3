"""The loss of a batch, with or without its gradients. The logits exist only a chunk of rows at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.engine.device import Device
from uzaleat.engine.optimizer import gradient_name, gradient_of
from uzaleat.engine.trace import PICKED, Trace
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS, Axis, Tensor
from uzaleat.graph.autodiff import gradients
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


def _load(device: Device, trace: Trace, capacity: int, losses: Tensor, effects: Sequence[Node]) -> Program:
    rows = max(CHUNK_ROWS, CHUNK_LOGITS * device.backend.limits.breadth // trace.vocab)
    return device.load([losses], effects, dict.fromkeys([TOKENS, PICKED, SEGMENTS], capacity), (PICKED, rows))


def _micro_batches(batch: Batch, capacity: int) -> Iterator[tuple[dict[str, Array], dict[Axis, int]]]:
    for part in batch.split(capacity):
        if len(part.inputs) > capacity:
            raise UzaleatError(f"a segment of {len(part.inputs):,} tokens does not fit a micro-batch of {capacity:,}")
        picks = np.flatnonzero(part.targets != UNSCORED)
        segments = np.zeros((len(part.bounds) - 1, 4), np.int32)
        segments[:, 0] = part.bounds[:-1]
        segments[:, 1] = part.bounds[1:] - part.bounds[:-1]
        targets = part.targets[picks]
        feeds: dict[str, Array] = {"tokens": part.inputs, "picks": picks, "targets": targets, "segments": segments}
        yield feeds, {TOKENS: len(part.inputs), PICKED: len(picks), SEGMENTS: len(segments)}


class Scorer:
    """Losses alone, with no dropout."""

    def __init__(self, device: Device, trace: Trace, capacity: int) -> None:
        self._capacity = capacity
        self._program = _load(device, trace, capacity, CrossEntropy()(trace.for_inference(), _TARGETS), [])

    def losses(self, batch: Batch) -> Array:
        """One for each scored target, in order."""
        parts = [self._program.run(*run)[0].copy() for run in _micro_batches(batch, self._capacity)]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)


class Accumulator:
    """Adds the gradients of a batch's mean loss to the gradient variables, a micro-batch at a time."""

    def __init__(self, device: Device, trace: Trace, capacity: int) -> None:
        logits, extra = trace.for_training()
        losses = CrossEntropy()(logits, _TARGETS)
        seeds = {losses: broadcast_to(_SHARES[0], losses.shape)}
        if extra is not None:
            seeds[extra] = broadcast_to(_SHARES[1], extra.shape)
        learning = [weight for weight in trace.weights if weight.initial.lr]
        grads = gradients(seeds, [trace.tensors[weight.name] for weight in learning])
        reached = [(weight, grad) for weight, grad in zip(learning, grads, strict=True) if grad is not None]
        effects = [effect for weight, grad in reached for effect in add_to(gradient_of(weight), grad)]
        self.weights = [weight for weight, _ in reached]
        self._capacity = capacity
        self.program = _load(device, trace, capacity, losses, effects)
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
        for feeds, counts in _micro_batches(batch, self._capacity):
            feeds["shares"] = loss_scale * np.array([1 / scored, counts[TOKENS] / len(batch.inputs)])
            feeds["random"] = np.array([seed % 2**31, step % 2**31, first % 2**31])
            total += float(self.program.run(feeds, counts)[0].sum(dtype=np.float64))
            first += counts[TOKENS]
        return total / scored
