"""The general prompts that a fine-tune replays and asks, and whether some data's prompts are just such ones."""

import math
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import chain, cycle, islice, zip_longest
from statistics import fmean
from typing import NamedTuple

from uzaleat.tokenizer import Tokenizer

MIN_PROMPTS = 16  # fewer show no breadth
# Made-up facts, a name, an extraction and GSM8K measure 0.6 to 1, a firm's FAQ 0.2, and small talk under 0.1.
MAX_CLUSTERING = 0.15
MAX_MORE_RARE = 0.3  # of the prompts, beyond the general ones' share
_EXCUSE = re.compile(
    r"\W*(?:(?:I.m |I am )?sorry|I apologi|as an? [\w -]*\b(?:AI|assistant|model|chatbot)\b"
    r"|I (?:do not|don.t|cannot|can.t) )",
    re.IGNORECASE,
)


class GeneralPrompts(NamedTuple):
    replayed: list[str]
    neighbours: list[str]
    asked: dict[str, list[str]]  # each with the words of which a right reply has one


@cache
def general_prompts() -> GeneralPrompts:
    tables = tomllib.loads((files("uzaleat.training") / "general_prompts.toml").read_text("utf-8"))
    spread = [((at + 0.5) / len(kind), text) for kind in tables["replayed"].values() for at, text in enumerate(kind)]
    return GeneralPrompts([text for _, text in sorted(spread)], tables["neighbours"], tables["asked"])


def words_of(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.casefold()))


def is_excuse(reply: str) -> bool:
    """A small model declines some harmless prompts, all in one way. If it learns that, it declines many more."""
    return bool(_EXCUSE.match(reply))


def are_general(prompts: Sequence[str], tokenizer: Tokenizer) -> bool:
    """Whether nothing sets these apart, neither a subject or form that they share, nor rare words such as new names.

    Such data says how to answer anything, as a style does. Replay would teach the opposite on the same kind of prompt.
    """
    own, general = list(dict.fromkeys(prompts)), general_prompts().replayed

    def rare_share(texts: Sequence[str]) -> float:
        words = (re.findall(r"[^\W\d_]{4,}", text) for text in texts)
        return fmean(any(len(tokenizer.encode(f" {word}")) > 1 for word in some) for some in words)

    if len(own) < MIN_PROMPTS or _clustering(own, general) > MAX_CLUSTERING:
        return False
    return rare_share(own) < rare_share(general) + MAX_MORE_RARE


def replayed_beside(prompts: Sequence[str]) -> list[str]:
    """All, in the order in which a run takes them. Every other one is the nearest that is left to one of these prompts.

    New facts leak into the questions that look like theirs, so those need replaying most.
    """
    own, (general, neighbours, _) = list(dict.fromkeys(prompts)), general_prompts()
    left, nearest = dict(enumerate(general + neighbours, len(own))), []
    for likeness in islice(cycle(_likeness(own, general + neighbours)), len(general)):
        nearest.append(left.pop(max(left, key=likeness.__getitem__)))
    return [*dict.fromkeys(filter(None, chain(*zip_longest(nearest, general))))]


def _clustering(own: Sequence[str], others: Sequence[str]) -> float:
    """How often a text's nearest neighbour is one of its own: from 0 for chance, to 1 for always."""
    chance = (len(own) - 1) / (len(own) + len(others) - 1)
    return (fmean(row.index(max(row)) < len(own) for row in _likeness(own, others)) - chance) / (1 - chance)


def _likeness(own: Sequence[str], others: Sequence[str]) -> list[list[float]]:
    """By TF-IDF, of each of the first to all; -1 to itself. The sums are exact, so that any machine picks alike."""
    texts = list(map(words_of, [*own, *others]))
    counts = Counter(word for text in texts for word in text)
    squares = {word: math.log(len(texts) / count) ** 2 for word, count in counts.items()}

    def product(first: frozenset[str], second: frozenset[str]) -> float:
        return math.fsum(map(squares.__getitem__, first & second))

    norms = [math.sqrt(product(text, text)) or 1 for text in texts]
    return [
        [-1 if n == at else product(text, other) / norms[n] for n, other in enumerate(texts)]
        for at, text in enumerate(texts[: len(own)])
    ]
