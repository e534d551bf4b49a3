"""Which tokens stay in the draw. Each rule takes weights, which need not sum to 1, and gives the indices that it keeps.

None sorts the whole vocabulary, unless it keeps most of it.
"""

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float32]
Indices = NDArray[np.intp]

_BOUNDS = (3, 6, 9, 13, np.inf)  # nats: how far out a cut is looked for, in turn


def _in_order(keys: Reals, some: Indices) -> Indices:
    return some[np.argsort(keys[some], kind="stable")]


def _first_share(keys: Reals, weights: Reals, share: float) -> Indices:
    """By rising key, up to and with the token that takes their share of the weight to `share`."""
    wanted = share * float(weights.sum())
    for bound in _BOUNDS:
        some = np.flatnonzero(keys <= bound)
        if weights[some].sum(dtype=np.float64) >= wanted:
            break
    ordered = _in_order(keys, some)
    return ordered[: np.searchsorted(weights[ordered].cumsum(dtype=np.float64), wanted) + 1]


def _surprises(weights: Reals, total: float) -> Reals:
    """In nats. An impossible token's is large, and finite."""
    chances: Reals = np.maximum(weights / np.float32(total), np.finfo(np.float32).tiny)
    return -np.log(chances)


def top_k(weights: Reals, count: int) -> Indices:
    some = np.argpartition(-weights, count)[:count] if count < len(weights) else np.arange(len(weights))
    return _in_order(-weights, np.sort(some))


def top_p(weights: Reals, share: float) -> Indices:
    return _first_share(_surprises(weights, weights.max()), weights, share)


def typical(weights: Reals, share: float) -> Indices:
    """Those whose surprise is nearest the entropy."""
    surprises = _surprises(weights, total := float(weights.sum()))
    return _first_share(np.abs(surprises - weights @ surprises / total), weights, share)


def min_p(weights: Reals, ratio: float) -> Indices:
    return np.flatnonzero(weights >= ratio * weights.max())


def within_surprise(weights: Reals, bits: float) -> Indices:
    """Mirostat's cut: those that surprise by `bits` at most, and the likeliest of the rest."""
    kept = weights >= float(weights.sum()) * 2.0 ** -max(bits, -1)
    kept[np.where(kept, -1, weights).argmax()] = True
    return np.flatnonzero(kept)
