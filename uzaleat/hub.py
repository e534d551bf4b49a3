"""Requests to the Hugging Face hub, for models and data sets: retries, progress, and the reason for a failure."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self, TypeVar

from huggingface_hub import constants, errors, get_session

from uzaleat.monitor import Monitor

ANSWER_SECONDS = 10
ANNOUNCED_BYTES = 10**7
BUSY_STATUSES = 408, 429, 500, 502, 503, 504
BACKOFF_SECONDS = 1, 2, 4, 8, 16  # before each retry of a request, unless the hub asks for longer
MAX_WAIT_SECONDS = 330  # for all of a repository's requests; the hub counts them in windows of five minutes

Result = TypeVar("Result")


class BusyError(Exception):
    """An answer that is worth a retry."""

    def __init__(self, status: int, seconds: float) -> None:
        super().__init__(
            f"it answered with status {status}" + f", and asks for a wait of {seconds:,.0f} s" * (seconds >= 1)
        )
        self.seconds = seconds


def _asked_seconds(headers: Mapping[str, str]) -> float:
    """The wait that the hub asks for, in Retry-After (seconds or a date) or RateLimit; 0 if neither says."""
    if re.fullmatch("[0-9]+", retry_after := headers.get("Retry-After", "")):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    exhausted = re.search(r"\br=0; *t=([0-9]+)", headers.get("RateLimit", ""))
    return float(exhausted[1]) if exhausted else 0


def _raise_if_busy(response: Any) -> None:
    if response.status_code in BUSY_STATUSES:
        raise BusyError(response.status_code, _asked_seconds(response.headers))


@contextmanager
def _plain_client() -> Iterator[None]:
    """Turns off the hub client's logging, its Xet transfers, which hold much of a file in memory, and its retries.

    It would retry only some busy answers, and wait for those without a bound, so it gets to see none.
    """
    logger, hooks = logging.getLogger("huggingface_hub"), get_session().event_hooks["response"]
    before = logger.level, constants.HF_HUB_DISABLE_XET
    logger.setLevel(logging.CRITICAL)
    constants.HF_HUB_DISABLE_XET = True
    hooks.append(_raise_if_busy)
    try:
        yield
    finally:
        logger.setLevel(before[0])
        constants.HF_HUB_DISABLE_XET = before[1]
        hooks.remove(_raise_if_busy)


def status_of(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def reason_of(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return reason_of(error.__cause__)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if status := status_of(error):
        return f"it answered with status {status}"
    return getattr(error, "strerror", None) or str(error).partition("\n")[0][:200] or type(error).__name__


def progress_bar(stage: str, monitor: Monitor) -> Any:
    class Bar:
        def __init__(self, total: int | None = None, initial: int = 0, **looks: object) -> None:
            self.total, self.done = total or 0, initial
            if self.total >= ANNOUNCED_BYTES:
                monitor.note(f"{stage}, {self.total / 2**20:,.0f} MiB")

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *exception: object) -> None:
            pass

        def update(self, count: int) -> None:
            self.done += count
            monitor.preparing(stage, min(self.done / self.total, 1) if self.total else 0)

    return Bar


class Retries:
    """Makes one repository's requests, again if the hub is busy, within one bound on all the waits."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._waited = monitor, 0.0

    def __call__(self, request: Callable[[], Result]) -> Result:
        backoffs = iter(BACKOFF_SECONDS)
        while True:
            try:
                with _plain_client():
                    return request()
            except BusyError as busy:
                seconds = max(next(backoffs, math.inf), busy.seconds)
                if self._waited + seconds > MAX_WAIT_SECONDS:
                    raise
                self._monitor.note(f"The hub is busy ({busy}). Trying again in {seconds:,.0f} s.")
                self._waited += seconds
                time.sleep(seconds)
