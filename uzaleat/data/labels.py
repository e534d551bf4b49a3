"""The labels of labelled texts: how they are spelled and ordered, and what can be wrong with a set of them."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from uzaleat.batch import MAX_LABEL_CHARS, MAX_LABELS
from uzaleat.data.shuffling import Ints
from uzaleat.errors import UzaleatError

MAX_NAMED = 5  # in a message
MIN_JUDGED = 20  # texts; among fewer, most may well have a label of their own
MAX_SUGGESTED_FROM = 1000  # labels

Counts = Mapping[str, int]  # the texts that have each label

_WHOLE = re.compile(r"-?[0-9]+\.0+")  # a column of whole numbers becomes floats if it has a gap
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def label_of(text: str) -> str | None:
    """The same however a file was saved: 1.0 is 1, and TRUE is true. None for what is too long to be a label."""
    if len(text := text.strip()) > MAX_LABEL_CHARS or "\n" in text:
        return None
    label = unicodedata.normalize("NFC", " ".join(text.split()))[:MAX_LABEL_CHARS]
    if _WHOLE.fullmatch(label):
        return label.partition(".")[0]
    return label.lower() if label.lower() in ("true", "false") else label


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Numbers by their values, so that the labels 0, 1, 2 are also the classes 0, 1, 2 of an export; then the rest."""
    return tuple(sorted(set(labels), key=lambda x: (float(x) if _NUMBER.fullmatch(x) else np.inf, x)))


def listed(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - MAX_NAMED:,} more" * (len(labels) > MAX_NAMED)
    return ", ".join(f"{label!r:.60}" for label in labels[:MAX_NAMED]) + more


def are_classes(counts: Counts) -> bool:
    """Whether there are several, and they repeat."""
    return 2 <= len(counts) <= min(MAX_LABELS, sum(counts.values()) / 2)


def check_learnable(counts: Counts, names: str) -> None:
    """`names` are those of the files."""
    advice = "if that is the wrong column, name the right ones with --input-key and --output-key"
    if len(counts) < 2:
        raise UzaleatError(
            f"every text in {names} has the label {listed([*counts])}, and a classifier needs two or more; {advice}"
        )
    if len(counts) > MAX_LABELS:
        raise UzaleatError(f"{names} has more labels than the limit of {MAX_LABELS:,}; {advice}")
    if len(counts) > 0.9 * (texts := sum(counts.values())) and texts >= MIN_JUDGED:
        raise UzaleatError(
            f"the {texts:,} texts in {names} have {len(counts):,} labels, such as {listed([*counts][:2])}, "
            f"and a classifier needs several texts for each; {advice}"
        )


def label_warnings(counts: Counts) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for label in counts:
        spellings.setdefault(label.casefold(), []).append(label)
    alike = [label for labels in spellings.values() if len(labels) > 1 for label in labels]
    lone = [label for label, count in counts.items() if count == 1] * (sum(counts.values()) >= MIN_JUDGED)
    twins = [label for pair in (("1", "true"), ("0", "false")) if counts.keys() >= {*pair} for label in pair]
    return [
        *[f"the labels {listed(twins)} are learned apart; if they mean the same, spell them one way"] * bool(twins),
        *[f"the labels {listed(alike)} differ only in case, and are learned apart"] * bool(alike),
        *[f"these labels have only one text each, and may be misspelt: {listed(lone)}"] * bool(lone),
    ]


def label_places(counts: Counts, known: Sequence[str], where: str = "the data", owner: str = "the model") -> Ints:
    """The place of each label among the `known` ones, which `owner` has. One in another case will do."""
    places = {label.casefold(): place for place, label in enumerate(known)}
    places |= {label: place for place, label in enumerate(known)}
    found = [places.get(label, places.get(label.casefold(), -1)) for label in counts]
    if unknown := [label for label, place in zip(counts, found, strict=True) if place < 0]:
        texts = sum(counts[label] for label in unknown)
        near = difflib.get_close_matches(unknown[0], known[:MAX_SUGGESTED_FROM], 1, 0.8)
        hint = f"the nearest that it has is {listed(near)}" if near else f"its labels are {listed(known)}"
        raise UzaleatError(
            f"{texts:,} text{'s' * (texts > 1)} in {where} {'have' if texts > 1 else 'has'} a label that {owner} "
            f"lacks: {listed(unknown)}; {hint}. No such text can be got right, so correct it or leave it out, "
            "or train on texts that have its label"
        )
    return np.array(found, np.int64)
