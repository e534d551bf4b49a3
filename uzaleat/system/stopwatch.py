"""A clock that stands still while the process is suspended, as by Ctrl-Z, or a paused container or virtual machine."""

import threading
import time
from typing import Self

BEAT_SECONDS = 0.1
SUSPENDED_SECONDS = 1.0  # a shorter pause may be only a busy machine


class Stopwatch:
    """A thread reads the clock many times a second. A long gap in which no thread used the CPU is a suspension."""

    def __init__(self, began: float) -> None:
        """`began` is a reading of `time.monotonic`, at which this one read 0."""
        self._zero, self._wall, self._cpu = began, time.monotonic(), time.process_time()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join()

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            self.seconds()

    def seconds(self) -> float:
        with self._lock:
            wall, cpu = time.monotonic(), time.process_time()
            if (idle := wall - self._wall - (cpu - self._cpu)) > SUSPENDED_SECONDS:
                self._zero += idle
            self._wall, self._cpu = wall, cpu
            return wall - self._zero
