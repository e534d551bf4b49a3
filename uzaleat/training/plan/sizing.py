"""Chooses what the user left open: the vocabulary, the model's size, the run's length, and how hard to regularise.

The figures come from runs of `gpt` on English and Russian text and on dialogue; docs/training.md gives the rules.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from uzaleat.compute import Speed
from uzaleat.config import Length
from uzaleat.data import Documents, Source, unpacked_size
from uzaleat.objectives import objective_for
from uzaleat.objectives.base import Habits
from uzaleat.plugins.sizes import Sizes

LADDER = [(64, 2), (64, 3), (96, 3), (128, 4), (192, 4), (256, 4), (256, 6), (384, 6), (512, 8), (768, 12)]
TOKENS_PER_WEIGHT = 5  # a larger model pays only if the run has this many tokens for each weight of its blocks
WEIGHTS_PER_DATA_TOKEN = 4  # and only if there is the data to fill it
VOCAB_DOUBLINGS = [500_000, 5_000_000, 15_000_000, 40_000_000]  # bytes of data
TOKENS_PER_CONTEXT = 6000  # a short run has no time to learn the use of a long context
STEP_TOKENS = 1024
MIN_RECORDS = 4  # questions, pairs or thumbs in a step: each gives one target, where a text gives one for each token
SCORING_SLOWDOWN = 1.6  # of a run whose records are also scored, by the reference and before each step
KERNELS_PER_LAYER = 30
MAX_DIALOGUE_CONTEXT = 1024
LANGUAGE_TOKENS = 80_000  # with less, a model learns the look of its data and not the language
RECITING_TOKENS = 20_000  # with less, the best that it can do is to learn the data by heart
DECAY_PER_EPOCH = 0.45  # the share of a weight that decay takes in an epoch, at the full rate
MAX_WEIGHT_DECAY = 2.0


def vocab_for(source: Source, memory: int | None = None) -> int:
    """A token should come up often enough to be learned, and in a small model the head takes much of the time."""
    data_bytes = unpacked_size(source, VOCAB_DOUBLINGS[-1], memory)
    return 512 << sum(data_bytes >= step for step in VOCAB_DOUBLINGS)


def flops_per_token(sizes: Sizes) -> float:
    """Of a transformer's training step: its matmuls, its attention, and the rest as the time that it takes."""
    return 6 * _weights(sizes) + sizes.hidden * sizes.layers * (12 * sizes.context + 1200)


def step_seconds(sizes: Sizes, tokens: int, speed: Speed) -> float:
    fixed = KERNELS_PER_LAYER * (sizes.layers + 1) * speed.kernel_seconds + _weights(sizes) * speed.weight_seconds
    return tokens * flops_per_token(sizes) / speed.flops + fixed


def _weights(sizes: Sizes) -> int:
    return _block_weights(sizes) + sizes.hidden * sizes.vocab


def _block_weights(sizes: Sizes) -> int:
    return 12 * sizes.hidden**2 * sizes.layers


def training_bytes(sizes: Sizes) -> int:
    """Roughly, for a transformer that runs a row at a time: 16 for each weight, the activations, and the logits."""
    activations = 100 * sizes.hidden * (sizes.layers + 1) * sizes.context
    return 16 * _weights(sizes) + activations + 8 * sizes.context * sizes.vocab


