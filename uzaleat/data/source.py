"""Which files to read, and how. Files that uzaLEAT itself wrote are known by their content, and never become data."""

import glob
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uzaleat.data.readers.formats import DataFile, format_of
from uzaleat.errors import UzaleatError
from uzaleat.packs import Entry
from uzaleat.system.cache import cache_folder
from uzaleat.system.files import PRINTED_TO

HEAD_BYTES, TAIL_BYTES = 1 << 14, 1 << 8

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
    paths: tuple[str, ...]  # files, folders and globs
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
    excluded: frozenset[Path] = field(default=frozenset(), repr=False, compare=False)  # resolved; in no cache key

    def __post_init__(self) -> None:
        if self.text_key and (self.input_key or self.output_key):
            raise UzaleatError("Give --text-key for plain text, or --input-key and --output-key for pairs, not both.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UzaleatError(
                f"--encoding {self.encoding} is not a text encoding. Common ones are cp1252, cp1251 and utf-16."
            ) from None

    @classmethod
    def from_environment(cls, paths: tuple[str, ...], **options: Any) -> "Source":
        """A source whose missing keys come from UZALEAT_INPUT_KEY and UZALEAT_OUTPUT_KEY, unless it has a `text_key`.

        A file that this process prints to is no part of it.
        """
        for name in () if options.get("text_key") else ("input_key", "output_key"):
            options[name] = options.get(name) or os.environ.get(f"UZALEAT_{name.upper()}") or None
        return cls(paths, **options, excluded=frozenset(map(Path.resolve, PRINTED_TO)))

    def find(self) -> tuple[list[DataFile], dict[str, str]]:
        """The files to read, each once and in a stable order; and the paths of those that are not data, with why."""
        files: dict[Path, DataFile] = {}
        ignored: dict[Path, tuple[str, str]] = {}
        cache = cache_folder().resolve()
        for pattern in self.paths:
            try:
                for path, named in _expand(pattern):
                    if (real := path.resolve()) in self.excluded:
                        continue
                    asked_for = named or (path.suffix and pattern.endswith(path.suffix))  # as in src/*.py
                    try:
                        kind, reader = format_of(path)
                    except UzaleatError as error:  # two packs claim its ending
                        if named or self.strict:
                            raise UzaleatError(f"{path}: {error}") from error
                        ignored[real] = str(path), str(error)
                        continue
                    kind = kind or ("text" if asked_for else None)
                    if real.is_relative_to(cache) or _is_model_part(path, named):
                        if named:
                            raise UzaleatError(f"{path} is a model, tokenizer or cache file, not data.")
                    elif not kind or not path.is_file():
                        ignored[real] = str(path), "not a data format; name it directly to read it as text"
                    elif not named and not self.strict and not path.stat().st_size:  # perhaps this run's log, as yet
                        ignored[real] = str(path), "it is empty"
                    elif not named and _is_our_output(path):
                        ignored[real] = str(path), "uzaLEAT wrote it; name it directly to read it"
                    else:
                        files.setdefault(real, DataFile(path, kind, named, reader))
            except OSError as error:
                raise UzaleatError(f"Cannot read {error.filename}: {error.strerror}.") from error
        return list(files.values()), dict(why for real, why in ignored.items() if real not in files)

    def readers(self) -> list[Entry]:
        """The packs' readers that its files go to, each once."""
        return sorted({file.reader for file in self.find()[0] if file.reader})


def _expand(pattern: str) -> Iterator[tuple[Path, bool]]:
    """The files that one argument stands for, and whether it names them directly."""
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path's own raises for a name like ~draft.txt)
    if pattern and path.exists() and not path.is_dir():
        if not path.is_file():
            raise UzaleatError(f"{path} is a pipe or device, and data is read more than once. Save it to a file.")
        yield path, True
        return
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not pattern or not matches:
        raise UzaleatError(f"{pattern or 'An empty path'}: no such file or folder.")
    for match in matches:
        yield from ((file, False) for file in (_walk(match) if match.is_dir() else [match]))


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():  # links to folders can form a loop
            yield from _walk(path)
        else:
            yield path


def _is_model_part(path: Path, named: bool) -> bool:
    """Whether it is a model file under any name, a tokenizer, or a file beside the weights of an export."""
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
