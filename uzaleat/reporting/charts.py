"""Lays out a line chart: its axes, and where each point lies. The template draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 62, 22, 10, 44  # margins
TICK_SPACING = 70, 36  # across and up, at the least


class Series(NamedTuple):
    label: str
    points: Sequence[tuple[float, float]]
    colour: int
    manner: str = "line"  # or "faint", or "marked"


class Axis:
    """A linear axis that ends at round numbers, with its ticks and labels."""

    def __init__(self, low: float, high: float, start: int, end: int, spacing: int) -> None:
        least = max(high - low, 1e-3 * abs(high), 1e-9) / (abs(end - start) // spacing)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * size for size in (1, 2, 5, 10, 20) if power * size >= least)
        first = math.floor(low / step)
        last = max(first + 1, math.ceil(high / step))
        self._low, self._start, self._scale = first * step, start, (end - start) / ((last - first) * step)
        digits = max(0, -math.floor(math.log10(step)))
        self.ticks = [(self.place(n * step), f"{n * step:,.{digits}f}") for n in range(first, last + 1)]

    def place(self, value: float) -> float:
        return round(self._start + (value - self._low) * self._scale, 1)


@dataclass
class Chart:
    title: str
    x_title: str
    series: Sequence[Series]
    size: tuple[int, int] = 460, 230
    opening: float | None = None  # the share of each series that may leave by the top; None starts the axis at 0
    borders: Sequence[float] = ()  # where the second and later runs begin

    def __post_init__(self) -> None:
        self.series = [series for series in self.series if series.points]
        (width, height), skipped = self.size, self.opening or 0
        values = [y for series in self.series for _, y in series.points[int(skipped * len(series.points)) :]] or [0]
        longest = max((x for series in self.series for x, _ in series.points), default=1)
        low = min(values) if self.opening else min(0, *values)
        self.x = Axis(0, longest, LEFT, width - RIGHT, TICK_SPACING[0])
        self.y = Axis(low, max(values), height - BOTTOM, TOP, TICK_SPACING[1])
        self.frame = LEFT, TOP, width - RIGHT, height - BOTTOM

    def places(self, series: Series) -> list[tuple[float, float]]:
        return [(self.x.place(x), self.y.place(y)) for x, y in series.points]
