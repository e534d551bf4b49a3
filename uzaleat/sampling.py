"""From logits to a token: guidance, penalties, temperature, truncation (top-k, top-p and the like), and the draw.

A truncation rule takes weights, which need not sum to 1, and gives the indices that it keeps, seldom sorting them all.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from uzaleat.errors import UzaleatError

_LARGEST = float(np.finfo(np.float32).max)
Reals = NDArray[np.float32]
Indices = NDArray[np.intp]

_BOUNDS = (3, 6, 9, 13, np.inf)  # nats: how far out a cut is looked for, in turn


def log_softmax(logits: Reals) -> Reals:
    shifted = logits - logits.max(-1, keepdims=True)
    result: Reals = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def guided(wanted: Reals, unwanted: Reals, scale: float) -> Reals:
    """Classifier-free guidance, from the logits of two streams. A token that either rules out is left as it is."""
    toward, away = log_softmax(wanted), log_softmax(unwanted)
    with np.errstate(invalid="ignore"):
        return np.where(np.isneginf(toward) | np.isneginf(away), toward, away + scale * (toward - away))


def _in_order(keys: Reals, some: Indices) -> Indices:
    """By rising key, and then index. As one whole number, the two sort ten times as fast as a stable argsort goes."""
    bits = keys[some].astype(np.float32, copy=False).view(np.int32)
    ranks = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits).astype(np.int64)  # a float is a sign and a magnitude
    return np.sort(ranks << 32 | some) & 0xFFFFFFFF


def _first_share(keys: Reals, weights: Reals, share: float) -> Indices:
    """The tokens in order of rising key, up to and including the one that takes their weight to `share`."""
    wanted = share * float(weights.sum())
    for bound in _BOUNDS:
        some = np.flatnonzero(keys <= bound)
        if weights[some].sum(dtype=np.float64) >= wanted:
            break
    ordered = _in_order(keys, some)
    return ordered[: np.searchsorted(weights[ordered].cumsum(dtype=np.float64), wanted) + 1]


def _surprises(weights: Reals, total: float) -> Reals:
    """Each token's negative log probability, in nats. An impossible token's is large, but finite."""
    chances: Reals = np.maximum(weights / np.float32(total), np.finfo(np.float32).tiny)
    return -np.log(chances)


def top_k(weights: Reals, count: int) -> Indices:
    some = np.argpartition(-weights, count)[:count] if count < len(weights) else np.arange(len(weights))
    return _in_order(-weights, np.sort(some))


def top_p(weights: Reals, share: float) -> Indices:
    return _first_share(_surprises(weights, weights.max()), weights, share)


def typical(weights: Reals, share: float) -> Indices:
    """Locally typical sampling: the tokens whose surprise is nearest the entropy."""
    surprises = _surprises(weights, total := float(weights.sum()))
    return _first_share(np.abs(surprises - weights @ surprises / total), weights, share)


def min_p(weights: Reals, ratio: float) -> Indices:
    return np.flatnonzero(weights >= ratio * weights.max())


def within_surprise(weights: Reals, bits: float) -> Indices:
    """Mirostat's truncation: the tokens whose surprise is at most `bits`, and the likeliest of the rest."""
    kept = weights >= float(weights.sum()) * 2.0 ** -max(bits, -1)
    kept[np.where(kept, -1, weights).argmax()] = True
    return np.flatnonzero(kept)


@dataclass(frozen=True)
class Mirostat:
    tau: float = 3.0  # the mean surprise that it steers towards, in bits
    rate: float = 0.1


@dataclass
class Sampler:
    """Draws the tokens of one text. Its penalties and Mirostat remember what it has drawn."""

    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    mirostat: Mirostat | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    prompt: Sequence[int] = ()  # whose tokens that last penalty counts too, as in transformers

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)
        self._counts: Counter[int] = Counter()
        self._seen = np.array(list(set(self.prompt)), np.intp)
        self._mu = 2 * self.mirostat.tau if self.mirostat else math.inf

    def draw(self, logits: Reals) -> int:
        logits = self._penalised(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise UzaleatError("the model's scores are not finite numbers; train it again with a lower --lr")
        if self.temperature:
            with np.errstate(over="ignore"):
                token = self._draw(np.exp((logits - logits[token]) * min(1 / self.temperature, _LARGEST)))
        if token not in self._counts:
            self._seen = np.append(self._seen, token)
        self._counts[token] += 1
        return token

    def _penalised(self, logits: Reals) -> Reals:
        if (factor := self.repetition_penalty) != 1:
            logits, seen = logits.copy(), logits[self._seen]
            with np.errstate(over="ignore"):
                logits[self._seen] = np.where(seen < 0, seen * factor, seen / factor)
        if self._counts and (self.presence_penalty or self.frequency_penalty):
            logits, counts = logits.copy(), np.array(list(self._counts.values()))
            logits[list(self._counts)] -= self.presence_penalty + self.frequency_penalty * counts
        return logits

    def _cuts(self) -> Iterator[Callable[[Reals], Indices]]:
        if self.top_k:
            yield lambda weights: top_k(weights, self.top_k)
        if self.typical_p < 1:
            yield lambda weights: typical(weights, self.typical_p)
        if self.top_p < 1:
            yield lambda weights: top_p(weights, self.top_p)
        if self.min_p:
            yield lambda weights: min_p(weights, self.min_p)
        if self.mirostat:
            yield lambda weights: within_surprise(weights, self._mu)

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
