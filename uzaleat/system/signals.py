"""Ctrl-C, SIGTERM and a closed terminal: when they take effect, and how the process then exits."""

import contextlib
import contextvars
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, Self, TypeVar

from uzaleat.errors import Interrupted

Result = TypeVar("Result")

MIN_GRACE_SECONDS = 5
BROKEN_PIPE_STATUS = 128 + signal.SIGPIPE
THREAD_NAME = "uzaleat-native-call"


def _terminating_signals() -> list[int]:
    """SIGTERM, and SIGHUP unless it is ignored, as it is under nohup."""
    return [signal.SIGTERM] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGTERM, signal.SIGHUP]


def raise_on_termination() -> None:
    """Has SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that drafts are cleared and plugins cleaned up."""

    def terminate(number: int, frame: object) -> NoReturn:
        raise Interrupted(number)

    for number in _terminating_signals():
        signal.signal(number, terminate)


def call_interruptibly(function: Callable[[], Result]) -> Result:
    """Runs a long native call on another thread, since it would hold up signal handlers. Ctrl-C leaves it running."""
    results: list[Result] = []
    errors: list[BaseException] = []
    finished = threading.Event()

    def call() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        finished.set()

    threading.Thread(target=contextvars.copy_context().run, args=[call], name=THREAD_NAME, daemon=True).start()
    while not finished.wait(0.1):  # a signal that reaches another thread does not end the wait
        pass
    if errors:
        raise errors.pop()
    return results.pop()


def exit_after(stop: KeyboardInterrupt) -> NoReturn:
    """Exits with the shell's status for that signal."""
    status = 128 + getattr(stop, "signal", signal.SIGINT)
    if any(thread.name == THREAD_NAME for thread in threading.enumerate()):  # sys.exit would free that call's memory
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


class DeferredSignals:
    """Lets a training step finish: the first signal is only noted in `received`. A second meets the usual handlers.

    A step may never end, so the signal comes again by itself when the wait is as long as the work that it would save.
    SIGHUP never counts as the second, since a terminal that closes may send it twice.
    """

    def __init__(self, acknowledge: Callable[[], None], has_deadline: bool = True) -> None:
        self._acknowledge, self._has_deadline = acknowledge, has_deadline

    def __enter__(self) -> Self:
        self.received: int | None = None
        self._began = time.monotonic()
        self._deadline: threading.Timer | None = None
        self._is_overdue = False
        numbers = [signal.SIGINT, *_terminating_signals()]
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
