"""The loss of a batch, with or without its gradients. The logits exist only a chunk of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from uzaleat.batch import Batch
from uzaleat.engine.choices import by_question, option_logits
from uzaleat.engine.device import Device
from uzaleat.engine.feeding import MicroBatches, Run
from uzaleat.engine.head import PICKED
from uzaleat.engine.trace import Result, Trace
from uzaleat.engine.updating import gradient_of
from uzaleat.engine.weights import Weight
from uzaleat.graph import TOKENS, Tensor
from uzaleat.graph.autodiff import gradients
from uzaleat.graph.ops.leaves import Input
from uzaleat.graph.ops.loss import cross_entropy
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.ops.updates import add_to
from uzaleat.graph.ops.views import broadcast_to
from uzaleat.graph.planner import Aside
from uzaleat.graph.shapes import fixed_size
from uzaleat.graph.tensor import Array, Node
from uzaleat.optimizers.base import gradient_name

_TARGETS = Input("targets", (PICKED,), "int32")()
_WEIGHTS = Input("weights", (PICKED,))()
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


@dataclass(frozen=True, kw_only=True)
class SlopedBatch(Batch):
    """For a loss that the host takes of the hidden states. Its gradient by them is made a micro-batch at a time."""

    slopes: Callable[[int], Array]  # [tokens, width], for the segment of that number


class Loss(NamedTuple):
    """What training lowers: the mean of a function of each target's logits; or for "hidden", see SlopedBatch."""

    function: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    output: Result = "logits"  # with "scores", a segment is one target, whose logits are its options' scores
    is_weighted: bool = False  # the gradient is then that of the sum, with the batch's weight for each target


class Scorer:
    """Losses alone, with no dropout."""

    def __init__(self, device: Device, trace: Trace, capacity: int, context: int, distinct_share: float = 1.0) -> None:
        self.parts, self.capacity = MicroBatches(trace, capacity, context, distinct_share), capacity
        (logits,) = self.parts.shared([trace.for_inference(self.parts.lanes)])
        self.graph = cross_entropy(logits, _TARGETS)
        self._program = self.parts.load(device, [self.graph])

    def losses(self, batch: Batch) -> Array:
        """One for each scored target, in order."""
        parts = [self._program.run(*run)[0].copy() for run in self.parts.of(batch)]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)


class TrainingPass:
    """The graph of a micro-batch's loss, and what it is fed."""

    def __init__(self, trace: Trace, capacity: int, context: int, loss: Loss, distinct_share: float = 1.0) -> None:
        self.parts, self._trace = MicroBatches(trace, capacity, context, distinct_share), trace
        self._choosing, self._is_weighted = loss.output == "scores", loss.is_weighted
        _, extra, *_ = traced = trace.for_training(self.parts.lanes, loss.output)
        result, *others = self.parts.shared([y for y in traced if y is not None])
        extras, metrics = ([], others) if extra is None else (others[:1], others[1:])
        self.metrics = dict(zip(trace.metric_names, metrics, strict=True))
        self.states = result if loss.output == "hidden" else None
        if self.states is None:
            losses = loss.function(option_logits(result) if self._choosing else result, _TARGETS)
        else:  # no loss itself, but it has that one's gradient
            losses = sum_(result * Input("slopes", result.shape)(), -1)
        self.results = [losses, *extras]

    def gradients(self, results: Sequence[Tensor]) -> dict[Weight, list[Node]]:
        """For each weight that `results` reach, the effects that add to its gradient."""
        seeds = {y: broadcast_to(_SHARES[index], y.shape) for index, y in enumerate(results)}
        if self._is_weighted:
            seeds[results[0]] = _SHARES[0] * _WEIGHTS
        learning = self._trace.learning_weights
        grads = gradients(seeds, [self._trace.tensors[weight.name] for weight in learning])
        return {w: add_to(gradient_of(w), grad) for w, grad in zip(learning, grads, strict=True) if grad is not None}

    def scored(self, whole: Whole) -> int:
        return whole.segments if self._choosing else max(whole.targets, 1)

    def runs(self, batch: Batch, seed: int, step: int, loss_scale: float, whole: Whole) -> Iterator[Run]:
        is_sum = self._is_weighted or self.states is not None
        first, segment, share = whole.first, 0, 1 if is_sum else 1 / self.scored(whole)
        for run in self.parts.of(batch):
            feeds, counts = run = by_question(run) if self._choosing else run
            if isinstance(batch, SlopedBatch):
                feeds["slopes"] = np.concatenate([batch.slopes(segment + n) for n in range(counts[SEGMENTS])])
            elif self.states is not None:  # a rehearsal, or a search for what is not finite
                feeds["slopes"] = np.broadcast_to(np.float32(1), (counts[TOKENS], fixed_size(self.states.shape)))
            feeds["shares"] = loss_scale * np.array([share, counts[TOKENS] / whole.tokens])
            feeds["random"] = np.array([seed % 2**31, step % 2**31, first % 2**31])
            yield run
            first, segment = first + counts[TOKENS], segment + counts[SEGMENTS]


def clear_gradients(device: Device, weights: Iterable[Weight]) -> None:
    for weight in weights:
        device.variable(gradient_name(weight.name), weight.shape).write(np.zeros((), np.float32))


class Accumulator:
    """Adds the gradients of a batch's mean loss to the gradient variables, a micro-batch at a time."""

    def __init__(self, device: Device, training: TrainingPass, recomputes: bool) -> None:
        self._device, self.training = device, training
        added = training.gradients(training.results)
        effects = [effect for of_weight in added.values() for effect in of_weight]
        self.weights = list(added)
        outputs = [training.results[0], *map(Aside(), training.metrics.values())]
        self.program = training.parts.load(device, outputs, effects, recomputes)
        self._forward = None if training.states is None else training.parts.load(device, [training.states])
        self.metrics = np.zeros(len(training.metrics))  # the last batch's share of their means over the whole
        self.gradients = [device.variable(gradient_name(weight.name), weight.shape) for weight in self.weights]

    def states(self, batch: Batch, seed: int, step: int) -> Iterator[Array]:
        """The hidden states that `accumulate` would come to, with the same dropout. Each is good until the next."""
        assert self._forward
        for run in self.training.runs(batch, seed, step, 1.0, Whole.of(batch)):
            yield self._forward.run(*run)[0]

    def accumulate(
        self, batch: Batch, seed: int, step: int, loss_scale: float = 1.0, whole: Whole | None = None
    ) -> float:
        """Returns the mean loss. It is divided once, by the whole batch's targets, so any split gives one update."""
        whole, total, self.metrics = whole or Whole.of(batch), 0.0, np.zeros_like(self.metrics)
        try:
            for run in self.training.runs(batch, seed, step, loss_scale, whole):
                losses, *metrics = self.program.run(*run)
                total += float(losses.sum(dtype=np.float64))
                with np.errstate(invalid="ignore"):
                    self.metrics += np.array(metrics, np.float64) * (run.counts[TOKENS] / whole.tokens)
        except BaseException:  # a bad id, or Ctrl-C: half a batch must not leak into the next step
            clear_gradients(self._device, self.weights)
            raise
        return total / self.training.scored(whole)
