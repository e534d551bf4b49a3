"""Data sets on the Hugging Face hub, named as `hf://datasets/OWNER/NAME@REVISION/PATH`, fetched into its cache."""

import hashlib
import json
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi, errors, hf_hub_download, metadata_load, try_to_load_from_cache

from uzaleat.data.finding.hub_splits import Layout
from uzaleat.errors import UzaleatError
from uzaleat.hub import ANSWER_SECONDS, BusyError, Retries, progress_bar, reason_of, status_of
from uzaleat.monitor import Monitor
from uzaleat.system.cache import CacheFile

CARD = "README.md"
CONVERTED = "refs/convert/parquet"  # the hub's own copy, with a folder for each config and no README

_NOT_OFFERED = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND
_PATH = re.compile(
    r"(?P<title>hf://datasets/(?P<name>[\w.-]+(?:/[\w.-]+)?)(?:@(?P<revision>refs/(?:convert|pr)/[\w.-]+|[^/]+))?)"
    r"(?:/(?P<path>.*))?"
)


def fetch(text: str, monitor: Monitor) -> list[Path]:
    """The local copies of the files that the path means. All are of one commit: the newest, or offline the last had."""
    if not (parts := _PATH.fullmatch(text)):
        raise UzaleatError(f"{text} is no data set's path, such as hf://datasets/OWNER/NAME")
    revision = unquote(parts["revision"] or "main")
    dataset = _Dataset(parts["title"], parts["name"], revision, monitor)
    # The hub's cache does not say whether the files in it are all of a split, so their list is kept in ours.
    record = CacheFile(f"hub/{hashlib.sha256(text.encode()).hexdigest()[:32]}")
    try:
        commit, names = dataset.listing()
    except Exception as error:  # each version of the client lets those of its HTTP library through
        commit, names = json.loads(record.read() or b'["", []]')
        if not names or None in (files := [dataset.cached(commit, name) for name in names]):
            raise dataset.refusal(error) from error
        monitor.note(f"Using {text} as it is in the cache, since the hub did not give it: {reason_of(error)}")
        return list(filter(None, files))
    if revision == CONVERTED:
        folders = sorted({name.partition("/")[0] for name in names if "/" in name})
        configs: Any = [{"config_name": folder, "data_dir": folder} for folder in folders]
    else:
        configs = _configs(dataset.file(commit, CARD)) if CARD in names else None
    layout = Layout(parts["title"], names, configs)
    chosen = layout.files((parts["path"] or "").strip("/"))
    for warning in layout.warnings:
        monitor.warning(warning)
    fetched = [dataset.file(commit, name) for name in chosen]
    record.write(json.dumps([commit, chosen]).encode())
    return fetched


def _configs(card: Path) -> Any:
    try:
        return (metadata_load(card) or {}).get("configs")
    except Exception:  # of its YAML parser
        return [None]  # which is no valid config


class _Dataset:
    def __init__(self, title: str, name: str, revision: str, monitor: Monitor) -> None:
        self._title, self._name, self._revision = title, name, revision
        self._monitor, self._retrying = monitor, Retries(monitor)

    def listing(self) -> tuple[str, list[str]]:
        """The revision's commit, and the names of its files."""
        about = self._retrying(
            lambda: HfApi().dataset_info(self._name, revision=self._revision, timeout=ANSWER_SECONDS)
        )
        return str(about.sha), [file.rfilename for file in about.siblings or ()]

    def cached(self, commit: str, name: str) -> Path | None:
        path = try_to_load_from_cache(self._name, name, revision=commit, repo_type="dataset")
        return Path(path) if isinstance(path, str) else None

    def file(self, commit: str, name: str) -> Path:
        bar = progress_bar(f"Downloading {self._name}/{name}", self._monitor)
        try:
            return Path(
                self._retrying(
                    lambda: hf_hub_download(self._name, name, revision=commit, repo_type="dataset", tqdm_class=bar)
                )
            )
        except Exception as error:
            if isinstance(error, errors.GatedRepoError | BusyError):
                raise self.refusal(error) from error
            raise UzaleatError(
                f"{self._title}: the download of {name} broke off ({reason_of(error)}); give the same command again"
            ) from error

    def refusal(self, error: Exception) -> UzaleatError:
        log_in = "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            why = f"it is gated; accept its terms on its page at the hub, then {log_in}"
        elif isinstance(error, errors.RevisionNotFoundError):
            why = f"it has no branch, tag or commit called {self._revision}"
        elif isinstance(error, BusyError):
            why = f"the Hugging Face hub is busy ({error}); try again later"
        elif isinstance(error, errors.HFValidationError) or status_of(error) in _NOT_OFFERED:
            why = f"the hub offers no data set of that name; check the spelling, or if it is private, {log_in}"
        else:
            why = f"it is not in the cache, and the hub cannot be reached ({reason_of(error)}); check the network"
        return UzaleatError(f"{self._title}: {why}")
