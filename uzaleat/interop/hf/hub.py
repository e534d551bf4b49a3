"""Files from the Hugging Face hub, each fetched into its cache when it is first needed."""

from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from uzaleat.errors import UzaleatError
from uzaleat.hub import ANSWER_SECONDS, BusyError, Retries, progress_bar, reason_of, status_of
from uzaleat.interop.hf.repository import Repository
from uzaleat.monitor import Monitor


class Hub(Repository):
    """A repository on the hub. All its files come from one commit: the newest, or offline the one in the cache."""

    def __init__(self, name: str, monitor: Monitor) -> None:
        self.title, self._monitor = name, monitor
        parts = name.split("/", 2)
        self._id, self.single = "/".join(parts[:2]), parts[2] if len(parts) > 2 else None
        self.revision, first = "main", self.single or "config.json"
        self.unreachable: str | None = None  # the reason
        self._retrying = Retries(monitor)
        try:
            with suppress(errors.EntryNotFoundError):  # the repository is there, and may be an adapter's
                self._ask(first)  # which, unlike a download, fails at once with no network
        except Exception as error:  # each version of the client lets those of its HTTP library through
            self.unreachable = reason_of(error)
            if not (self.file(first) or any(name.endswith(".gguf") for name in self._cached_names())):
                raise self._refusal(error) from error
            monitor.note(f"Using {name} as it is in the cache, since the hub did not give it: {self.unreachable}")
        if path := self.file(first):
            self.revision = path.parents[first.count("/")].name

    def names(self) -> list[str]:
        if not self.unreachable:
            with suppress(Exception):  # a mirror may not list them
                ask = partial(HfApi().model_info, self._id, revision=self.revision, timeout=ANSWER_SECONDS)
                return [file.rfilename for file in self._retrying(ask).siblings or []]
        return self._cached_names()

    def _cached_names(self) -> list[str]:
        """Those of the commit that was fetched last."""
        folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *self._id.split("/")]))
        with suppress(OSError, ValueError):
            snapshot = folder / "snapshots" / (folder / "refs" / "main").read_text().strip()
            return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
        return []

    def _refusal(self, error: Exception) -> UzaleatError:
        name = self._id
        if isinstance(error, errors.GatedRepoError):
            return UzaleatError(
                f"{name} is gated; accept its terms on its page at the hub, then run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.HFValidationError):
            return UzaleatError(f"{name} is no folder here, and no model's name, such as openai-community/gpt2")
        if isinstance(error, BusyError):
            return UzaleatError(
                f"{name} is no folder here, and the Hugging Face hub is busy ({error}); try again later"
            )
        if status_of(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            return UzaleatError(
                f"{name} is no folder here, and the Hugging Face hub offers no model of that name; check the spelling, "
                "or if it is private, run `hf auth login` or set HF_TOKEN"
            )
        return UzaleatError(
            f"{name} is no folder here, and the Hugging Face hub cannot be reached ({self.unreachable}); "
            "check the network, or name a folder with the model's files"
        )

    def _ask(self, name: str) -> None:
        url = hf_hub_url(self._id, name, revision=self.revision)
        self._retrying(lambda: get_hf_file_metadata(url, timeout=ANSWER_SECONDS))

    def _cached(self, name: str) -> object:
        """A path, a mark that the file does not exist, or None if the cache does not know."""
        try:
            return try_to_load_from_cache(self._id, name, revision=self.revision)
        except ValueError:  # no valid name
            return None

    def file(self, name: str) -> Path | None:
        if self.unreachable or (self.revision != "main" and self._cached(name)):
            return Path(path) if isinstance(path := self._cached(name), str) else None
        bar = progress_bar(f"Downloading {self.title_of(name)}", self._monitor)
        try:
            path = Path(self._retrying(lambda: hf_hub_download(self._id, name, revision=self.revision, tqdm_class=bar)))
        except Exception as error:
            self._require_absent(name, error)
            return None
        self.revision = path.parents[name.count("/")].name
        return path

    def has(self, name: str) -> bool:
        if self.unreachable or self._cached(name):
            return super().has(name)
        try:
            self._ask(name)
        except Exception as error:
            self._require_absent(name, error)
            return False
        return True

    def _require_absent(self, name: str, error: Exception) -> None:
        if HTTPStatus.NOT_FOUND not in (status_of(error), status_of(error.__cause__ or error)):
            raise UzaleatError(
                f"the download of {self.title_of(name)} broke off ({reason_of(error)}); give the same command again"
                + " later" * isinstance(error, BusyError)
            ) from error

    def lacks(self, what: str, advice: str = "") -> UzaleatError:
        if not self.unreachable:
            return super().lacks(what, advice)
        return UzaleatError(
            f"the cache has no {what} of {self.title}, and the Hugging Face hub cannot be reached "
            f"({self.unreachable}); check the network"
        )
