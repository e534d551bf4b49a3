"""Files from the Hugging Face hub, each fetched into its cache when it is first needed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from uzaleat.errors import UzaleatError
from uzaleat.interop.repository import Repository
from uzaleat.monitor import Monitor

ANSWER_SECONDS = 10
ANNOUNCED_BYTES = 10**7


@contextmanager
def _plain_client() -> Iterator[None]:
    """The client prints its retries, and its Xet transfers hold much of a file in memory."""
    logger = logging.getLogger("huggingface_hub")
    before = logger.level, constants.HF_HUB_DISABLE_XET
    logger.setLevel(logging.CRITICAL)
    constants.HF_HUB_DISABLE_XET = True
    try:
        yield
    finally:
        logger.setLevel(before[0])
        constants.HF_HUB_DISABLE_XET = before[1]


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
    """All its files come from one commit: the newest, or with no network the one in the cache."""

    def __init__(self, name: str, monitor: Monitor) -> None:
        self.title, self._monitor = name, monitor
        self._revision = "main"
        self._unreachable: str | None = None  # the reason
        try:
            self._ask("config.json")  # which, unlike a download, fails at once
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
        if isinstance(error, errors.EntryNotFoundError):
            return self.lacks("config.json", "only checkpoints in the layout of transformers can be imported")
        if _status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            return UzaleatError(
                f"{name} is no folder here, and the Hugging Face hub offers no model of that name; check the spelling, "
                "or if it is private, run `hf auth login` or set HF_TOKEN"
            )
        return UzaleatError(
            f"{name} is no folder here, and the Hugging Face hub cannot be reached ({self._unreachable}); "
            "check the network, or name a folder with the model's files"
        )

    def _ask(self, name: str) -> None:
        with _plain_client():
            get_hf_file_metadata(hf_hub_url(self.title, name, revision=self._revision), timeout=ANSWER_SECONDS)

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
            with _plain_client():
                return Path(hf_hub_download(self.title, name, revision=self._revision, tqdm_class=bar))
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
            ) from error

    def lacks(self, what: str, advice: str = "") -> UzaleatError:
        if not self._unreachable:
            return super().lacks(what, advice)
        return UzaleatError(
            f"the cache has no {what} of {self.title}, and the Hugging Face hub cannot be reached "
            f"({self._unreachable}); check the network"
        )
