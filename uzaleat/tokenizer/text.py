"""Cuts and cleans text before it is tokenized."""

import re
from collections.abc import Iterator

# GPT-2's pre-tokenizer always ends a word at either. The first also holds for most others, so it is tried first.
WORD_END = re.compile(r"\S(?= )")
_CLAUSE_END = re.compile(r'[^\W_](?=[\n\t,."，。、])')
_SURROGATE = re.compile("[\ud800-\udfff]")


def cut_text(text: str, least: int, most: int, word_end: re.Pattern[str] | None = None) -> Iterator[str]:
    """Pieces of `least` characters or a few more. Where no word ends before `most`, the cut falls inside one."""
    start, patterns = 0, (word_end or WORD_END, _CLAUSE_END)
    while start < len(text):
        ends = (found.end() for pattern in patterns if (found := pattern.search(text, start + least, start + most)))
        end = next(ends, start + most)
        yield text[start:end]
        start = end


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which JSON escapes and command lines can hold but UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