def dialogue_context(documents: Documents) -> int:
    """Room for all but the longest few of the records that should not be cut; 0 where those are few."""
    has_records = documents.dialogue_share > 0.2 or documents.choices or documents.grouped
    longest = documents.length_quantile(0.98) if has_records else 0
    return min(-(-longest // 32) * 32, MAX_DIALOGUE_CONTEXT)


FROM_NOTHING = Habits(seconds=180, epochs=16, least_steps=400)
FINE_TUNING = Habits(seconds=600, epochs=3, least_steps=40, step_tokens=512)
USUAL_STEPS = 64  # that an open-ended run can be expected to take, at the least


@dataclass(frozen=True)
class Budget:
    """What a run has to work with."""

    documents: Documents
    length: Length | None
    batch: int | None
    speed: Speed | None  # needed only where the length is a time or is left open
    memory: float = math.inf  # bytes for the model
    habits: Habits = FROM_NOTHING
    ranks: int = 1
    counted_share: float = 1.0  # of the tokens, towards a step's

    def batch_for(self, sizes: Sizes) -> int:
        """Rows for each step. Wider models want more, and tiny data needs several steps to an epoch."""
        usual = self.habits.step_tokens or STEP_TOKENS * max(1, sizes.hidden // 96)
        tokens = min(usual / self.counted_share, max(self.documents.tokens // 4, 256))
        least = MIN_RECORDS if self.documents.choices or self.documents.grouped else 1
        rows = max(least, round(tokens / self._row_tokens(sizes)))
        if records := self.habits.step_records:
            rows = max(least, min(records, len(self.documents) // 4))
        return self.batch or -(-rows // self.ranks) * self.ranks

    def _row_tokens(self, sizes: Sizes) -> float:
        return self.documents.tokens / len(self.documents) if self.documents.grouped else sizes.context

    def _step_tokens(self, sizes: Sizes) -> int:
        return min(round(self.batch_for(sizes) * self._row_tokens(sizes)), self.documents.tokens)

    def length_for(self, sizes: Sizes) -> Length:
        if self.length:
            return self.length
        habits = self.habits
        steps = max(habits.least_steps, habits.epochs * self.documents.tokens // self._step_tokens(sizes))
        in_steps, in_time = Length("steps", steps), Length("time", habits.seconds)
        return min(in_steps, in_time, key=lambda length: self._tokens(length, sizes))

    def _tokens(self, length: Length, sizes: Sizes) -> float:
        if length.unit == "time":
            assert self.speed
            tokens = self._step_tokens(sizes)
            objective = objective_for(self.documents.grouped)
            slowdown = SCORING_SLOWDOWN if objective.scorings else 1
            sizes = replace(sizes, vocab=0) if objective.output != "logits" else sizes  # no head is run
            return length.amount * tokens / step_seconds(sizes, tokens, self.speed) / slowdown
        return length.amount * (self.documents.tokens if length.unit == "epochs" else self._step_tokens(sizes))

    def epochs_for(self, sizes: Sizes) -> float:
        return self._tokens(self.length_for(sizes), sizes) / self.documents.tokens

    def steps_per_epoch(self, sizes: Sizes) -> float:
        return self.documents.tokens / self._step_tokens(sizes)

    def _context_for(self, sizes: Sizes) -> int:
        """For text, about the width, or more in a long run."""
        earned = min(self._tokens(self.length_for(sizes), sizes) / TOKENS_PER_CONTEXT, 256)
        text = 2 ** int(math.log2(min(max(sizes.hidden, earned, 64), 512)))
        return max(text, dialogue_context(self.documents))

    def choose_sizes(self, fixed: Mapping[str, int], multiple: float = 1) -> Sizes:
        """The largest rung of the ladder that the run can train well, with `fixed` in place of its own sizes.

        Widths that are no `multiple` are passed over, unless all are.
        """

        def rung(hidden: int, layers: int) -> Sizes:
            sizes = replace(Sizes(hidden, layers, context=128), **fixed)  # a guess, to count the run's tokens by
            return sizes if "context" in fixed else replace(sizes, context=self._context_for(sizes))

        def pays(sizes: Sizes) -> bool:
            weights, data = _block_weights(sizes), self.documents.tokens
            most = min(self.epochs_for(sizes) / TOKENS_PER_WEIGHT, WEIGHTS_PER_DATA_TOKEN) * data
            return weights <= most and training_bytes(sizes) <= self.memory

        ladder = [(hidden, layers) for hidden, layers in LADDER if hidden % multiple == 0] or LADDER
        if "hidden" in fixed:  # no deeper than this width calls for
            ladder = [(hidden, layers) for hidden, layers in LADDER if hidden <= fixed["hidden"]] or LADDER[:1]
        rungs = [rung(*sizes) for sizes in ladder]
        return next(filter(pays, reversed(rungs)), rungs[0])


def dropout_for(budget: Budget, sizes: Sizes) -> float:
    """It grows with how often the data is seen, and with the model's room to memorise it."""
    if budget.documents.tokens < RECITING_TOKENS:
        return 0.0
    pressure = budget.epochs_for(sizes) * math.sqrt(_block_weights(sizes) / budget.documents.tokens)
    return round(0.07 * math.log2(max(pressure / 6, 1)), 2)


def weight_decay_for(budget: Budget, sizes: Sizes, rate: float) -> float:
    """Over ten epochs or more, the weights forget in about two, whatever the width and the batch. In fewer, slower."""
    if budget.documents.tokens < RECITING_TOKENS:
        return 0.0
    per_epoch = DECAY_PER_EPOCH * min(budget.epochs_for(sizes) / 10, 1)
    return round(min(per_epoch / budget.steps_per_epoch(sizes) / rate, MAX_WEIGHT_DECAY), 2)
