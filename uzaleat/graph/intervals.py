"""Interval arithmetic on tensors of whole numbers, which finds those that fp32 would round."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

MAX_EXACT = 2**24  # fp32 holds every whole number up to this

refuses_rounding = ContextVar("refuses_rounding", default=True)


@contextmanager
def rounding_allowed() -> Iterator[None]:
    """For tracing a model that is already trained: if its ids round, its weights were learned with that rounding."""
    before = refuses_rounding.set(False)
    try:
        yield
    finally:
        refuses_rounding.reset(before)


class Interval(NamedTuple):
    """The least and greatest value of a tensor of whole numbers. An end that is not known is infinite."""

    low: float = -math.inf
    high: float = math.inf
    overflow: float = 0  # the largest result past MAX_EXACT of the arithmetic behind it, or 0
    whole: bool = True  # false for a fraction of whole numbers, which is tracked only for its overflow

    @property
    def size(self) -> float:
        """The largest magnitude that it is known to be able to reach."""
        return max((abs(end) for end in (self.low, self.high) if math.isfinite(end)), default=0)

    @property
    def is_exact(self) -> bool:
        return self.whole and not self.overflow and -MAX_EXACT <= self.low <= self.high <= MAX_EXACT

    def computed(self) -> "Interval":
        """As the result of a sum or a product."""
        return self._replace(overflow=max(self.overflow, self.size)) if self.size > MAX_EXACT else self


def union(*parts: Interval | None) -> Interval | None:
    wholes = [part for part in parts if part and part.whole]
    if len(wholes) < len(parts):
        return None
    lows, highs, overflows, _ = zip(*wholes, strict=True)
    return Interval(min(lows), max(highs), max(overflows))


def add(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high).computed()


def subtract(a: Interval, b: Interval) -> Interval:
    return Interval(a.low - b.high, a.high - b.low).computed()


def multiply(a: Interval, b: Interval) -> Interval:
    products = [x * y if x and y else 0.0 for x in (a.low, a.high) for y in (b.low, b.high)]
    return Interval(min(products), max(products)).computed()


def floor_divide(a: Interval, n: Interval) -> Interval:
    """For a divisor of 1 or more."""
    quotients = [x // y if math.isfinite(x) else x for x in (a.low, a.high) for y in (n.low, n.high)]
    return Interval(min(quotients), max(quotients))


def xor(a: Interval, b: Interval) -> Interval:
    if math.isinf(reach := max(a.high, b.high, -1 - a.low, -1 - b.low)):
        return Interval()
    top = 2.0 ** int(reach).bit_length()
    return Interval(-top if min(a.low, b.low) < 0 else 0.0, top - 1).computed()
