"""The general prompts that a fine-tune replays and asks, and whether some data's prompts are just such ones."""

import math
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from statistics import fmean
from typing import NamedTuple

from uzaleat.tokenizer import Tokenizer

MIN_PROMPTS = 16  # fewer show no breadth
# Made-up facts, a name, an extraction and GSM8K measure 0.6 to 1, a firm's FAQ 0.2, and small talk under 0.1.
MAX_CLUSTERING = 0.15
MAX_MORE_RARE = 0.3  # of the prompts, beyond the general ones' share


class GeneralPrompts(NamedTuple):
    replayed: list[str]
    asked: dict[str, list[str]]  # each with the words of which a right reply has one


@cache
def general_prompts() -> GeneralPrompts:
    tables = tomllib.loads((files("uzaleat.training") / "general_prompts.toml").read_text("utf-8"))
    spread = [((at + 0.5) / len(kind), text) for kind in tables["replayed"].values() for at, text in enumerate(kind)]
    return GeneralPrompts([text for _, text in sorted(spread)], tables["asked"])


def words_of(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.casefold()))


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


def _clustering(own: Sequence[str], others: Sequence[str]) -> float:
    """How often a text's nearest neighbour by TF-IDF is one of its own: from 0 for chance, to 1 for always."""
    texts = list(map(words_of, [*own, *others]))
    counts = Counter(word for text in texts for word in text)
    squares = {word: math.log(len(texts) / count) ** 2 for word, count in counts.items()}
    norms = [math.sqrt(math.fsum(map(squares.__getitem__, text))) or 1 for text in texts]

    def nearest(at: int) -> int:
        rivals = (other for other in range(len(texts)) if other != at)
        return max(rivals, key=lambda n: math.fsum(map(squares.__getitem__, texts[at] & texts[n])) / norms[n])

    chance = (len(own) - 1) / (len(texts) - 1)
    return (fmean(nearest(at) < len(own) for at in range(len(own))) - chance) / (1 - chance)
