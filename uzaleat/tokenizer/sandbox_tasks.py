"""What runs in the sandbox: chat templates and unusual tokenizer rules. This file imports nothing of uzaLEAT.

Neither Jinja's sandbox nor the tokenizers library keeps a stranger's rules from running for ever or filling the memory.
Only the limits of a process do that.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from jinja2 import Template

MAX_GROWTH, SPARE_CHARS = 12, 64  # that a tokenizer's rules make of each byte, and besides; NFKC can make 11

IMPORTS = {  # all that each subject needs, since the sandbox can open no file
    "chat template": "encodings.unicode_escape html pprint textwrap "
    "jinja2.constants jinja2.debug jinja2.ext jinja2.sandbox",
    "tokenizer": "tokenizers",
}

# These tags mark the answers for transformers, and write nothing.
_GENERATION = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    offered = {"raise_exception": _refuse, "strftime_now": time.strftime, "tools": None, "documents": None}
    return jinja.from_string(_GENERATION.sub(r"\1\2with\3", template), offered)


def render(template: str, variables: Mapping[str, object]) -> str:
    return _compiled(template).render(variables)


def _render_within(template: str, variables: Mapping[str, object], max_chars: int) -> str:
    if len(text := render(template, variables)) > max_chars:
        _refuse(f"it wrote {len(text):,} characters, and the limit is {max_chars:,}")
    return text


@functools.lru_cache(maxsize=4)
def _tokenizer(rules: str) -> Any:
    """A tokenizer with these rules, and a vocabulary that makes a token of each character."""
    import tokenizers

    model = {"type": "BPE", "vocab": {"\0": 0}, "merges": [], "unk_token": "\0"}
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(rules) | {"model": model}))


def _check_growth(before: int, after: int) -> None:
    if after > (most := MAX_GROWTH * before + SPARE_CHARS):
        _refuse(f"its rules make {after:,} characters of {before:,} bytes, and the limit is {most:,}")


def _try_encoding(rules: str, texts: list[str], controls_as_text: bool) -> None:
    tokenizer = _tokenizer(rules)
    tokenizer.encode_special_tokens = controls_as_text
    for text in texts:
        _check_growth(len(text.encode()), len(tokenizer.encode(text)))


def _try_decoding(rules: str, tokens: list[str]) -> None:
    _check_growth(len("".join(tokens).encode()), len(_tokenizer(rules).decoder.decode(tokens)))


TASKS: dict[str, Callable[..., object]] = {"render": _render_within, "encode": _try_encoding, "decode": _try_decoding}
