"""Guidance, penalties, temperature, truncation, and the draw."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.sampling import truncation
from uzaleat.sampling.truncation import Indices, Reals

_LARGEST = float(np.finfo(np.float32).max)


def log_softmax(logits: Reals) -> Reals:
    shifted = logits - logits.max(-1, keepdims=True)
    result: Reals = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def guided(wanted: Reals, unwanted: Reals, scale: float) -> Reals:
    """Classifier-free guidance, from the logits of two streams. A token that either rules out is left as it is."""
    toward, away = log_softmax(wanted), log_softmax(unwanted)
    with np.errstate(invalid="ignore"):
        return np.where(np.isneginf(toward) | np.isneginf(away), toward, away + scale * (toward - away))


@dataclass(frozen=True)
class Mirostat:
    tau: float = 3.0  # the mean surprise that it steers towards, in bits
    rate: float = 0.1


@dataclass
class Sampler:
    """For one text: its penalties and Mirostat remember what it has drawn."""

    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    mirostat: Mirostat | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)
        self._counts: Counter[int] = Counter()
        self._mu = 2 * self.mirostat.tau if self.mirostat else math.inf

    def draw(self, logits: Reals) -> int:
        logits = self._penalised(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise UzaleatError("the model's scores are not finite numbers; train it again with a lower --lr")
        if self.temperature:
            with np.errstate(over="ignore"):
                token = self._draw(np.exp((logits - logits[token]) * min(1 / self.temperature, _LARGEST)))
        self._counts[token] += 1
        return token

    def _penalised(self, logits: Reals) -> Reals:
        if self._counts and (self.presence_penalty or self.frequency_penalty):
            logits, counts = logits.copy(), np.array(list(self._counts.values()))
            logits[list(self._counts)] -= self.presence_penalty + self.frequency_penalty * counts
        return logits

    def _cuts(self) -> Iterator[Callable[[Reals], Indices]]:
        if self.top_k:
            yield lambda weights: truncation.top_k(weights, self.top_k)
        if self.typical_p < 1:
            yield lambda weights: truncation.typical(weights, self.typical_p)
        if self.top_p < 1:
            yield lambda weights: truncation.top_p(weights, self.top_p)
        if self.min_p:
            yield lambda weights: truncation.min_p(weights, self.min_p)
        if self.mirostat:
            yield lambda weights: truncation.within_surprise(weights, self._mu)

    def _draw(self, weights: Reals) -> int:
        tokens = np.arange(len(weights))
        for cut in self._cuts():
            kept = cut(weights)
            tokens, weights = tokens[kept], weights[kept]
        totals = weights.cumsum(dtype=np.float64)
        drawn = np.searchsorted(totals, self._random.random() * totals[-1], side="right")
        if steering := self.mirostat:
            surprise = -math.log2(weights[drawn] / totals[-1])
            self._mu = min(self._mu - steering.rate * (surprise - steering.tau), 4 * steering.tau)
        return int(tokens[drawn])
