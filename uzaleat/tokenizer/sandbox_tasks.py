"""Tries a tokenizer's unusual rules, in the sandbox. This file imports nothing of uzaLEAT.

The tokenizers library does not keep a stranger's rules from running for ever or filling the memory. Only the limits of
a process do that.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

MAX_GROWTH, SPARE_CHARS = 12, 64  # that a tokenizer's rules make of each byte, and besides; NFKC can make 11

IMPORTS = "tokenizers"  # all that it needs, since the sandbox can open no file


@functools.lru_cache(maxsize=4)
def _tokenizer(rules: str) -> Any:
    """A tokenizer with these rules, and a vocabulary that makes a token of each character."""
    import tokenizers

    model = {"type": "BPE", "vocab": {"\0": 0}, "merges": [], "unk_token": "\0"}
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(rules) | {"model": model}))


def _check_growth(before: int, after: int) -> None:
    if after > (most := MAX_GROWTH * before + SPARE_CHARS):
        raise ValueError(f"its rules make {after:,} characters of {before:,} bytes, and the limit is {most:,}")


def _try_encoding(rules: str, texts: list[str], controls_as_text: bool) -> None:
    tokenizer = _tokenizer(rules)
    tokenizer.encode_special_tokens = controls_as_text
    for text in texts:
        _check_growth(len(text.encode()), len(tokenizer.encode(text)))


def _try_decoding(rules: str, tokens: list[str]) -> None:
    _check_growth(len("".join(tokens).encode()), len(_tokenizer(rules).decoder.decode(tokens)))


TASKS: dict[str, Callable[..., object]] = {"encode": _try_encoding, "decode": _try_decoding}
