"""The names of the files that lie beside a model's."""

import os
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path

from uzaleat.modelfile import drafts_of


def named_after(path: Path, part: str | int, joint: str = ".") -> Path:
    return path.with_name(f"{path.name.removesuffix('.uleat')}{joint}{part}.uleat")


def last_path(path: Path) -> Path:
    return named_after(path, "last")


def is_free(path: Path) -> bool:
    """A run may have taken a name, and not have saved yet."""
    return not (os.path.lexists(path) or drafts_of(path).exists())


def earlier_path(path: Path) -> Path:
    """NAME.1.uleat, NAME.2.uleat and so on."""
    numbered = (named_after(path, number) for number in count(1))
    return next(one for one in numbered if is_free(one) and is_free(last_path(one)))


def original_path(path: Path) -> Path:
    """For a file in a plugin's own format: FILE.orig, FILE.orig.2 and so on."""
    endings = chain([""], (f".{number}" for number in count(2)))
    return next(one for ending in endings if is_free(one := path.with_name(f"{path.name}.orig{ending}")))


def fresh_paths(path: Path) -> Iterator[Path]:
    """Names for new models, which are free both beside `path` and in the working folder."""
    names = chain([path], (named_after(path, number, "-") for number in count(2)))
    return (one for one in names if is_free(one) and is_free(Path(one.name)))
