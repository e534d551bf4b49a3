"""The files that a folder or a glob stands for. It is taken either as data or as source code, never as both."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from uzaleat.data.finding import source_code
from uzaleat.data.finding.gitignore import GitIgnore
from uzaleat.data.readers.formats import DOCUMENT_FORMATS, format_of
from uzaleat.errors import UzaleatError

MANY_CODE_FILES = 20  # these are a program, however large the data beside them

_WILDCARD = re.compile(r"[*?[]")
_PASSED_OVER = ".", "~$", "__pycache__", "__MACOSX"  # starts of names; the second is of a lock file of Office
_IGNORED = "ignored by git; name a file or folder directly to read it"
_LIBRARY = "installed packages or a page's scripts; name a folder directly to read it"


class _Role(Enum):
    CODE = auto()
    SETTINGS = auto()
    UNFIT = auto()
    MANIFEST = auto()
    NOTICE = auto()
    TEXT = auto()
    PAGE = auto()  # HTML
    DOCUMENT = auto()
    RECORDS = auto()
    OURS = auto()  # what a run may leave in the folder, which must not change how it is taken
    OTHER = auto()


_ROLES = {  # by format; all others hold records
    **dict.fromkeys((*DOCUMENT_FORMATS, "document"), _Role.DOCUMENT),
    **dict.fromkeys(("html", "htm", "xhtml"), _Role.PAGE),
    "text": _Role.TEXT,
    "archive": _Role.OTHER,
}
_DATA = _Role.TEXT, _Role.PAGE, _Role.DOCUMENT, _Role.RECORDS
# Why a file is left out of each kind of folder.
_NOT_IN_EITHER = {
    _Role.UNFIT: "minified, binary, a lock file or secret; name a file directly to read it",
    _Role.MANIFEST: "a build tool's settings",
}
_NOT_IN_DATA = _NOT_IN_EITHER | {
    _Role.CODE: "source code in a folder that is mostly data; to learn it, name its folder or a glob such as '**/*.py'"
}
_NOT_IN_RECORDS = _NOT_IN_DATA | {
    _Role.NOTICE: "a README, licence or the like beside files of records is no data; name it directly to read it"
}
_NOT_IN_CODE = _NOT_IN_EITHER | {
    **dict.fromkeys((_Role.DOCUMENT, _Role.RECORDS), "data in a folder that is mostly source code; name it to read it"),
    _Role.OTHER: "neither source code nor text",
}


@dataclass
class Contents:
    """What a folder or a glob holds."""

    files: dict[Path, _Role] = field(default_factory=dict)
    left_out: dict[Path, str] = field(default_factory=dict)  # files and folders, each with why
    is_code: bool = False

    def having(self, *roles: _Role) -> list[Path]:
        return [path for path, role in self.files.items() if role in roles]

    def may_be_ours(self, path: Path) -> bool:
        return self.files[path] in (_Role.OURS, _Role.OTHER)

    def is_source(self, path: Path) -> bool:
        """Whether the file is read as the text that it is, whatever its ending."""
        role = self.files[path]
        return role is _Role.TEXT or (self.is_code and role is not _Role.OURS)


def contents_of(pattern: Path, is_ours: Callable[[Path], bool]) -> Contents:
    """Large data is kept out of git, but not out of training, so .gitignore yields where it would hide the data."""
    is_folder = pattern.is_dir()
    matches = [pattern] if is_folder else sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    if not matches:
        raise UzaleatError(f"{pattern}: no such file or folder.")
    base = pattern if is_folder else next(one for one in pattern.parents if not _WILDCARD.search(str(one)))
    role_of = functools.cache(lambda path: _role_of(path, pattern, is_ours))
    walk = functools.partial(_walk, matches, base, pattern, role_of)
    found = walk(GitIgnore(base, outer=True))
    found.is_code = _is_code(found)
    if _IGNORED in found.left_out.values() and not (found.is_code and len(found.having(_Role.CODE)) >= MANY_CODE_FILES):
        everything = walk(lambda path, is_folder: False)
        # Beside a few scripts, ignored records may be what is meant. Build tools leave plain .json files.
        hidden = [path for path in everything.having(_Role.RECORDS) if path.suffix != ".json"]
        if not _is_code(Contents(found.files | dict.fromkeys(hidden, _Role.RECORDS))):
            found = _with_records(found, walk(GitIgnore(base, outer=False)).having(_Role.RECORDS))
            if not found.having(*_DATA):
                found = Contents(everything.files, everything.left_out, _is_code(everything))
    reasons = _NOT_IN_CODE if found.is_code else _NOT_IN_RECORDS if found.having(_Role.RECORDS) else _NOT_IN_DATA
    found.left_out |= {path: reasons[role] for path, role in found.files.items() if role in reasons}
    found.files = {path: role for path, role in found.files.items() if role not in reasons}
    return found


def _with_records(found: Contents, records: list[Path]) -> Contents:
    taken = {*records, *(folder for path in records for folder in path.parents)}
    return Contents(
        dict(sorted((found.files | dict.fromkeys(records, _Role.RECORDS)).items())),
        {path: why for path, why in found.left_out.items() if path not in taken},
    )


def _is_code(found: Contents) -> bool:
    def size(paths: list[Path]) -> int:
        return sum(path.stat().st_size for path in paths)

    code, data, texts = found.having(_Role.CODE), found.having(*_DATA), found.having(_Role.TEXT)
    rivals = len(data) - len(texts) + bool(texts)  # texts are read either way, so together they count as one file
    return len(code) > rivals and (len(code) >= MANY_CODE_FILES or size(code) >= size(data))


def _walk(
    matches: list[Path],
    base: Path,
    pattern: Path,
    role_of: Callable[[Path], _Role],
    ignores: Callable[[Path, bool], bool],
) -> Contents:
    found, entered = Contents(), {base, *base.parents}

    def admits(path: Path, is_folder: bool) -> bool:
        if path not in entered and path not in found.left_out:
            if is_folder and path.name not in pattern.parts and source_code.is_library(path):
                found.left_out[path] = _LIBRARY
            elif ignores(path, is_folder):
                found.left_out[path] = _IGNORED
            entered.add(path)
        return path not in found.left_out

    def within(path: Path, is_folder: bool) -> Iterator[Path]:
        if admits(path, is_folder):
            for child in sorted(path.iterdir()) if is_folder else ():
                if not child.name.startswith(_PASSED_OVER):
                    yield from within(child, child.is_dir() and not child.is_symlink())  # links can form a loop
            if not is_folder:
                yield path

    for match in matches:
        if not match.name.startswith("~$") and all(admits(folder, True) for folder in reversed(match.parents)):
            found.files |= {path: role_of(path) for path in within(match, match.is_dir())}
    return found


def _role_of(path: Path, pattern: Path, is_ours: Callable[[Path], bool]) -> _Role:
    if not path.is_file():
        return _Role.OTHER
    try:
        format, reader = format_of(path)
    except UzaleatError:  # two packs claim its ending
        return _Role.RECORDS
    is_asked_for = bool(path.suffix) and pattern.name.endswith(path.suffix)  # as in src/*.py
    if not reader and ((is_code := source_code.is_code(path)) or source_code.is_settings(path)):
        if os.access(path, os.R_OK) and source_code.is_unfit(path):
            return _Role.UNFIT
        return _Role.TEXT if is_asked_for else _Role.CODE if is_code else _Role.SETTINGS
    if is_ours(path):
        return _Role.OURS
    if source_code.is_manifest(path):
        return _Role.MANIFEST
    if source_code.is_notice(path):
        return _Role.NOTICE
    if format is None:
        return _Role.TEXT if is_asked_for else _Role.OTHER
    return _ROLES.get(format, _Role.RECORDS)
