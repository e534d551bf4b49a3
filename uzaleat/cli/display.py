"""Shows a run's progress on standard error: a live curve and bar in a terminal, and a line now and then in a log."""

import contextlib
import math
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Self

from uzaleat.cli.terminal import complain, tell
from uzaleat.monitor import Monitor, Progress
from uzaleat.options import clock
from uzaleat.untrusted import visible

Point = tuple[float, float]  # the share of the run that is done, and a loss

LINES, MAX_COLUMNS, LABEL = 6, 64, 8
MAX_POINTS = 1024
OPENING = 0.04  # of the points; the first fall would flatten all the rest
LEAP = 0.25  # of the run in one step, by which an open-ended one has found its end
BRAILLE, DOTS = 0x2800, ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # a cell has 2 x 4

if TYPE_CHECKING:
    from rich.console import Console
    from rich.live import Live

REDRAW_SECONDS = 0.2
LOG_SECONDS = 5
BAR_WIDTH = 20


class Curve:
    """A run's loss, plotted as a few lines of text."""

    def __init__(self) -> None:
        self.losses: list[Point] = []
        self._validations: list[Point] = []

    def add(self, done: float, loss: float, val_loss: float | None) -> None:
        if len(self.losses) > 2 / LEAP and done - (reached := self.losses[-1][0]) > LEAP:
            for points in self.losses, self._validations:
                points[:] = [(x * done / reached, y) for x, y in points]
        if not self.losses or done - self.losses[-1][0] >= 1 / MAX_POINTS or done == 1:
            self.losses.append((done, loss))
        if val_loss is not None and (not self._validations or val_loss != self._validations[-1][1]):
            self._validations.append((done, val_loss))

    def lines(self, width: int, plain: bool = False) -> list[str]:
        """The whole run lies across, so the curve grows to the right. An `o` is a validation. `plain` is in ASCII."""
        columns = min(width - LABEL - 1, MAX_COLUMNS)
        shown = [loss for _, loss in (*self.losses[int(OPENING * len(self.losses)) :], *self._validations)]
        if len(self.losses) < 2 or columns < LINES or (low := min(shown)) == (high := max(shown)):
            return []

        def dot(done: float, loss: float) -> tuple[int, int]:
            return round(done * (2 * columns - 1)), round((high - loss) / (high - low) * (4 * LINES - 1))

        cells = [[0] * columns for _ in range(LINES)]
        for x, y in _joined([dot(done, min(loss, high + (high - low) / LINES)) for done, loss in self.losses]):
            if 0 <= y < 4 * LINES:
                cells[y // 4][x // 2] |= DOTS[x % 2][y % 4]
        rows = [[" " if not dots else "." if plain else chr(BRAILLE + dots) for dots in row] for row in cells]
        for x, y in (dot(*point) for point in self._validations):
            rows[y // 4][x // 2] = "o"
        labels, axis = [f"{high:.3f}", *[""] * (LINES - 2), f"{low:.3f}"], "|" if plain else "\u2502"
        return [
            f"{label:>{LABEL - 1}.{LABEL - 1}} {axis}{''.join(row)}" for label, row in zip(labels, rows, strict=True)
        ]


def _joined(dots: Sequence[tuple[int, int]]) -> set[tuple[int, int]]:
    """The dots, and those on the straight line from each to the next."""
    joined = set(dots)
    for (x, y), (next_x, next_y) in pairwise(dots):
        steps = math.ceil(math.hypot(next_x - x, next_y - y))
        joined |= {(x + round((next_x - x) * i / steps), y + round((next_y - y) * i / steps)) for i in range(steps)}
    return joined


class Display(Monitor):
    def __init__(self) -> None:
        self._live: Live | None = None
        self._curve = Curve()
        self._console: Console | None = None
        self._shown_at = time.monotonic()  # quick work goes unmentioned

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._clear()
        if self._console:  # the curve stays on the screen
            for line in self._curve_for(self._console):
                tell(line.rstrip())

    def note(self, text: str) -> None:
        self._clear()
        tell(text)

    def warning(self, text: str) -> None:
        self._clear()
        complain("warning", text)

    def sample(self, step: int, prompt: str, text: str) -> None:
        self.note(f"Sample at step {step:,}:\n" + "\n".join(f"  | {line}" for line in (prompt + text).split("\n")))

    def preparing(self, stage: str, done: float) -> None:
        if self._is_due():
            self._show(done, stage)

    def progress(self, progress: Progress) -> None:
        self._curve.add(progress.done, progress.loss, progress.val_loss)
        said = [progress.info, *(f"{name} {value:.4g}" for name, value in progress.metrics.items())]
        if self._is_due() or (any(said) and progress.done == 1):  # a short run still shows what its model says
            parts = [
                f"step {progress.step:,}",
                f"loss {progress.loss:.3f}" + (f" (val {progress.val_loss:.3f})" if progress.val_loss else ""),
                f"{progress.tokens_per_s:,.0f} tokens/s",
                f"{clock(progress.seconds_left)} left",
                *said,
            ]
            self._show(progress.done, "  ".join(filter(None, parts)))

    def _is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= (REDRAW_SECONDS if sys.stderr.isatty() else LOG_SECONDS)

    def _show(self, done: float, text: str) -> None:
        self._shown_at = time.monotonic()
        text = f"{done:4.0%}  {text}"
        if sys.stderr.isatty():
            with contextlib.suppress(OSError):  # the run outlives its terminal
                self._draw(done, text)
        else:
            tell(text)

    def _draw(self, done: float, text: str) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        console = self._console = self._console or Console(stderr=True)
        if self._live is None:
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,  # in some versions of rich, the stand-in is never a terminal
            )
            self._live.start()
        width = max(4, min(BAR_WIDTH, console.width - len(text) - 2))
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(1, done, width), Text(visible(text)))
        self._live.update(Group(*map(Text, self._curve_for(console)), line), refresh=True)

    def _curve_for(self, console: "Console") -> list[str]:
        has_room = console.height >= 2 * LINES and not console.is_dumb_terminal
        return self._curve.lines(console.width, plain=console.options.ascii_only) if has_room else []

    def _clear(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()
            self._live = None
