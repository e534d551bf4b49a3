"""Mixes sources by share, as `--data PATH:WEIGHT` asks. A share is of the tokens that are scored."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from uzaleat.data.documents import Documents, Entries
from uzaleat.data.preparing.corpus import Corpus
from uzaleat.data.source import Source
from uzaleat.data.store import TEXT
from uzaleat.errors import OptionError, UzaleatError

MAX_GROWTH = 100  # of an epoch, in scored tokens
LONG_TEXT_TOKENS = 1024  # of a longer text, a part is repeated for a fraction of a time
_WEIGHTED = re.compile(r"(.+):(-?(?:\d+[.,]?\d*|\.\d+)(?:[eE]-?\d+)?)(%?)", re.DOTALL)


class Mix(NamedTuple):
    documents: Documents
    shares: list[float]  # for each path
    repeats: list[float]  # how often an epoch has its records


def split_weight(given: str) -> tuple[str, float | None]:
    """A path, and its weight if it has one. A file that has the whole as its name is that file."""
    if os.path.lexists(given) or not (found := _WEIGHTED.fullmatch(given)):
        return given, None
    if "," in found[2] or not 0 < (weight := float(found[2]) / (100 if found[3] else 1)) < 1e15:
        raise OptionError(f"the weight in {given} must be a number above 0, such as 3, 0.25 or 25%")
    return found[1], weight


def _shares(weights: Sequence[float | None], sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Paths with no weight share what is left of 1, by their sizes. If nothing is left, each has the weight 1."""
    given = np.array([weight or 0 for weight in weights], np.float64)
    is_open, left = given == 0, round(1 - given.sum(), 9)
    given[is_open] = left * sizes[is_open] / sizes[is_open].sum() if left > 0 else 1
    return np.asarray(given / given.sum())


def _owners(source: Source, corpus: Corpus) -> NDArray[np.int64]:
    """The number of the path that each file came from. Of two, it is the one with fewer files."""
    found = [{file.path.resolve() for file in replace(source, paths=(path,)).find()[0]} for path in source.paths]
    widest_first = sorted(enumerate(found), key=lambda pair: -len(pair[1]))
    owner_of = {file: number for number, files in widest_first for file in files}
    return np.array([owner_of[Path(file.path).resolve()] for file in corpus.report.files], np.int64)


def mix(documents: Documents, corpus: Corpus, source: Source, weights: Sequence[float | None]) -> Mix:
    """Nothing is left out: the source that is largest for its share comes once in an epoch, and the others repeat."""
    owners = _owners(source, corpus)

    def paths_of(entries: Entries) -> NDArray[np.int64]:
        return owners[np.searchsorted(corpus.starts, entries["start"], side="right") - 1]

    chunks = (entries for _, entries in documents.index.chunks())
    sizes = np.sum([np.bincount(paths_of(entries), entries["scored"], len(weights)) for entries in chunks], axis=0)
    if not sizes.all():
        raise UzaleatError(
            f"{source.paths[sizes.argmin()]} has nothing of its own to train on, and so can have no share"
        )
    shares = _shares(weights, sizes)
    repeats = np.round(shares / sizes * (sizes / shares).max(), 9)
    if repeats @ sizes > MAX_GROWTH * sizes.sum():
        raise UzaleatError(
            f"these weights would make an epoch over {MAX_GROWTH} times as long as the data; "
            f"give {source.paths[repeats.argmin()]} a larger one, or use only a part of it"
        )
    owed = np.zeros(len(weights))  # scored tokens, for the fraction of a repeat

    def repeated(entries: Entries) -> bytes:
        paths, extras = paths_of(entries), []
        for path in np.flatnonzero(repeats % 1).tolist():
            for entry in entries[paths == path].tolist():
                start, length, scored, kind = entry
                owed[path] += repeats[path] % 1 * scored
                if kind == TEXT and length > LONG_TEXT_TOKENS:
                    scored = length = min(int(owed[path]), length)
                if 2 * owed[path] >= scored > 0:
                    extras.append((start, length, scored, kind))
                    owed[path] -= scored
        whole = entries.repeat(repeats.astype(np.int64)[paths])
        both = np.concatenate([whole, np.array(extras, entries.dtype)])
        return both[np.argsort(both["start"], kind="stable")].tobytes()

    return Mix(documents.rewritten(repeated), shares.tolist(), repeats.tolist())
