"""Files from the Hugging Face hub, each fetched into its cache when it is first needed."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self, TypeVar

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from uzaleat.errors import UzaleatError
from uzaleat.interop.hf.repository import Repository
from uzaleat.monitor import Monitor

ANSWER_SECONDS = 10
ANNOUNCED_BYTES = 10**7
BUSY_STATUSES = 408, 429, 500, 502, 503, 504
BACKOFF_SECONDS = 1, 2, 4, 8, 16  # before each retry of a request, unless the hub asks for longer
MAX_WAIT_SECONDS = 330  # for all of a model's requests; the hub counts them in windows of five minutes

Result = TypeVar("Result")


class _BusyError(Exception):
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
        raise _BusyError(response.status_code, _asked_seconds(response.headers))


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


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _reason(error.__cause__)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if status := _status(error):
        return f"it answered with status {status}"
    return getattr(error, "strerror", None) or str(error).partition("\n")[0][:200] or type(error).__name__


def _progress_bar(stage: str, monitor: Monitor) -> Any:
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


class Hub(Repository):
    """A repository on the hub. All its files come from one commit: the newest, or offline the one in the cache."""

    def __init__(self, name: str, monitor: Monitor) -> None:
        self.title, self._monitor = name, monitor
        self._revision = "main"
        self._unreachable: str | None = None  # the reason
        self._waited = 0.0
        try:
            with suppress(errors.EntryNotFoundError):  # the repository is there, and may be an adapter's
                self._ask("config.json")  # which, unlike a download, fails at once with no network
        except Exception as error:  # each version of the client lets those of its HTTP library through
            self._unreachable = _reason(error)
            if not self.file("config.json"):
                raise self._refusal(error) from error
            monitor.note(f"Using {name} as it is in the cache, since the hub did not give it: {self._unreachable}")
        if config := self.file("config.json"):
            self._revision = config.parent.name

    def _refusal(self, error: Exception) -> UzaleatError:
        name = self.title
        if isinstance(error, errors.GatedRepoError):
            return UzaleatError(
                f"{name} is gated; accept its terms on its page at the hub, then run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.HFValidationError):
            return UzaleatError(f"{name} is no folder here, and no model's name, such as openai-community/gpt2")
        if isinstance(error, _BusyError):
            return UzaleatError(
                f"{name} is no folder here, and the Hugging Face hub is busy ({error}); try again later"
            )
        if _status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            return UzaleatError(
                f"{name} is no folder here, and the Hugging Face hub offers no model of that name; check the spelling, "
                "or if it is private, run `hf auth login` or set HF_TOKEN"
            )
        return UzaleatError(
            f"{name} is no folder here, and the Hugging Face hub cannot be reached ({self._unreachable}); "
            "check the network, or name a folder with the model's files"
        )

    def _retrying(self, request: Callable[[], Result]) -> Result:
        backoffs = iter(BACKOFF_SECONDS)
        while True:
            try:
                with _plain_client():
                    return request()
            except _BusyError as busy:
                seconds = max(next(backoffs, math.inf), busy.seconds)
                if self._waited + seconds > MAX_WAIT_SECONDS:
                    raise
                self._monitor.note(f"The hub is busy ({busy}). Trying again in {seconds:,.0f} s.")
                self._waited += seconds
                time.sleep(seconds)

    def _ask(self, name: str) -> None:
        url = hf_hub_url(self.title, name, revision=self._revision)
        self._retrying(lambda: get_hf_file_metadata(url, timeout=ANSWER_SECONDS))

    def _cached(self, name: str) -> object:
        """A path, a mark that the file does not exist, or None if the cache does not know."""
        try:
            return try_to_load_from_cache(self.title, name, revision=self._revision)
        except ValueError:  # no valid name
            return None

    def file(self, name: str) -> Path | None:
        if self._unreachable or (self._revision != "main" and self._cached(name)):
            return Path(path) if isinstance(path := self._cached(name), str) else None
        bar = _progress_bar(f"Downloading {self.title_of(name)}", self._monitor)
        try:
            return Path(
                self._retrying(lambda: hf_hub_download(self.title, name, revision=self._revision, tqdm_class=bar))
            )
        except Exception as error:
            self._require_absent(name, error)
            return None

    def has(self, name: str) -> bool:
        if self._unreachable or self._cached(name):
            return super().has(name)
        try:
            self._ask(name)
        except Exception as error:
            self._require_absent(name, error)
            return False
        return True

    def _require_absent(self, name: str, error: Exception) -> None:
        if HTTPStatus.NOT_FOUND not in (_status(error), _status(error.__cause__ or error)):
            raise UzaleatError(
                f"the download of {self.title_of(name)} broke off ({_reason(error)}); give the same command again"
                + " later" * isinstance(error, _BusyError)
            ) from error

    def lacks(self, what: str, advice: str = "") -> UzaleatError:
        if not self._unreachable:
            return super().lacks(what, advice)
        return UzaleatError(
            f"the cache has no {what} of {self.title}, and the Hugging Face hub cannot be reached "
            f"({self._unreachable}); check the network"
        )
