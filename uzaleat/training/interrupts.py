"""Lets a training step finish before Ctrl-C or SIGTERM takes effect."""

import signal
import threading
from types import FrameType
from typing import Self


class DeferredSignals:
    """Notes the first signal in `received`. A second one meets the usual handlers."""

    def __enter__(self) -> Self:
        self.received: int | None = None
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._usual = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        self.__exit__()

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)
