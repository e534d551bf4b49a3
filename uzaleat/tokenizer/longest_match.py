"""Tokenizing by the longest match over bytes, as a plain tokenizer.json.

The vocabulary's trie is written as one regular expression, which cuts the text into tokens; the model then only looks
them up. A match never reads further than the longest token, so the time is linear in the text.
"""

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

MAX_TOKEN_BYTES, MAX_VOCABULARY_BYTES = 256, 2**21
SHORT_WORDS = f".{{1,{MAX_TOKEN_BYTES}}}"
WAYS = 16  # more branches than this are first narrowed down by ranges of characters, which doubles the speed

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_ESCAPES = {ord(character): "\\" + character for character in "\\.^$*+?()[]{}|-&"}
_SPELLED_BYTES = re.compile("[!-~\xa1-\u0143]+")
_WORD_BEFORE_SPACE = re.compile("[^ĠĉĊč]Ġ")  # those spell a space, a tab, a newline and a return


def _either(branches: list[tuple[str, str]]) -> str:
    """Each branch comes with its first character, in order."""
    if len(branches) <= WAYS:
        return "|".join(pattern for _, pattern in branches)
    size = max(-(-len(branches) // WAYS), WAYS // 2)
    groups = (branches[first : first + size] for first in range(0, len(branches), size))
    return "|".join(f"(?=[{group[0][0]}-{group[-1][0]}])(?:{_either(group)})" for group in groups)


def _trie(tokens: list[str]) -> str:
    """Of sorted tokens. The empty one is tried last, so the longest wins."""
    branches, may_end = [], not tokens[0]
    for first, group in itertools.groupby(tokens[may_end:], lambda token: token[0]):
        shared = os.path.commonprefix(alike := list(group))  # noqa: RUF071
        rest = _trie([token[len(shared) :] for token in alike]) if len(alike) > 1 else ""
        branches.append((first.translate(_ESCAPES), shared.translate(_ESCAPES) + rest))
    return f"(?:{_either(branches)}{'|' * may_end})"


def _splitter(pattern: str) -> dict[str, Any]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [_BYTE_LEVEL, split]}


def _matching(vocab: Mapping[str, int]) -> dict[str, Any]:
    """The pre-tokenizer. Token 0 ends a document, and no text spells it."""
    return _splitter(_trie(sorted(token for token, index in vocab.items() if index)))


def layout_of(vocab: Mapping[str, int]) -> dict[str, Any]:
    """A tokenizer.json, for tokens that are spelled as those of byte-level BPE are."""
    model = {"type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": True}
    return {"model": model, "pre_tokenizer": _matching(vocab), "decoder": _BYTE_LEVEL}


def is_longest_match(layout: Mapping[str, Any]) -> bool:
    """Whether a stranger's tokenizer.json has just that pattern, which is then known to be cheap."""
    model = layout["model"]
    return bool(
        model.get("ignore_merges")
        and not (model.get("merges") or layout.get("normalizer"))
        and isinstance(vocab := model["vocab"], dict)
        and any(vocab.values())
        and sum(map(len, vocab)) <= MAX_VOCABULARY_BYTES
        and all(len(token) <= MAX_TOKEN_BYTES and _SPELLED_BYTES.fullmatch(token) for token in vocab)
        and layout.get("pre_tokenizer") == _matching(vocab)
    )


def spans_words(vocab: Mapping[str, int]) -> bool:
    """Whether any token has a space after another character than white space."""
    return any(map(_WORD_BEFORE_SPACE.search, vocab))


def as_wordpiece(layout: Mapping[str, Any]) -> dict[str, Any]:
    """The same for a library that cannot compile the pattern. It is slower, and exact only for short texts."""
    vocab = layout["model"]["vocab"]
    model = {"type": "WordPiece", "vocab": vocab, "unk_token": min(vocab, key=vocab.get)}
    model |= {"continuing_subword_prefix": "", "max_input_chars_per_word": MAX_TOKEN_BYTES}
    return {**layout, "model": model, "pre_tokenizer": _splitter(SHORT_WORDS)}
