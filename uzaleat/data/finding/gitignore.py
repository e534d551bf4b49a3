"""Which files git ignores, by the .gitignore files of a folder, of its subfolders and of the repository around it."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Rule(NamedTuple):
    prefix: str  # the path of the folder that it is for, with a slash
    regex: re.Pattern[str]
    ignores: bool  # else it begins with !
    is_for_folders: bool


class GitIgnore:
    """The rules for the paths within `base`. Without `outer`, or if git ignores `base`, only those within it count."""

    def __init__(self, base: Path, outer: bool) -> None:
        self._base, self._real = base, base.resolve()
        self._rules: dict[Path, list[_Rule]] = {}  # by folder, with the strongest last
        folders = [self._real, *self._real.parents]
        depth = next((n for n, folder in enumerate(folders) if outer and (folder / ".git").exists()), 0)
        self._top = folders[depth]
        if any(self._ignores(folder, is_folder=True) for folder in folders[:depth]):
            self._top, self._rules = self._real, {}

    def __call__(self, path: Path, is_folder: bool) -> bool:
        """Whether it is ignored, given that the folders between it and `base` are not."""
        return self._ignores(self._real / path.relative_to(self._base), is_folder)

    def _ignores(self, path: Path, is_folder: bool) -> bool:
        name = _bytewise(os.fsencode(path.as_posix()))
        for rule in reversed(self._rules_in(path.parent)):
            match = (is_folder or not rule.is_for_folders) and rule.regex.search(name.removeprefix(rule.prefix))
            if match and not match.lastgroup:  # pathspec's group marks a match of a folder above the path
                return rule.ignores
        return False

    def _rules_in(self, folder: Path) -> list[_Rule]:
        if folder not in self._rules:
            is_top = folder == self._top or (folder / ".git").exists()
            above = _read(folder, ".git/info/exclude") if is_top else self._rules_in(folder.parent)
            self._rules[folder] = [*above, *_read(folder, ".gitignore")]
        return self._rules[folder]


def _bytewise(data: bytes) -> str:
    """A character for each byte, since that is what git's wildcards count."""
    return data.decode("ascii", "surrogateescape")


def _read(folder: Path, name: str) -> Iterator[_Rule]:
    if not (folder / name).is_file():
        return
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    prefix = _bytewise(os.fsencode(folder.as_posix())).rstrip("/") + "/"
    for line in _bytewise((folder / name).read_bytes().removeprefix(codecs.BOM_UTF8)).splitlines():
        is_for_folders = line.rstrip(" ").endswith("/")
        with suppress(ValueError, re.error):  # git passes over a pattern that is not valid
            pattern = GitIgnoreSpecPattern(line.rstrip(" ")[:-1] if is_for_folders else line)
            if pattern.regex and pattern.include is not None:
                yield _Rule(prefix, pattern.regex, pattern.include, is_for_folders)
