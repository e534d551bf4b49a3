"""Byte-level BPE as the tokenizers library spells it, and tokenizer.bin's encoding rule in those terms."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers

PROBE_CHARS = 1 << 10


def byte_characters() -> list[str]:
    """The character that stands for each byte: a printable one for itself, the others from U+0100 up, in order."""
    characters = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(character for character in characters if ord(character) > 255))
    return [chr(byte) if chr(byte) in characters else next(spare) for byte in range(256)]


def whole_text_backend(tokens: list[bytes]) -> Any:
    """Repeatedly joins the neighbours whose joined string has the lowest id, leftmost first, with no regard to words.

    The library ranks pairs, not joined strings, so every split of a token is listed as a merge. That ranks the splits
    of one token, where the rule has a tie, but two of them never meet: until a merge crosses its ends, a stretch of
    text is joined as it would be alone, so it passes through just one state of two parts.
    """
    alphabet = byte_characters()
    vocab = {token.decode("latin-1").translate(alphabet): index for index, token in enumerate(tokens)}
    sizes = sorted(set(map(len, vocab)))
    splits = ((token[:size], token[size:]) for token in vocab for size in sizes if size < len(token))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def is_plain_byte_level(backend: Any) -> bool:
    """Whether the text's bytes reach the model with nothing changed, added or picked out."""
    return (
        isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
        and not backend.pre_tokenizer.add_prefix_space
        and backend.normalizer is None
        and all(token.special for token in backend.get_added_tokens_decoder().values())
    )


def is_whole_text(backend: Any) -> bool:
    """Whether the merges alone decide the tokens, so that a token may span words."""
    return (
        is_plain_byte_level(backend)
        and not backend.pre_tokenizer.use_regex
        and isinstance(backend.model, tokenizers.models.BPE)
        and not (backend.model.continuing_subword_prefix or backend.model.end_of_word_suffix)
        and not backend.model.ignore_merges
    )


class Seams:
    """Where a whole-text tokenizer's input can be cut exactly: between two bytes that are neighbours in no token."""

    def __init__(self, backend: Any) -> None:
        byte_of = {character: byte for byte, character in enumerate(byte_characters())}
        pairs = {token[at : at + 2] for token in backend.get_vocab(False) for at in range(len(token) - 1)}
        self._open = np.ones((256, 256), bool)  # by the bytes before and after
        self._open[:, 0x80:0xC0] = False  # inside a character
        for before, after in (pair for pair in map(tuple, pairs) if byte_of.keys() >= set(pair)):
            self._open[byte_of[before], byte_of[after]] = False

    def cut(self, text: str, least: int, most: int) -> Iterator[str]:
        """Pieces that end at the first seam after `least` characters, or at `most` if there is none."""
        start = 0
        while start < len(text):
            end = self._first(text, start + least, min(start + most, len(text)))
            yield text[start:end]
            start = end

    def _first(self, text: str, first: int, last: int) -> int:
        for before in range(first - 1, last - 1, PROBE_CHARS):
            probe = text[before : min(before + PROBE_CHARS + 1, last)].encode()
            values = np.frombuffer(probe, np.uint8)
            if len(seams := np.flatnonzero(self._open[values[:-1], values[1:]])):
                return before + len(probe[: seams[0] + 1].decode())
        return last


def misread_tokens(backend: Any) -> dict[int, str]:
    """The added tokens, such as café, that the library's decoder takes for bytes, though those bytes are no text.

    Each is given with the spelling that does decode to it.
    """
    if not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
        return {}
    return {
        index: token.content.encode().decode("latin-1").translate(byte_characters())
        for index, token in backend.get_added_tokens_decoder().items()
        if not token.special and "\ufffd" in backend.decoder.decode([token.content])
    }
