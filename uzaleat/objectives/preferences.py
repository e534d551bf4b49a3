"""Learning from judged answers: pairs of a chosen and a rejected one, and single ones with a thumb up or down."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from uzaleat.batch import UNSCORED
from uzaleat.data.documents import Documents
from uzaleat.graph import Tensor
from uzaleat.graph.ops.activations import relu, softplus
from uzaleat.graph.ops.elementwise import maximum, sigmoid
from uzaleat.graph.ops.reductions import mean
from uzaleat.graph.tensor import Array
from uzaleat.objectives.base import Evaluation, loss_and_perplexity, require_finite
from uzaleat.objectives.sequences import Answers, Scores, SequenceObjective, segment_sums
from uzaleat.options import Setting
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Tokenizer

MAX_IMBALANCE = 2  # of the good answers' weight in all, and the bad ones'


@dataclass(frozen=True)
class PairEvaluation(Evaluation):
    """Its loss is the cross-entropy of the chosen answers."""

    accuracy: float  # the share of pairs in which the chosen answer is the likelier


class PairObjective(SequenceObjective):
    """A pack subclasses it, and gives `pair_loss`."""

    task, records, methods = "dpo", "pairs", ("pair_loss",)
    summary = "It learns to prefer each chosen answer to the rejected one."
    example = '{"prompt": "...", "chosen": "...", "rejected": "..."}'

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
        """It needs no reference, so it serves any model."""
        totals, wins = np.zeros(4), []
        for batch in self.record_batches(runtime, tokenizer, documents):
            require_finite(losses := runtime.losses(batch), runtime, batch)
            is_scored = batch.targets != UNSCORED
            lengths = tokenizer.byte_lengths[batch.targets] * is_scored
            sums = np.stack([segment_sums(x, batch) for x in (losses, losses * (lengths > 0), lengths, is_scored)])
            chosen, rejected = sums[:, ::2], sums[:, 1::2]
            totals += chosen.sum(1)
            wins += (chosen[0] < rejected[0]).tolist()
            if totals[-1] >= max_tokens:
                break
        nats, text_nats, text_bytes, tokens = totals.tolist()
        bits = text_nats / math.log(2) / max(text_bytes, 1)
        return PairEvaluation(*loss_and_perplexity(nats / tokens), bits, int(tokens), sum(wins) / len(wins))


class ThumbObjective(SequenceObjective):
    """A pack subclasses it, and gives `thumb_loss`."""

    task, records, methods, scorings, uses_reference = "kto", "thumbs", ("thumb_loss",), 2, True
    summary = "It learns to make the good answers likelier, and the bad ones less likely."
    example = '{"prompt": "...", "completion": "...", "label": true}'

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


class _Anchored(SequenceObjective):
    """What DPO and KTO share: a reference, and a term that also teaches the good answers.

    Without that term they are as published. They then move likelihoods apart, and at the usual rate ruin the replies.
    """

    uses_reference = True
    unasked_settings: ClassVar[dict[str, Setting]] = {"sft_weight": 1.0}
    beta: float = 0.1
    sft_weight: float = 0.0

    def __post_init__(self) -> None:
        if self.beta <= 0 or self.sft_weight < 0:
            raise ValueError("beta must be above 0, and sft_weight 0 or more")

    @property
    def default_lr_factor(self) -> float:
        return min(max(self.sft_weight, 0.1), 1)

    def imitation(self, answers: Answers, is_good: Tensor | float = 1) -> Tensor:
        """Its mean is `sft_weight` times the cross-entropy of the good answers' tokens."""
        return -self.sft_weight * is_good * answers.log_prob / maximum(mean(is_good * answers.tokens), 1e-9)


class DPO(_Anchored, PairObjective):
    """Direct preference optimisation (Rafailov and others, 2023)."""

    def pair_loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        preference = softplus(self.beta * (rejected.log_ratio - chosen.log_ratio))
        return preference + self.imitation(chosen)


class KTO(_Anchored, ThumbObjective):
    """Kahneman-Tversky optimisation (Ethayarajh and others, 2024)."""

    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.desirable_weight, self.undesirable_weight) <= 0:
            raise ValueError("desirable_weight and undesirable_weight must be above 0")

    def warnings(self, documents: Documents) -> list[str]:
        bad, good = documents.labels("thumbs")
        up, down = good * self.desirable_weight, bad * self.undesirable_weight
        if not (good and bad) or 1 / MAX_IMBALANCE <= up / down <= MAX_IMBALANCE:
            return []
        even = f"undesirable_weight={up / bad:.3g}" if up > down else f"desirable_weight={down / good:.3g}"
        return [f"{good:,} answers are good and {bad:,} bad, so one kind outweighs; --set {even} would balance them"]

    def thumb_loss(self, answers: Answers, is_good: Tensor, baseline: Tensor) -> Tensor:
        weight = is_good * self.desirable_weight + (1 - is_good) * self.undesirable_weight
        value = sigmoid(self.beta * (1 - 2 * is_good) * (answers.log_ratio - baseline))
        return weight * value + self.imitation(answers, is_good)
