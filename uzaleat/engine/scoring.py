"""The loss of a batch, with or without its gradients. The logits exist only a chunk of rows at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from uzaleat.batch import Batch
from uzaleat.engine.choices import by_question, option_logits
from uzaleat.engine.device import Device
from uzaleat.engine.feeding import MicroBatches
from uzaleat.engine.head import PICKED
from uzaleat.engine.trace import Result, Trace
from uzaleat.engine.updating import gradient_of
from uzaleat.graph import TOKENS, Tensor
from uzaleat.graph.autodiff import gradients
from uzaleat.graph.ops.leaves import Input
from uzaleat.graph.ops.loss import cross_entropy
from uzaleat.graph.ops.updates import add_to
from uzaleat.graph.ops.views import broadcast_to
from uzaleat.graph.tensor import Array
from uzaleat.optimizers.base import gradient_name

_TARGETS = Input("targets", (PICKED,), "int32")()
_SHARES = Input("shares", (2,))()  # of the step's loss: one target's, and this micro-batch's extra loss's


class Whole(NamedTuple):
    """The batch of which another is a part."""

    targets: int
    segments: int
    tokens: int
    first: int  # the part's first token in it

    @classmethod
    def of(cls, batch: Batch, first: int = 0) -> "Whole":
        return cls(batch.scored, len(batch.bounds) - 1, len(batch.inputs), first)


class Loss(NamedTuple):
    """What training lowers: the mean of a function of each target's logits."""

    function: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    output: Result = "logits"  # or "scores": a segment is then one target, whose logits are its options' scores


class Scorer:
    """Losses alone, with no dropout."""

    def __init__(self, device: Device, trace: Trace, capacity: int, context: int) -> None:
        self._parts = MicroBatches(trace, capacity, context)
        self._program = self._parts.load(device, cross_entropy(trace.for_inference(self._parts.lanes), _TARGETS))

    def losses(self, batch: Batch) -> Array:
        """One for each scored target, in order."""
        parts = [self._program.run(*run)[0].copy() for run in self._parts.of(batch)]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)


class Accumulator:
    """Adds the gradients of a batch's mean loss to the gradient variables, a micro-batch at a time."""

    def __init__(self, device: Device, trace: Trace, capacity: int, context: int, recomputes: bool, loss: Loss) -> None:
        self._parts, self._choosing = MicroBatches(trace, capacity, context), loss.output == "scores"
        result, extra = trace.for_training(self._parts.lanes, loss.output)
        losses = loss.function(option_logits(result) if self._choosing else result, _TARGETS)
        seeds = {losses: broadcast_to(_SHARES[0], losses.shape)}
        if extra is not None:
            seeds[extra] = broadcast_to(_SHARES[1], extra.shape)
        learning = trace.learning_weights
        grads = gradients(seeds, [trace.tensors[weight.name] for weight in learning])
        reached = [(weight, grad) for weight, grad in zip(learning, grads, strict=True) if grad is not None]
        effects = [effect for weight, grad in reached for effect in add_to(gradient_of(weight), grad)]
        self.weights = [weight for weight, _ in reached]
        self.program = self._parts.load(device, losses, effects, recomputes)
        self.gradients = [device.variable(gradient_name(weight.name), weight.shape) for weight in self.weights]

    def accumulate(
        self, batch: Batch, seed: int, step: int, loss_scale: float = 1.0, whole: Whole | None = None
    ) -> float:
        """Returns the mean loss. It is divided once, by the whole batch's targets, so any split gives one update."""
        try:
            return self._accumulate(batch, seed, step, loss_scale, whole or Whole.of(batch))
        except BaseException:  # a bad id, or Ctrl-C: half a batch must not leak into the next step
            for gradient in self.gradients:
                gradient.write(np.zeros((), np.float32))
            raise

    def _accumulate(self, batch: Batch, seed: int, step: int, loss_scale: float, whole: Whole) -> float:
        scored, total, first = whole.segments if self._choosing else max(whole.targets, 1), 0.0, whole.first
        for run in self._parts.of(batch):
            feeds, counts = by_question(run) if self._choosing else run
            feeds["shares"] = loss_scale * np.array([1 / scored, counts[TOKENS] / whole.tokens])
            feeds["random"] = np.array([seed % 2**31, step % 2**31, first % 2**31])
            total += float(self.program.run(feeds, counts)[0].sum(dtype=np.float64))
            first += counts[TOKENS]
        return total / scored
