"""Parses tool calls in a chat template's own format, which it learns from how the template writes a few."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from uzaleat.tokenizer.dialogue import ToolCall

# These stand for the parts of a call, to see what a template puts between them.
NAME, KEYS, TEXTS, NUMBERS, ID = "zqname", ("zqkeya", "zqkeyb"), ("zqtexta", "zqtextb"), (70707, 80808), "zqid00001"
TOOLS = (
    {
        "type": "function",
        "function": {"name": NAME, "description": "d", "parameters": {"type": "object", "properties": {}}},
    },
)
_PARTS = re.compile("|".join([NAME, *KEYS, *TEXTS, *map(str, NUMBERS)]))
_WORD = re.compile(r"[\w.-]+(?: [\w.-]+)*")
_BARE_KEY = re.compile(r"(?<=[{,])\s*(\w+)\s*:")

Write = Callable[..., str]  # the text of a reply that makes those calls


def _refuse(what: str) -> NoReturn:
    raise ValueError(what)


JSON = json.JSONDecoder(parse_constant=_refuse)  # NaN is no JSON


class CallParser(Protocol):
    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and those. It raises ValueError if one is malformed."""


def _loose(*literals: str) -> re.Pattern[str]:
    """Matches any of them, the longest first, with any white space and any id. An empty one matches at the end."""

    def pattern(literal: str) -> str:
        return r"[\w-]*".join(r"\s*+".join(map(re.escape, "".join(part.split()))) for part in literal.split(ID))

    return re.compile("|".join(pattern(one) or r"\Z" for one in sorted(literals, key=len, reverse=True)))


def _skip_space(text: str, at: int) -> int:
    return len(text) - len(text[at:].lstrip())


class JsonCalls:
    """Each call is an object with its name and arguments, alone or in a list, between two marks that may be empty."""

    def __init__(self, before: str, after: str, key: str) -> None:
        self._before, self._after, self._key = before.strip(), after.strip(), key

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        calls, first = list[ToolCall](), text.index(self._before)
        at = first
        while 0 <= at < len(text):
            value, at = JSON.raw_decode(text, _skip_space(text, at + len(self._before)))
            if not text.startswith(self._after, at := _skip_space(text, at)):
                _refuse("it is not closed")
            for one in value if isinstance(value, list) else [value]:
                if not (isinstance(one, dict) and isinstance(one.get("name"), str) and self._key in one):
                    _refuse("it is no call")
                calls.append(ToolCall(one["name"], one[self._key]))
            at = text.find(self._before, at + len(self._after))
        return text[:first].strip(), calls


class DelimitedCalls:
    """A name, and then keys and values, with fixed text between each two: as in Python, in tags, or before JSON."""

    def __init__(self, write: Write) -> None:
        def between(*arguments: Sequence[Any]) -> list[str]:
            text = write(*(ToolCall(NAME, dict(zip(KEYS, values, strict=False)), ID) for values in arguments))
            return _PARTS.split(text)

        numbers, texts, bare = between(NUMBERS), between(TEXTS), between(())
        *openings, start, first, assign, further, _, end = numbers  # with `openings`, the name comes twice
        assign_text = texts[-4]
        self._quote = assign_text.removeprefix(assign).strip() if assign_text.startswith(assign) else ""
        self._assign = _loose(assign, *[assign_text] * (not self._quote))
        # The text after a name or a value says what comes next: a key, another call, or the end.
        self._after_name = {first: "key", bare[-1]: "end"}
        self._after_value = {further: "key", end: "end"}
        for follows, values in (self._after_name, ()), (self._after_value, NUMBERS[:1]):
            if len(parts := between(values, ())) == (place := len(bare) + 2 * len(values)) + len(bare) - 1:
                follows[parts[place - 1]] = "call"
        self._again = _loose(start) if openings else None
        self._start = _loose(numbers[0])

    def _value(self, text: str) -> Any:
        """Where the template quotes its strings, anything else must be a literal."""
        if self._quote not in ("", '"', "'") and text.count(self._quote) % 2 == 0:  # as Gemma's, whose keys are bare
            parts = enumerate(text.split(self._quote))
            text = "".join(json.dumps(part) if at % 2 else _BARE_KEY.sub(r'"\1":', part) for at, part in parts)
        with suppress(ValueError):
            return JSON.decode(text)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError), warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text.strip()), allow_nan=False))
        return _refuse("it is no value") if self._quote else text.strip()

    def _field(self, text: str, at: int, follows: dict[str, str], read: Callable[[str], Any]) -> tuple[Any, str, int]:
        """The shortest text from there that can be read and has one of `follows` after it; what is next, and where."""
        any_of, look = _loose(*follows), at
        while look <= len(text) and (found := any_of.search(text, look)):
            with suppress(ValueError):
                step = next(step for literal, step in follows.items() if _loose(literal).fullmatch(found[0]))
                return read(text[at : found.start()]), step, found.end()
            look = found.start() + 1
        _refuse("it is not closed")

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        def word(text: str) -> str:
            return text.strip() if _WORD.fullmatch(text.strip()) else _refuse("it is no name")

        opening = self._start.search(text) or _refuse("there is no call")
        calls, step, at = list[ToolCall](), "call", opening.end()
        while step == "call":
            if self._again:
                at = (self._again.search(text, at) or _refuse("it is not opened")).end()
            name, step, at = self._field(text, at, self._after_name, word)
            calls.append(ToolCall(name, {}))
            while step == "key":
                assign = self._assign.search(text, at) or _refuse("a key has no value")
                key = word(text[at : assign.start()])
                calls[-1].arguments[key], step, at = self._field(text, assign.end(), self._after_value, self._value)
        return text[: opening.start()].strip(), calls


def parser_for(write: Write) -> CallParser:
    """A template that writes no calls gets Hermes' format, which data often holds as plain text."""
    arguments = dict(zip(KEYS, TEXTS, strict=True))
    text = write(ToolCall(NAME, arguments, ID))
    for opening in re.finditer(r"[\[{]", text):
        with suppress(ValueError):
            value, end = JSON.raw_decode(text, opening.start())
            call = value[0] if isinstance(value, list) and value else value
            if isinstance(call, dict) and call.get("name") == NAME and NAME not in text[: opening.start()]:
                key = [*call][[*call.values()].index(arguments)]
                return JsonCalls(text[: opening.start()], text[end:], key)
    with suppress(ValueError):
        return DelimitedCalls(write)
    return JsonCalls("<tool_call>", "</tool_call>", "arguments")
