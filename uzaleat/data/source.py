"""Which files to read, and how. Files that uzaLEAT itself wrote are known by their content, and never become data."""

import functools
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uzaleat.config import HUB_PREFIX
from uzaleat.data.finding import source_code
from uzaleat.data.finding.folders import Contents, contents_of
from uzaleat.data.readers.formats import DataFile, format_of
from uzaleat.data.readers.rows import is_compressed
from uzaleat.data.schema.columns import Column, Format
from uzaleat.errors import UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.options import flag
from uzaleat.packs import Entry
from uzaleat.system.cache import cache_folder
from uzaleat.system.files import PRINTED_TO

HEAD_BYTES, TAIL_BYTES = 1 << 14, 1 << 8
MAX_NAMED = 3  # of the files that are left out for one reason

_COLUMN_FLAGS = {
    "text_key": ("text", Column),
    "input_key": ("prompt", Column),
    "output_key": ("answer", Column),
    "prompt_format": ("prompt", Format),
    "answer_format": ("answer", Format),
}
_CLASHES = (
    *(("text_key", name, "a record is plain text, or a prompt with its answer") for name in list(_COLUMN_FLAGS)[1:]),
    ("input_key", "prompt_format", "each gives the prompt"),
    ("output_key", "answer_format", "each gives the answer"),
)
_TOKENIZER_NAMES = ("tokenizer.json", "tokenizer.bin")
_FOLDER_NAMES = {  # beside the weights, in a Hugging Face folder
    *("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "model.safetensors.index.json"),
}
_MODEL = re.compile(
    rb'.{8}\{"__metadata__":|GGUF[\1-\3]\0\0\0|\{\s*"version":\s*"1\.0",\s*"truncation":',  # the last is a tokenizer
    re.DOTALL,
)
_CHATTER = rb"(?:(?:warning: |nohup: |[ \d]{3}%  )[^\n]*\n)*+"
_LOG_LINES = (
    rb"Data: [\d,]+ tokens, [\w, ]+ held out",
    rb"Trained +[\d,]+ steps in \d+:\d\d",
    rb"Peak memory +[\d,]+ MiB",
    rb"Perplexity  +[\d,.]+\r?\nBits per byte ",
    rb"Sizes +hidden \d+, layers \d+",
    rb"[^\n]+ \((?:text|json|csv|parquet|xls[xmb]?|ods|docx|pdf|epub|x?html?)\b[^\n]*\): [\d,]+ read, [\d,]+ skipped",
)
_JSON_OPENINGS = (
    *("steps tokens loss", "parameters peak_mb gpu_mb", "loss perplexity bits_per_byte", "records skipped files"),
    *("arch pack parameters", "arch parameters bytes", "tokens_per_s parameters peak_mb", "run step loss"),
)
_OUTPUTS = (
    _CHATTER + rb"(?:[^\n]*\n){0,5}?(?:" + b"|".join(_LOG_LINES) + b")",
    _CHATTER + rb"error:(?=(?s:.*)\s--[a-z]) [^\n]*\n(?:  [^\n]*\n)*+\Z",  # of a run that was refused
    rb"(?:(?:nohup: [^\n]*|warning: [^\n]*: skipped: [^\n]*|[ \d]{3}%  (?:reading|tokenizing|training the \w+))\n)+\Z",
    *(rb'\{"%b": [^,\n]*, "%b": [^,\n]*, "%b": ' % tuple(keys.encode().split()) for keys in _JSON_OPENINGS),
    rb"\s*<!doctype html>(?s:.{0,1000})(?:uzaleat:report:|--page: #fff; --ink: )",  # a report, stamped or not
)
_GENERATED = rb'"prompt_tokens_per_s": [^,]*, "tokens_per_s": [^,]*, "seed": [^,]*, "stopped": [^,]*\}\s*\Z'


@dataclass(frozen=True)
class Source:
    paths: tuple[str, ...]  # files, folders, globs and data sets on the hub
    text_key: str | None = None
    input_key: str | None = None
    output_key: str | None = None
    prompt_format: str | None = None
    answer_format: str | None = None
    speaker: str | None = None
    encoding: str | None = None
    strict: bool = False
    system: str | None = None  # for each dialogue that has none
    keys_are_hints: bool = False  # a file that they do not fit is read as if none were given
    keeps: tuple[str, ...] = ()  # the kinds of records that are kept whole, and not read as their good answers
    prompts: tuple[str, str] | None = None  # before anchors and the others; with them, all that can be is a match
    excluded: frozenset[Path] = field(default=frozenset(), repr=False, compare=False)  # resolved; in no cache key
    # By name on the hub. Copies and child processes share it, so all read one commit and none asks again.
    downloaded: dict[str, list[Path]] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        for first, second, choice in _CLASHES:
            if getattr(self, first) and getattr(self, second):
                raise UzaleatError(f"Give {flag(first)} or {flag(second)}, not both: {choice}.")
        for column in self.columns().values():
            if isinstance(column, Format):
                column.check()
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UzaleatError(
                f"--encoding {self.encoding} is not a text encoding. Common ones are cp1252, cp1251 and utf-16."
            ) from None

    def columns(self) -> dict[str, Column]:
        """What the flags name, by its role in a record."""
        given = {name: value for name in _COLUMN_FLAGS if (value := getattr(self, name))}
        return {role: kind(given[name], flag(name)) for name, (role, kind) in _COLUMN_FLAGS.items() if name in given}

    @classmethod
    def from_environment(cls, paths: tuple[str, ...], **options: Any) -> "Source":
        """A source whose missing keys come from UZALEAT_INPUT_KEY and UZALEAT_OUTPUT_KEY, unless a flag clashes.

        A file that this process prints to is no part of it.
        """
        for name, rival in ("input_key", "prompt_format"), ("output_key", "answer_format"):
            if not any(map(options.get, (name, rival, "text_key"))):
                options[name] = os.environ.get(f"UZALEAT_{name.upper()}") or None
        return cls(paths, **options, excluded=frozenset(map(Path.resolve, PRINTED_TO)))

    def download(self, monitor: Monitor) -> None:
        """Fetches the data sets on the hub that it names. `find` would too, but with no word of its progress."""
        for name in self.paths:
            if name.startswith(HUB_PREFIX) and name not in self.downloaded:
                from uzaleat.data.finding.hub_datasets import fetch

                self.downloaded[name] = fetch(name, monitor)

    def find(self) -> tuple[list[DataFile], dict[str, str]]:
        """The files to read, each once and in a stable order; and the paths of those that are not data, with why."""
        self.download(Monitor())
        files: dict[Path, DataFile] = {}
        ignored: dict[Path, tuple[str, str]] = {}
        left_out: dict[Path, str] = {}
        try:
            for pattern in self.paths:
                for path, within in self._expand(pattern, left_out):
                    if (real := path.resolve()) not in self.excluded:
                        found = self._data_file(path, within)
                        if isinstance(found, DataFile):
                            files.setdefault(real, found)
                        elif found:
                            ignored[real] = str(path), found
        except OSError as error:
            raise UzaleatError(f"Cannot read {error.filename}: {error.strerror}.") from error
        notes = dict(why for real, why in ignored.items() if real not in files)
        return list(files.values()), _by_reason(left_out, {*files, *self.excluded}) | notes

    def _expand(self, pattern: str, left_out: dict[Path, str]) -> Iterator[tuple[Path, Contents | None]]:
        """The files that one argument stands for, each with the folder or glob that has it, unless it is named."""
        path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path's own raises for a name like ~draft.txt)
        if not pattern:
            raise UzaleatError("An empty path: no such file or folder.")
        if pattern in self.downloaded:
            yield from ((file, None) for file in self.downloaded[pattern])
        elif path.is_file():
            yield path, None
        elif path.exists() and not path.is_dir():
            raise UzaleatError(f"{path} is a pipe or device, and data is read more than once. Save it to a file.")
        else:
            contents = contents_of(path, functools.partial(_is_ours, cache_folder().resolve()))
            left_out |= contents.left_out
            yield from ((file, contents) for file in contents.files)

    def _data_file(self, path: Path, within: Contents | None) -> DataFile | str | None:
        """The file to read; or why it is skipped; or None if it is passed over without a word."""
        named = within is None
        try:
            kind, reader = format_of(path)
        except UzaleatError as error:  # two packs claim its ending
            if named or self.strict:
                raise UzaleatError(f"{path}: {error}") from error
            return str(error)
        plain = path.with_suffix("") if is_compressed(path) else path
        is_code = not reader and (source_code.is_code(plain) or source_code.is_settings(plain))
        # The walk of a folder has looked into each file but for code, and to look again would double its time.
        may_be_ours = within is None or is_code or within.may_be_ours(path)
        if may_be_ours and _is_model_part(path, named, cache_folder().resolve()):
            if named:
                raise UzaleatError(f"{path} is a model, tokenizer or cache file, not data.")
            return None
        columns = frozenset(key for column in self.columns().values() for key in column.keys)
        if within is None:
            return DataFile(path, kind or "text", True, reader, is_code, columns)
        if within.is_source(path):
            kind, reader, is_code = "text", None, is_code or (within.is_code and kind != "text")
        if not kind or not path.is_file():
            return None if within.is_code else "not a data format; name it directly to read it as text"
        if not path.stat().st_size and (within.is_code or not self.strict):  # perhaps this run's log, as yet
            return None if within.is_code else "it is empty"
        if may_be_ours and _is_our_output(path):
            return "uzaLEAT wrote it; name it directly to read it"
        return DataFile(path, kind, False, reader, is_code, columns)

    def readers(self) -> list[Entry]:
        """The readers, found by entry point, that its files go to, each once."""
        return sorted({file.reader for file in self.find()[0] if file.reader})


def _by_reason(left_out: dict[Path, str], taken: set[Path]) -> dict[str, str]:
    """One entry for all that is left out for the same reason, apart from what another argument has taken."""
    taken |= {folder for parent in {path.parent for path in taken} for folder in (parent, *parent.parents)}
    groups: dict[str, list[Path]] = {}
    for path, why in left_out.items():
        if path.resolve() not in taken:
            groups.setdefault(why, []).append(path)
    rests = {why: len(paths) - MAX_NAMED for why, paths in groups.items()}
    return {
        ", ".join(map(str, paths[:MAX_NAMED])) + f" and {rests[why]:,} more" * (rests[why] > 0): why
        for why, paths in groups.items()
    }


def _is_ours(cache: Path, path: Path) -> bool:
    """Whether a command of ours may have left it there. The log that one prints to is empty at first."""
    return not path.stat().st_size or _is_model_part(path, False, cache) or _is_our_output(path)


def _is_model_part(path: Path, named: bool, cache: Path) -> bool:
    """Whether it is a model file under any name, a tokenizer, in the cache, or beside the weights of an export."""
    if path.resolve().is_relative_to(cache):
        return True
    if ".uleat" in path.suffixes or path.name in _TOKENIZER_NAMES or _MODEL.match(_ends(path)[0]):
        return True
    return not named and path.name in _FOLDER_NAMES and any(path.parent.glob("*.safetensors"))


def _is_our_output(path: Path) -> bool:
    """Whether it is a report, or what a command printed as text or JSON."""
    head, tail = _ends(path)
    return bool(re.match(b"|".join(_OUTPUTS), head) or re.search(_GENERATED, tail))


def _ends(path: Path) -> tuple[bytes, bytes]:
    """The file's first and last bytes. Empty for a pipe or an unreadable file, which is reported when it is read."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return b"", b""
    with path.open("rb", buffering=0) as file:
        head = file.read(HEAD_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        return head, file.read(TAIL_BYTES)
