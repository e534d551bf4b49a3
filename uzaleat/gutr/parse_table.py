"""lark's parser for the grammar. Its table takes ten times longer to build than to read, so the cache keeps it."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import lark
from lark import Lark
from lark.grammar import Rule
from lark.lexer import TerminalDef

from uzaleat.system.cache import CacheFile

# The basic lexer reserves keywords everywhere, and compiles one pattern where the contextual one compiles dozens.
_OPTIONS: dict[str, Any] = {"start": "block", "parser": "lalr", "lexer": "basic", "propagate_positions": True}


@functools.cache
def gutr_parser() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    key = hashlib.sha256(f"{lark.__version__}\n{_OPTIONS}\n{grammar}".encode()).hexdigest()[:16]
    file = CacheFile(f"gutr/{key}.table")
    if stored := file.read():  # as JSON, since lark's own cache is a pickle, which could run code
        return Lark.load(json.loads(stored, object_pairs_hook=_with_number_keys))
    parser = Lark(grammar, **_OPTIONS)
    data, memo = parser.memo_serialize([TerminalDef, Rule])
    file.write(json.dumps({"data": data, "memo": memo}).encode())
    return parser


def _with_number_keys(pairs: list[tuple[str, Any]]) -> dict[int | str, Any]:
    """States and tokens go by numbers, which JSON has turned into strings."""
    return {int(key) if key.isdigit() else key: value for key, value in pairs}
