"""Lets a training step finish before Ctrl-C, SIGTERM or a closed terminal takes effect."""

import contextlib
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self


class DeferredSignals:
    """Notes the first signal in `received`. A second one meets the usual handlers.

    SIGHUP never counts as the second, since a terminal that closes may send it twice. Under nohup it stays ignored.
    """

    def __init__(self, acknowledge: Callable[[], None]) -> None:
        self._acknowledge = acknowledge

    def __enter__(self) -> Self:
        self.received: int | None = None
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        hears = threading.current_thread() is threading.main_thread()
        self._usual = {number: signal.signal(number, self._note) for number in numbers if hears}
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        for other, handler in self._usual.items():
            signal.signal(other, signal.SIG_IGN if other == signal.SIGHUP else handler)
        with contextlib.suppress(RuntimeError):  # the signal may have come in the midst of printing
            self._acknowledge()

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)
