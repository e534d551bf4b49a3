"""The train, validation and test splits, by the words in the names of folders and files."""

import os
import re
from pathlib import Path

TRAIN = "train"

_KEYWORDS = {  # a name with the words of two splits is never trained on
    split: re.compile(rf"(?<![^-._ 0-9/])({words})(?![^-._ 0-9/])", re.IGNORECASE)
    for split, words in (
        ("test", "test|testing|eval|evaluation"),
        ("validation", "validation|valid|val|dev"),
        (TRAIN, "train|training"),
    )
}


def split_named(name: str) -> str | None:
    """The split that a relative path names. Its folders count before its own name."""
    folders, _, own = name.rpartition("/")
    return next((split for part in (folders, own) for split, word in _KEYWORDS.items() if word.search(part)), None)


def mixed_splits(paths: list[str]) -> list[str]:
    """A warning if files of a test or validation split are among those of a train split."""
    folder = os.path.commonpath([Path(path).absolute() for path in paths] or [Path()])
    splits = {path: split_named(str(Path(path).absolute().relative_to(folder))) for path in paths}
    held = [path for path, split in splits.items() if split not in (TRAIN, None)]
    if not held or TRAIN not in splits.values():
        return []
    return [
        held[0]
        + f" and {len(held) - 1:,} more" * (len(held) > 1)
        + ": named as test or validation data, but read with the train split; to keep it out, give it as --holdout"
    ]
