"""Which files of a data set on the hub a path means, by the hub's conventions for configs and splits."""

import posixpath
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from uzaleat.data.finding.source_code import is_notice
from uzaleat.data.finding.splits import TRAIN, split_named
from uzaleat.data.readers.formats import format_of
from uzaleat.data.readers.rows import is_compressed
from uzaleat.errors import UzaleatError

MAX_LISTED = 20
DEFAULT = "default"
NO_SPLIT = "/"  # in place of a split's name, for the files that are in none

Splits = dict[str, list[str]]  # the files, or their patterns, by split

_METADATA = (
    "config.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "dummy_data.zip",
)


class Layout:
    """A data set's files, and the `configs` of its README's YAML. `title` is its path, for messages."""

    def __init__(self, title: str, files: list[str], configs: Any) -> None:
        self._title, self._all = title, files
        self.warnings: list[str] = []  # of what `files` has left out
        self._files = sorted(filter(_is_data, files))
        try:
            self._configs = {str(one.get("config_name", DEFAULT)): one for one in configs or [{}]}
            self._patterns = {name: _declared(config) for name, config in self._configs.items()}
        except (AttributeError, KeyError, TypeError):  # files can still be named
            self._configs, self._patterns = {}, {}

    def files(self, path: str) -> list[str]:
        """`path` is a file, a glob, CONFIG, CONFIG/SPLIT, a folder, SPLIT, or empty."""
        config, _, split = path.partition("/")
        if path in self._all:
            return [path]
        if not self._files:
            raise self._no_data()
        if not set(path).isdisjoint("*?["):
            if not (matches := self._matching([path])):
                raise self._error(f"no data file matches {path}; it has {_listing(self._files)}")
            return matches
        if config in self._configs and (not split or split in self._splits(config)):
            return self._split(self._splits(config), split, f"{config}/")
        if path and (inside := self._matching([f"{path}/"])):
            return self._split(_inferred(inside, f"{path}/"), "", "")
        return self._split(self._splits(self._default(path)), path, "")

    def _error(self, text: str) -> UzaleatError:
        return UzaleatError(f"{self._title}: {text}")

    def _no_data(self) -> UzaleatError:
        if any(name.endswith(".py") for name in self._all):
            return self._error(
                "it holds a loading script, which uzaLEAT does not run, and no data; "
                f"if the hub has converted it, name {self._title.partition('@')[0]}@refs/convert/parquet"
            )
        return self._error(f"it holds no files in a format that can be read, only {_listing(self._all) or 'nothing'}")

    def _default(self, path: str) -> str:
        if not self._configs:
            example = f"{self._title}/{self._files[0]}"
            raise self._error(f"the YAML in its README.md is not valid; name its files, as in {example}")
        marked = [name for name, config in self._configs.items() if config.get("default")]
        if names := marked or [name for name in self._configs if name == DEFAULT or len(self._configs) == 1]:
            return names[0]
        raise self._error(
            f"it has nothing called {path}, and " * bool(path)
            + f"it has several configs: {_listing(self._configs)}; "
            + f"name one, as in {self._title}/{next(iter(self._configs))}"
        )

    def _matching(self, patterns: list[str]) -> list[str]:
        spec = GitIgnoreSpec.from_lines("/" + pattern.removeprefix("./") for pattern in patterns)
        return [name for name in self._files if spec.match_file(name)]

    def _splits(self, config: str) -> Splits:
        if declared := self._patterns[config]:
            return {split: self._matching(patterns) for split, patterns in declared.items()}
        folder = f"{self._configs[config].get('data_dir') or ''}/".lstrip("./")
        return _inferred([name for name in self._files if name.startswith(folder)], folder)

    def _split(self, splits: Splits, asked: str, config: str) -> list[str]:
        strays = splits.pop(NO_SPLIT, [])
        usable = [split for split in splits if split_named(split) in (TRAIN, None)]
        if files := splits.get(asked or (usable[0] if len(usable) == len(splits) == 1 else TRAIN)):
            if strays and asked in ("", TRAIN):
                self.warnings.append(
                    f"{self._title}: left out, as they are in no split: {_listing(strays)}; "
                    f"name a file to read it, as in {self._title}/{strays[0]}"
                )
            return files
        lacking = f"no file, folder, config or split called {asked}" if asked else "no files in a train split"
        if not (others := [split for split in splits if splits[split]]):
            raise self._error(f"it has {lacking}; name one of its files: {_listing(self._files)}")
        best_first = [config + split for split in others if split in usable] + _in_one_format(strays)
        raise self._error(
            f"it has {lacking}; its splits are {_listing(others)}; name a split or a file, "
            f"as in {self._title}/{next(iter(best_first), config + others[0])}; its files are {_listing(self._files)}"
        )


def _is_data(name: str) -> bool:
    path = Path(name)
    is_hidden = any(part.startswith((".", "__")) for part in path.parts)
    is_readable = format_of(path)[0] not in (None, "archive")
    return is_readable and not (is_hidden or is_notice(path) or path.name in _METADATA)


def _declared(config: Any) -> Splits:
    """The patterns in a config's `data_files`: one, a list of them, or those of each split."""
    given = config.get("data_files") or {}
    if isinstance(given, list) and isinstance(given[0], dict):
        given = {entry["split"]: entry["path"] for entry in given}
    return {
        str(split): [posixpath.join(config.get("data_dir") or "", one) for one in _as_list(patterns)]
        for split, patterns in (given if isinstance(given, dict) else {TRAIN: given}).items()
    }


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _inferred(files: list[str], folder: str) -> Splits:
    """Splits by the words in the names of folders below `folder`, or else of files. With no such words, all is train.

    A split that is there in several formats is taken in one.
    """
    splits: Splits = {}
    for name in files:
        if split := split_named(name.removeprefix(folder)):
            splits.setdefault(split, []).append(name)
    splits = {split: _in_one_format(names) for split, names in (splits or {TRAIN: files}).items()}
    taken = {_stem(name) for names in splits.values() for name in names}
    return splits | {NO_SPLIT: [name for name in files if _stem(name) not in taken]}


def _stem(name: str) -> Path:
    """What a file has in common with its copies in other formats."""
    return Path(name).with_suffix("").with_suffix("") if is_compressed(Path(name)) else Path(name).with_suffix("")


def _in_one_format(files: list[str]) -> list[str]:
    formats = {name: str(format_of(Path(name))[0]) for name in files}
    counts = Counter(formats.values())
    best = max(counts, key=lambda one: (one in ("parquet", "json", "csv"), counts[one], one), default=None)
    return [name for name in files if formats[name] == best]


def _listing(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:MAX_LISTED]) + f" and {len(names) - MAX_LISTED:,} more" * (len(names) > MAX_LISTED)
