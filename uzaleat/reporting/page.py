"""Writes the report. It lays out the charts, and the template draws them."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import jinja2

from uzaleat.errors import OptionError
from uzaleat.interop.outputs import Format, writing_output
from uzaleat.options import DEFAULT_MODEL, DEFAULT_REPORT, FilePath, clock
from uzaleat.reporting.history import History, Reading
from uzaleat.training.commands import repeat_commands
from uzaleat.untrusted import visible

LEFT, RIGHT, TOP, BOTTOM = 62, 22, 10, 44  # margins
TICK_SPACING = 70, 36  # across and up, at the least

FORMAT = Format("report", "a report")
MAX_MODELS = 8  # as many as the template has colours
WIDE = 940, 380
OPENING = 0.04  # the first fall of the loss would flatten all the rest
UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}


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
        low = min(0, *values) if self.opening is None else min(values)
        self.x = Axis(0, longest, LEFT, width - RIGHT, TICK_SPACING[0])
        self.y = Axis(low, max(values), height - BOTTOM, TOP, TICK_SPACING[1])
        self.frame = LEFT, TOP, width - RIGHT, height - BOTTOM

    def places(self, series: Series) -> list[tuple[float, float]]:
        return [(self.x.place(x), self.y.place(y)) for x, y in series.points]


def _charts(histories: Sequence[History]) -> list[Chart]:
    """One model is shown by its steps. Several are by their time, since their steps and tokens differ."""
    longest, alone = max(history.seconds for history in histories), len(histories) == 1
    unit = next((name for name, seconds in UNITS.items() if longest >= 3 * seconds), "seconds")
    x_title = "Steps" if alone else unit.capitalize()

    def series(label: str, readings: Sequence[Reading], colour: int, manner: str = "line") -> Series:
        points = [(one.step if alone else one.seconds / UNITS[unit], one.value) for one in readings]
        return Series(label, points, colour, manner)

    def losses(colour: int, history: History) -> list[Series]:
        name, is_faint = f"{history.name}: " * (not alone), history.validation and not alone
        return [
            series(f"{name}training", history.training, colour, "faint" if is_faint else "line"),
            series(f"{name}held out", history.validation, colour + alone, "marked"),
        ]

    numbered = list(enumerate(histories))
    borders = list(accumulate(run.step for run in histories[0].runs[:-1])) if alone else []
    charts = [
        Chart(title, x_title, lines, WIDE, OPENING, borders)
        for title, in_bits in (("Loss, in bits per byte", True), ("Loss, in nats", False))
        if (lines := [line for n, history in numbered if history.in_bits == in_bits for line in losses(n, history)])
    ]
    return [
        *charts,
        Chart("Speed, in tokens a second", x_title, [series(one.name, one.speed, n) for n, one in numbered]),
        Chart("Peak memory, in MiB", x_title, [series(one.name, one.memory, n) for n, one in numbered]),
        *(
            Chart(name, x_title, [series(one.name, one.metrics.get(name, []), n) for n, one in numbered], opening=0)
            for name in dict.fromkeys(name for history in histories for name in history.metrics)
        ),
    ]


def _page(histories: Sequence[History], stamp: str) -> str:
    """It names no folder, so models of one name are numbered."""
    names = Counter(history.name for history in histories)
    for number, history in enumerate(histories, 1):
        history.name += f" ({number})" * (names[history.name] > 1)
    runs = [run for history in histories for run in history.runs]
    commands = iter(repeat_commands(runs, histories[0].path))
    jinja = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {"clock": clock, "whole": "{:,.0f}".format}
    template = jinja.from_string((files("uzaleat.reporting") / "report.html").read_text("utf-8"))
    return visible(template.render(histories=histories, charts=_charts(histories), commands=commands, stamp=stamp))


def report(models: FilePath | Sequence[FilePath] = DEFAULT_MODEL, *, out: FilePath = DEFAULT_REPORT) -> Path:
    """Writes one HTML page that needs no other file, and returns its path. It runs none of the models' code."""
    paths = list(dict.fromkeys(map(Path, [models] if isinstance(models, str | os.PathLike) else models)))
    if not 0 < len(paths) <= MAX_MODELS:
        raise OptionError(f"a report shows from 1 to {MAX_MODELS} models, not {len(paths)}")
    out = Path(out, DEFAULT_REPORT) if Path(out).is_dir() else Path(out)
    histories = [History.of(path) for path in paths]
    with writing_output(out, FORMAT, (history.header.identity for history in histories)) as draft:
        draft.path.write_text(_page(histories, draft.stamp), "utf-8")
    return out
