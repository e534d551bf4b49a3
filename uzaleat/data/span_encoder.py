"""Encodes a corpus's text. Most words have come before, and looking them up is several times faster than BPE."""

import itertools
import re
from array import array
from collections.abc import Sequence

from uzaleat.data.tokenizer import Span, Tokenizer

ID_BYTES = 4
MOST_KNOWN_CHARS = 24

# GPT-2's pre-tokenizer always ends a word where white space begins. Unlike Python, it takes \x1c to \x1f for none.
_WORDS = re.compile(r"[^\S\x1c-\x1f]*+[\S\x1c-\x1f]++|[^\S\x1c-\x1f]++")
_LOOSE_SPACE = re.compile(r" (?!\S)")


class SpanEncoder:
    def __init__(self, tokenizer: Tokenizer, most_words: int) -> None:
        self._tokenizer, self._most_words = tokenizer, most_words
        self._by_word = tokenizer.splits_as_gpt2
        self._known: dict[str, bytes] = {}

    def encode(self, spans: Sequence[Span]) -> list[bytes]:
        """The ids of each span, as an array of int32."""
        known = self._known
        if len(known) > self._most_words:
            known.clear()
        texts = [self._words(span.content) for span in spans if isinstance(span.content, str)]
        new = list(set(itertools.chain.from_iterable(texts)).difference(known))
        known.update(zip(new, map(_packed, self._tokenizer.encode_many(new)), strict=True))
        encoded = (b"".join(map(known.__getitem__, words)) for words in texts)
        parts = [next(encoded) if isinstance(span.content, str) else _packed(span.content) for span in spans]
        for word in new:
            if len(word) > MOST_KNOWN_CHARS:
                del known[word]
        return parts

    def _words(self, text: str) -> list[str]:
        if not self._by_word:
            return [text]
        # Several times faster, where each space begins a word; but wrapped lines would leave many words joined.
        if "\0" not in text and not _LOOSE_SPACE.search(text) and text.count("\n") * 100 <= len(text):
            return text.replace(" ", "\0 ").split("\0")
        return _WORDS.findall(text)


def _packed(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()
