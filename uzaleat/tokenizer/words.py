"""Where a tokenizer is sure to begin a new token, so that a text can be encoded in parts and its words remembered."""

import json
import re
from typing import Any, Literal

import tokenizers

from uzaleat.tokenizer.longest_match import spans_words
from uzaleat.tokenizer.text import WORD_END
from uzaleat.tokenizer.tokenizer_json import (
    RUNS_OF_SPACES,
    SPLIT_AT_SPACES,
    WORD_PATTERNS,
    before_spaces,
    is_nmt_nfkc,
    matches_longest,
)

# The patterns match all of any text, so keeping only the matches is the same as isolating them.
_SPLITS = [
    [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}]
    for pattern in WORD_PATTERNS.values()
    for behavior, invert in [("Isolated", False), ("Removed", True)]
]
_SPELLING = ["▁", *(f"<0x{byte:02X}>" for byte in range(256))]  # with these, no character is unknown
_MARKING = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_BY_CHARACTER = {"BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}  # normalizers
_DROPPING_SPACES = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}  # pre-tokenizers
_LETTER_END = re.compile(r"[!-~\w](?= )")  # a normalizer may turn any other character into a space, or drop it


def _state(rule: Any) -> dict[str, Any]:
    return {} if rule is None else dict(json.loads(rule.__getstate__()))


def _looks_around(token: tokenizers.AddedToken) -> bool:
    return bool(token.lstrip or token.rstrip or token.single_word)


def prepends_space(backend: Any) -> bool:
    """Whether it puts a space before each text, even one that begins with a space, as SentencePiece itself does."""
    return any(step.get("type") == "Prepend" for step in _state(backend.normalizer).get("normalizers", []))


def word_pattern(backend: Any) -> Literal["gpt2", "llama3"] | None:
    """Whose kind of pattern cuts its text into words, if a space after any other character is sure to begin one."""
    state = _state(backend.pre_tokenizer)
    *first, last = state.get("pretokenizers") or [state]
    added = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    if (
        not (last.get("type") == "ByteLevel" and not last["add_prefix_space"])
        or not isinstance(backend.normalizer, tokenizers.normalizers.NFC | None)
        or any(_looks_around(token) or re.search(r"\s", token.content) for token in added)
    ):
        return None
    if last["use_regex"]:
        return "gpt2" if all(step["type"] == "Digits" for step in first) else None
    return "llama3" if first in _SPLITS else None


def _is_sentencepiece(backend: Any) -> bool:
    """Whether it is BPE over the whole text, with no change but ▁ for each space, and perhaps one before the text."""
    model, normalizer, splitter = backend.model, _state(backend.normalizer), _state(backend.pre_tokenizer)
    as_gemma = normalizer == _MARKING and splitter in ({}, _IDLE_SPLIT)
    as_llama = not normalizer and (splitter.get("type"), splitter.get("replacement")) == ("Metaspace", "▁")
    return (
        (as_gemma or as_llama)
        and isinstance(model, tokenizers.models.BPE)
        and not (model.continuing_subword_prefix or model.end_of_word_suffix or model.ignore_merges)
        and model.byte_fallback
        and None not in map(model.token_to_id, _SPELLING)
    )


def _splits_at_spaces(backend: Any) -> bool:
    """Whether it encodes the words between spaces one by one, as those of BERT and XLM-RoBERTa do."""
    normalizer, splitter = _state(backend.normalizer), _state(backend.pre_tokenizer)
    normalizers = normalizer.get("normalizers", [normalizer] * bool(normalizer))
    *first, last = splitter.get("pretokenizers") or [splitter]
    is_marking = (last.get("type"), last.get("prepend_scheme"), last.get("split")) == ("Metaspace", "always", True)
    added = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    return (
        all(step["type"] in _BY_CHARACTER or step == RUNS_OF_SPACES or is_nmt_nfkc(step) for step in normalizers)
        and all(step["type"] in _DROPPING_SPACES or step == SPLIT_AT_SPACES for step in first)
        and (is_marking or last.get("type") in _DROPPING_SPACES)
        and not any(_looks_around(token) or re.search(r"\s", token.content) for token in added)
    )


def word_end(backend: Any) -> re.Pattern[str] | None:
    """Matches a character before a space that no token reaches across, or None if there may be no such place.

    SentencePiece knows no words, so there that depends on the vocabulary: Gemma's has the token `> </`.
    """
    if word_pattern(backend) or (matches_longest(backend) and not spans_words(backend.get_vocab(False))):
        return WORD_END
    added = backend.get_added_tokens_decoder().values()
    if not _is_sentencepiece(backend):
        return _LETTER_END if _splits_at_spaces(backend) else None
    if any(_looks_around(token) and not token.special for token in added):
        return None
    learned = getattr(backend, "before_spaces", None)
    joined = before_spaces(backend.get_vocab(False)) if learned is None else learned
    joined = joined | before_spaces(token.content.replace(" ", "▁") for token in added)
    if any(len(piece) > 1 for piece in joined):  # a byte, which may end any character
        return None
    return re.compile(rf"[^\s▁{re.escape(''.join(sorted(joined)))}](?= )")
