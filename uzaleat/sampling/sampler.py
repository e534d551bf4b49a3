"""Temperature, then truncation, then the draw."""

import numpy as np
from numpy.typing import NDArray

from uzaleat.errors import UzaleatError

FIRST_GUESS = 64  # how many of the likeliest tokens are sorted at first, in the hope that top-p ends among them


def _likeliest(weights: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest, the largest first. Only those are sorted."""
    top = np.argpartition(-weights, count)[:count] if count < len(weights) else np.arange(len(weights))
    return top[np.lexsort((top, -weights[top]))]


def _nucleus(weights: NDArray[np.float64], top_p: float) -> NDArray[np.intp]:
    """The likeliest tokens, up to and with the one that takes their share to `top_p`."""
    count, wanted = FIRST_GUESS, top_p * weights.sum()
    while True:
        top = _likeliest(weights, count)
        crossing = int(np.searchsorted(weights[top].cumsum(), wanted))
        if crossing < len(top) or count >= len(weights):
            return top[: crossing + 1]
        count *= 16


class Sampler:
    def __init__(self, temperature: float, top_p: float = 1.0, top_k: int = 0, seed: int = 0) -> None:
        self.temperature, self.top_p, self.top_k = temperature, top_p, top_k
        self._random = np.random.default_rng(seed)

    def draw(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise UzaleatError("the model's scores are not finite numbers; train it again with a lower --lr")
        if self.temperature == 0:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits[best]).astype(np.float64) / self.temperature)
        tokens = _likeliest(weights, self.top_k) if self.top_k else np.arange(len(weights))
        if self.top_p < 1:
            tokens = tokens[_nucleus(weights[tokens], self.top_p)]
        totals = weights[tokens].cumsum()
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])
