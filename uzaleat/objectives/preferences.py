"""Learning from judged answers: pairs of a chosen and a rejected one, and single ones with a thumb up or down."""

import math
from dataclasses import dataclass

import numpy as np

from uzaleat.batch import UNSCORED
from uzaleat.data.documents import Documents
from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.activations import relu, softplus
from uzaleat.graph.ops.elementwise import sigmoid
from uzaleat.graph.ops.reductions import mean
from uzaleat.graph.tensor import Array
from uzaleat.objectives.base import Evaluation, loss_and_perplexity, require_finite
from uzaleat.objectives.sequences import Answers, Scores, SequenceObjective, segment_sums
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Tokenizer


@dataclass(frozen=True)
class PairEvaluation(Evaluation):
    """Its loss is the cross-entropy of the chosen answers."""

    accuracy: float  # the share of pairs in which the chosen answer is the likelier


class _Judged(SequenceObjective):
    default_lr_factor = 0.1  # docs/preferences.md has the sweep

    def _good_answers(
        self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float
    ) -> tuple[Evaluation, Array]:
        """Their plain cross-entropy, which needs no reference; and the log-probabilities of each record's members."""
        totals, log_probs = np.zeros(4), []
        for batch in self.record_batches(runtime, tokenizer, documents):
            require_finite(losses := runtime.losses(batch), runtime, batch)
            is_scored, count = batch.targets != UNSCORED, len(batch.numbers)
            lengths = tokenizer.byte_lengths[batch.targets] * is_scored
            columns = losses, losses * (lengths > 0), lengths, is_scored
            sums = np.stack([segment_sums(column, batch).reshape(count, -1) for column in columns])
            totals += sums[:, self.is_good(batch.labels), 0].sum(1)
            log_probs.append(-sums[0])
            if totals[-1] >= max_tokens:
                break
        nats, text_nats, text_bytes, tokens = totals.tolist()
        if not tokens:
            raise UzaleatError("Every answer is marked as bad, so none is scored.")
        bits = text_nats / math.log(2) / max(text_bytes, 1)
        return Evaluation(*loss_and_perplexity(nats / tokens), bits, int(tokens)), np.concatenate(log_probs)


class PairObjective(_Judged):
    """A pack subclasses it, and gives `pair_loss`."""

    task, records, methods = "dpo", "pairs", ("pair_loss",)
    summary = "It learns to prefer each chosen answer to the rejected one."

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        """[pairs]"""
        raise NotImplementedError("a PairObjective must have `pair_loss`")

    def record_losses(self, first: Answers, second: Answers, labels: Tensor) -> Tensor:
        return self.pair_loss(first, second)

    def figures(self, scores: Scores) -> dict[str, float]:
        compared = {"accuracy": scores.log_probs}
        compared |= {"reward_accuracy": scores.log_ratios} if self.uses_reference else {}
        return {name: float(np.mean(sides[:, 0] > sides[:, 1])) for name, sides in compared.items()}

    def evaluate(
        self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float = math.inf
    ) -> Evaluation:
        plain, log_probs = self._good_answers(runtime, tokenizer, documents, max_tokens)
        return PairEvaluation(**vars(plain), accuracy=float(np.mean(log_probs[:, 0] > log_probs[:, 1])))


class ThumbObjective(_Judged):
    """A pack subclasses it, and gives `thumb_loss`."""

    task, records, methods, scorings, uses_reference = "kto", "thumbs", ("thumb_loss",), 2, True
    summary = "It learns to make the good answers likelier, and the bad ones less likely."

    def thumb_loss(self, answers: Answers, is_good: Tensor, baseline: Tensor) -> Tensor:
        """[thumbs]. `is_good` is 1 or 0, and `baseline` estimates the KL divergence from the reference."""
        raise NotImplementedError("a ThumbObjective must have `thumb_loss`")

    def record_losses(self, first: Answers, second: Answers, labels: Tensor) -> Tensor:
        return self.thumb_loss(first, labels, relu(mean(second.log_ratio)))

    def is_good(self, labels: Array) -> Array:
        return labels > 0

    def figures(self, scores: Scores) -> dict[str, float]:
        own, mismatched = scores.log_ratios.T
        gains = own - max(mismatched.mean(), 0)
        return {"accuracy": float(np.mean(np.where(self.is_good(scores.labels), gains, -gains) > 0))}

    def evaluate(
        self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float = math.inf
    ) -> Evaluation:
        return self._good_answers(runtime, tokenizer, documents, max_tokens)[0]


class DPO(PairObjective):
    """Direct preference optimisation (Rafailov and others, 2023)."""

    uses_reference = True
    beta: float = 0.1

    def __post_init__(self) -> None:
        _require_positive(beta=self.beta)

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return softplus(self.beta * (rejected.log_ratio - chosen.log_ratio))


class KTO(ThumbObjective):
    """Kahneman-Tversky optimisation (Ethayarajh and others, 2024)."""

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def __post_init__(self) -> None:
        _require_positive(
            beta=self.beta, desirable_weight=self.desirable_weight, undesirable_weight=self.undesirable_weight
        )

    def thumb_loss(self, answers: Answers, is_good: Tensor, baseline: Tensor) -> Tensor:
        weight = is_good * self.desirable_weight + (1 - is_good) * self.undesirable_weight
        return weight * sigmoid(self.beta * (1 - 2 * is_good) * (answers.log_ratio - baseline))


def _require_positive(**settings: float) -> None:
    if wrong := [name for name, value in settings.items() if value <= 0]:
        raise ValueError(f"{wrong[0]} must be above 0")
