"""Lets a training step finish before Ctrl-C, SIGTERM or a closed terminal takes effect."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Self

MIN_GRACE_SECONDS = 5


class DeferredSignals:
    """Notes the first signal in `received`. A second one meets the usual handlers.

    A step may never end, so the signal comes again by itself when the wait is as long as the work that it would save.
    SIGHUP never counts as the second, since a terminal that closes may send it twice. Under nohup it stays ignored.
    """

    def __init__(self, acknowledge: Callable[[], None], has_deadline: bool = True) -> None:
        self._acknowledge, self._has_deadline = acknowledge, has_deadline

    def __enter__(self) -> Self:
        self.received: int | None = None
        self._began = time.monotonic()
        self._deadline: threading.Timer | None = None
        self._is_overdue = False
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
        if self._has_deadline:
            grace = max(MIN_GRACE_SECONDS, time.monotonic() - self._began)
            self._deadline = threading.Timer(grace, self._repeat, [number, threading.get_ident()])
            self._deadline.start()
        with contextlib.suppress(RuntimeError):  # the signal may have come in the midst of printing
            self._acknowledge()

    def _repeat(self, number: int, thread: int) -> None:
        self._is_overdue = True
        signal.pthread_kill(thread, signal.SIGTERM if number == signal.SIGHUP else number)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_overdue and error:
            error.add_note("The step did not end in time, so nothing more was saved.")
        if self._deadline:
            self._deadline.cancel()
        for number, handler in self._usual.items():
            signal.signal(number, handler)
