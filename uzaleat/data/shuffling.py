"""Counter-based random numbers: any part of an epoch's order can be computed alone, alike in every NumPy release."""

import hashlib

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def noise(counters: Ints, *key: int | str) -> Ints:
    """A random non-negative number for each counter. This is SplitMix64, started from a hash of the key."""
    start = int.from_bytes(hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=8).digest())
    x = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray((x ^ (x >> 31)) >> 1, np.int64)


def permutation(count: int, first: int, last: int, *key: int | str) -> Ints:
    """Places `first` to `last` of a random order of range(count), without building the rest."""
    if last - first == count:
        return np.argsort(noise(np.arange(count), *key), kind="stable")
    # A Feistel network permutes a power of four. What lands beyond `count` goes through again until it is inside.
    bits = (count.bit_length() + 1) // 2
    mask = (1 << bits) - 1
    values = np.arange(first, last)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> bits, values[pending] & mask
        for turn in range(4):
            left, right = right, left ^ (noise(right, *key, turn) & mask)
        values[pending] = left << bits | right
        pending = pending[values[pending] >= count]
    return values
