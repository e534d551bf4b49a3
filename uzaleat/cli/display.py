"""Shows a run's progress on standard error: a live curve and bar in a terminal, and a line now and then in a log."""

import contextlib
import sys
import time
from typing import TYPE_CHECKING, Self

from uzaleat.cli.curve import LINES, Curve
from uzaleat.cli.terminal import complain, tell
from uzaleat.monitor import Monitor, Progress
from uzaleat.options import clock
from uzaleat.untrusted import visible

if TYPE_CHECKING:
    from rich.console import Console
    from rich.live import Live

REDRAW_SECONDS = 0.2
LOG_SECONDS = 5
BAR_WIDTH = 20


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
        if self._is_due() or (progress.info and progress.done == 1):  # a short run still shows what its plugin says
            parts = [
                f"step {progress.step:,}",
                f"loss {progress.loss:.3f}" + (f" (val {progress.val_loss:.3f})" if progress.val_loss else ""),
                f"{progress.tokens_per_s:,.0f} tokens/s",
                f"{clock(progress.seconds_left)} left",
                progress.info,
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
