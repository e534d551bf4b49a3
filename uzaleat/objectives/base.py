"""What every objective has: its batches, its loss, and its metrics on held-out data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.components import Configurable
from uzaleat.data import Documents
from uzaleat.data.batches.epochs import Batching, one_pass
from uzaleat.engine import Loss, NotFiniteError
from uzaleat.engine.legality import check_loss
from uzaleat.engine.trace import Result
from uzaleat.graph import Tensor
from uzaleat.graph.ops.loss import cross_entropy
from uzaleat.graph.tensor import Array
from uzaleat.options import Setting
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Tokenizer

SCORED_TOGETHER = 4096  # tokens

ModelKind = Literal["encoder", "decoder"]


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats for each scored token, or question
    perplexity: float
    bits_per_byte: float | None  # control tokens count in neither the bits nor the bytes
    tokens: int

    def metrics(self) -> dict[str, float]:
        """The numbers that a subclass adds. They are logged, and stored with each validation."""
        added = {name: x for name, x in vars(self).items() if name not in Evaluation.__annotations__}
        return {name: x for name, x in added.items() if x is not None and not isinstance(x, list)}


@dataclass(frozen=True)
class Habits:
    """A run's length and step, where nothing else is asked for."""

    seconds: float
    epochs: int  # more gain little, so small data finishes early
    least_steps: int
    step_tokens: int | None = None  # None: by the model's width
    step_records: int | None = None  # in place of that, for records that are kept whole


class Objective(Configurable):
    """A pack subclasses one of the built-in ones, and overrides `loss` or `transform`."""

    task: ClassVar[str] = ""  # the built-in one's name
    summary: ClassVar[str] = ""  # that a run announces
    output: ClassVar[Result] = "logits"  # of the forward pass, that the loss reads
    methods: ClassVar[tuple[str, ...]] = ("loss", "transform")  # that a pack may override
    records: ClassVar[str | None] = None  # the kind that the data layer keeps whole for it, a key of GROUPS
    example: ClassVar[str] = ""  # of such a record, for messages
    models: ClassVar[tuple[ModelKind, ...]] = ("decoder",)  # that can learn from those
    usual_for: ClassVar[tuple[ModelKind, ...]] = ("decoder",)  # that learn from them so with no --objective
    habits: ClassVar[Habits | None] = None  # from trained weights, if they are not those of any fine-tune
    is_judged_by_accuracy: ClassVar[bool] = False  # weights that are as often right are no worse for a higher loss
    next_command: ClassVar[tuple[str, ...]] = ()  # the words of one that tries what the model has learned
    uses_reference: ClassVar[bool] = False  # whether the records are scored with the weights that a run begins with
    scorings: ClassVar[int] = 0  # forward passes that a step takes besides the one that it learns from
    unasked_settings: ClassVar[dict[str, Setting]] = {}  # that it takes where the data chose it, and no --objective

    @property
    def default_lr_factor(self) -> float:
        """Times the rate that a run from trained weights would otherwise choose."""
        return 1.0

    @cached_property
    def state(self) -> dict[str, Array]:
        """Arrays of float32 that are saved with an unfinished run."""
        return {}

    @property
    def engine_loss(self) -> Loss:
        return Loss(self.checked_loss, self.output)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """[rows], from logits [rows, V] and targets [rows]. It runs once, to build a graph."""
        return cross_entropy(logits, targets)

    def transform(self, batch: Batch, random: np.random.Generator) -> Batch:
        """The batch that a step learns from. `random` follows from the run's seed and the step."""
        return batch

    def batching(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, training: bool) -> Batching:
        raise NotImplementedError

    def check(self, documents: Documents, rows: int) -> None:
        """Refuses batches of so many rows of this data, if nothing could be learned from them."""

    def host_bytes(self, runtime: Runtime, documents: Documents, rows: int) -> int:
        """What it holds itself, for such a batch or a validation, besides the engine's plans."""
        return 0

    def warnings(self, documents: Documents) -> list[str]:
        """What the user should know about learning from this data, before the first step."""
        return []

    def step(self, runtime: Runtime, batch: Batch, learn: Callable[[Batch], float]) -> tuple[float, dict[str, float]]:
        """The batch's loss, and figures to log. `learn` updates the weights by `engine_loss`, and gives its mean."""
        return learn(batch), {}

    def validate(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float) -> Evaluation:
        """In the course of a run, which keeps the weights with the lowest loss."""
        return self.evaluate(runtime, tokenizer, documents, max_tokens)

    def score(self, runtime: Runtime, batch: Batch) -> Reals:
        """The plain cross-entropy of each target, whatever `loss` is, so that all runs compare."""
        losses: Reals = runtime.losses(batch)[batch.targets != UNSCORED]
        return losses

    def evaluate(
        self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float = math.inf
    ) -> Evaluation:
        """Scores every target once, or only as many batches as reach `max_tokens`."""
        nats = text_nats = 0.0
        tokens = text_bytes = 0
        for batch in self._evaluation_batches(runtime, tokenizer, documents):
            losses = self.score(runtime, batch).astype(np.float64)
            require_finite(losses, runtime, batch)
            lengths = tokenizer.byte_lengths[batch.targets[batch.targets != UNSCORED]]
            nats += float(losses.sum())
            text_nats += float(losses[lengths > 0].sum())
            text_bytes += int(lengths.sum())
            if (tokens := tokens + len(losses)) >= max_tokens:
                break
        return Evaluation(*loss_and_perplexity(nats / tokens), text_nats / math.log(2) / max(text_bytes, 1), tokens)

    def _evaluation_batches(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents) -> Iterator[Batch]:
        return one_pass(self.batching(runtime, tokenizer, documents, False), max(1, SCORED_TOGETHER // runtime.context))

    def checked_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        with self._blamed("loss"):
            check_loss(losses := self.loss(logits, targets), logits)
        return losses

    def transformed(self, batch: Batch, seed: int, step: int, runtime: Runtime) -> Batch:
        if type(self).transform is Objective.transform:
            return batch
        with self._blamed("transform"):
            made = self.transform(batch, np.random.default_rng([seed, step]))
            if not isinstance(made, Batch):
                raise TypeError(f"expected a Batch, not {made!r:.60}")
            return made.checked(runtime.sizes.vocab, runtime.context)


def require_finite(losses: Array, runtime: Runtime, batch: Batch) -> None:
    """For the losses of a batch outside training."""
    if not np.isfinite(losses).all() and (diagnosis := runtime.diagnose(batch, training=False)):
        raise NotFiniteError("outside training, the model's loss is not a finite number; it began here:", diagnosis)


def loss_and_perplexity(loss: float) -> tuple[float, float]:
    if not math.isfinite(loss):
        raise NotFiniteError("the model's loss on this data is not a finite number; train it with a lower --lr")
    return loss, math.exp(min(loss, 700))
