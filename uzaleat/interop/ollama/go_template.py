"""Runs a template in Go's text/template language as Ollama does, for chats without tools or images.

A template is a stranger's, so its size, its steps and its output are limited.
"""

import datetime
import json
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uzaleat.tokenizer import Message

MAX_CHARS, MAX_STEPS, MAX_DEPTH = 2**18, 2**16, 48

_QUOTED = r'"(?:[^"\\\n]|\\.)*+"|`[^`]*+`'
_ACTION = re.compile(rf"\{{\{{(-\s)?(/\*.*?\*/|(?:{_QUOTED}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_WORD = re.compile(rf"\s*+({_QUOTED}|:=|\)(?:\.\w+)*|[(|,=]|[$.\w-]+|\S)")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-7]{3}|.)")
_SHORT_ESCAPES = dict(zip('abfnrtv\\"', '\a\b\f\n\r\t\v\\"', strict=True))
_SPACES = " \t\r\n"
_CONSTANTS = {"true": True, "false": False, "nil": None}


class GoTemplateError(ValueError):
    pass


class _Nested(NamedTuple):
    """A pipeline in brackets, and the fields that are taken from its value."""

    commands: "Commands"
    fields: list[str]


Commands = list[list[str | _Nested]]


@dataclass
class _Action:
    kind: str  # if, range, with, break, continue, or empty for one that prints or assigns
    commands: Commands
    names: list[str]  # of the variables that it sets
    declares: bool
    body: "list[Node]" = field(default_factory=list)
    otherwise: "list[Node]" = field(default_factory=list)


Node = str | _Action


def _pieces(text: str) -> Iterator[str | list[str]]:
    """Plain text, and the words of each action."""
    at, trims = 0, False
    while (start := text.find("{{", at)) >= 0:
        if not (action := _ACTION.match(text, start)):
            raise GoTemplateError("an action is not closed")
        plain = text[at:start].lstrip(_SPACES) if trims else text[at:start]
        yield plain.rstrip(_SPACES) if action[1] else plain
        if not action[2].startswith("/*"):
            yield _WORD.findall(action[2].strip()) or ["nil"]
        at, trims = action.end(), bool(action[3])
    yield text[at:].lstrip(_SPACES) if trims else text[at:]


def _commands(words: Iterator[str], depth: int = 0) -> _Nested:
    commands: Commands = [[]]
    for word in words:
        if word.startswith(")") and depth:
            return _Nested(commands, word.split(".")[1:])
        if word == "|":
            commands.append([])
        else:
            commands[-1].append(_commands(words, _deeper(depth)) if word == "(" else word)
    if depth:
        raise GoTemplateError("a bracket is not closed")
    return _Nested(commands, [])


def _deeper(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise GoTemplateError(f"it nests more than {MAX_DEPTH} deep")
    return depth + 1


def _action(words: list[str], pieces: Iterator[str | list[str]], depth: int) -> _Action:
    if words[0] in ("define", "template", "block"):
        raise GoTemplateError(f"uzaLEAT does not implement {words[0]}")
    kind = words.pop(0) if words[0] in ("if", "range", "with", "break", "continue") else ""
    sign = next((at for at, word in enumerate(words[:4]) if word in (":=", "=")), -1)
    names = words[: max(sign, 0) : 2]
    action = _Action(kind, _commands(iter(words[sign + 1 :])).commands, names, sign > 0 and words[sign] == ":=")
    if kind in ("if", "range", "with"):
        action.body, ending = _block(pieces, _deeper(depth))
        if ending[:1] == ["else"] and ending[1:]:  # `else if` shares its end
            action.otherwise = [_action(ending[1:], pieces, _deeper(depth))]
        elif ending == ["else"]:
            action.otherwise, ending = _block(pieces, _deeper(depth))
        if not ending:
            raise GoTemplateError(f"its {kind} has no end")
    return action


def _block(pieces: Iterator[str | list[str]], depth: int) -> tuple[list[Node], list[str]]:
    """With the `else` or `end` that closes it."""
    nodes: list[Node] = []
    for piece in pieces:
        if isinstance(piece, list) and piece[0] in ("else", "end"):
            return nodes, piece
        nodes.append(piece if isinstance(piece, str) else _action(piece, pieces, depth))
    return nodes, []


def _unescaped(found: re.Match[str]) -> str:
    code = found[1]
    return _SHORT_ESCAPES[code] if len(code) == 1 else chr(int(code, 8) if code[0].isdigit() else int(code[1:], 16))


def quoted(text: str) -> str:
    """As a string of Go, with nothing in it that a Modelfile would drop or end at."""
    short = {character: f"\\{code}" for code, character in _SHORT_ESCAPES.items()}
    return '"' + "".join(short.get(c) or (c if c.isprintable() and c < "\u0800" else _kept(c)) for c in text) + '"'


def _kept(character: str) -> str:
    return f"\\u{ord(character):04x}" if character <= "\uffff" else f"\\U{ord(character):08x}"


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        raise GoTemplateError("it prints a whole list or message")
    return value if isinstance(value, str) else "<no value>" if value is None else json.dumps(value)


def _printf(form: str, *values: Any) -> str:
    left = iter(values)
    verbs: dict[str, Callable[[Any], str]] = {"s": _shown, "v": _shown, "d": _shown, "q": quoted}
    if len(values) * max(map(len, map(_shown, values)), default=0) > MAX_CHARS:
        raise GoTemplateError("it writes too much")
    return re.sub("%(.)", lambda found: "%" if found[1] == "%" else verbs[found[1]](next(left)), form)


def _index(value: Any, *places: Any) -> Any:
    for place in places:
        value = value[place]
    return ord(value) if isinstance(value, str) and places and len(value) == 1 else value


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "eq": lambda one, *others: one in others,
    "not": operator.not_,
    **{name: getattr(operator, name) for name in ("ne", "lt", "le", "gt", "ge")},
    "len": len,
    "index": _index,
    "slice": lambda value, first=0, last=None: value[first:last],
    "print": lambda *values: _printf("%v" * len(values), *values),
    "printf": _printf,
    "json": lambda value: json.dumps(value or None if isinstance(value, list) else value, ensure_ascii=False),
    "currentDate": lambda *_: datetime.date.today().isoformat(),
    "yesterdayDate": lambda *_: (datetime.date.today() - datetime.timedelta(1)).isoformat(),
}


class _Run:
    def __init__(self, root: dict[str, Any], ends_at_response: bool) -> None:
        self.written, self._steps, self._ends_at_response = "", 0, ends_at_response
        self._variables: list[list[Any]] = [["$", root]]  # a stack of names and values

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS or len(self.written) > MAX_CHARS:
            raise GoTemplateError("it takes too many steps, or writes too much")

    def _variable(self, name: str) -> list[Any]:
        for variable in self._variables[::-1]:
            if variable[0] == name:
                return variable
        raise GoTemplateError(f"it never declares {name:.60}")

    def _operand(self, word: str | _Nested, dot: Any) -> Any:
        self._step()
        if isinstance(word, _Nested):
            value, fields = self._pipeline(word.commands, dot), word.fields
        elif word[0] in "$.":
            name, *fields = word.split(".")
            value = self._variable(name)[1] if name else dot
        elif word[0] in '"`':
            return _ESCAPE.sub(_unescaped, word[1:-1]) if word[0] == '"' else word[1:-1]
        elif word in _CONSTANTS:
            return _CONSTANTS[word]
        else:
            return int(word) if word.lstrip("-").isdigit() else self._command([word], [], dot)
        for name in filter(None, fields):
            value = value.get(name)
        return value

    def _command(self, words: list[str | _Nested], piped: list[Any], dot: Any) -> Any:
        first, *rest = words
        if not (isinstance(first, str) and first[0].isalpha()) or first in _CONSTANTS:
            return self._operand(first, dot)
        if first in ("and", "or"):  # which stop at the operand that decides
            for word in rest:
                if bool(value := self._operand(word, dot)) == (first == "or"):
                    return value
            return piped[0] if piped else value
        if first not in _FUNCTIONS:
            raise GoTemplateError(f"uzaLEAT does not implement its function {first:.60}")
        value = _FUNCTIONS[first](*(self._operand(word, dot) for word in rest), *piped)
        if isinstance(value, str) and len(value) > MAX_CHARS:
            raise GoTemplateError("it writes too much")
        return value

    def _pipeline(self, commands: Commands, dot: Any) -> Any:
        piped: list[Any] = []
        for words in commands:
            piped = [self._command(words, piped, dot)]
        return piped[0]

    def _set(self, action: _Action, *values: Any) -> None:
        for name, value in zip(reversed(action.names), reversed(values), strict=False):
            if action.declares:
                self._variables.append([name, value])
            else:
                self._variable(name)[1] = value

    def block(self, nodes: list[Node], dot: Any) -> str:
        """Says how it was left early: by break or continue, or at the response."""
        for node in nodes:
            self._step()
            if isinstance(node, str):
                self.written += node
            elif node.kind in ("break", "continue"):
                return node.kind
            elif self._ends_at_response and not node.kind and ".Response" in node.commands[0]:
                self.written += _shown(self._pipeline(node.commands, dot))
                return "response"
            elif node.kind:
                depth, left = len(self._variables), self._branch(node, self._pipeline(node.commands, dot), dot)
                del self._variables[depth:]
                if left:
                    return left
            elif node.names:
                self._set(node, self._pipeline(node.commands, dot))
            else:
                self.written += _shown(self._pipeline(node.commands, dot))
        return ""

    def _branch(self, action: _Action, value: Any, dot: Any) -> str:
        if not value:
            return self.block(action.otherwise, dot)
        if action.kind != "range":
            self._set(action, value)
            return self.block(action.body, value if action.kind == "with" else dot)
        depth = len(self._variables)
        for number, item in enumerate(range(value) if isinstance(value, int) else value):
            self._step()
            del self._variables[depth:]
            self._set(action, number, item)
            if (left := self.block(action.body, item)) in ("break", "response"):
                return left * (left == "response")
        return ""


class GoTemplate:
    """Raises GoTemplateError for a template that is damaged, too costly, or beyond what is implemented."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARS:
            raise GoTemplateError(f"it has more than {MAX_CHARS:,} characters")
        pieces = list(_pieces(text))
        words = (word for piece in pieces if isinstance(piece, list) for word in piece if word[0] in "$.)")
        self._fields = {name.lower() for word in words for name in word.split(".")}
        if not self._fields & {"messages", "response"}:
            pieces.append([".Response"])
        self._nodes, ending = _block(iter(pieces), 0)
        if ending:
            raise GoTemplateError(f"it has an {ending[0]} too many")

    def prompt(self, messages: Sequence[Message], thinks: bool | None = None) -> str:
        """`thinks` is the request's `think`. Ollama turns that on for a template that writes reasoning."""
        thinks = True if thinks is None and "thinking" in self._fields else thinks
        shared = {"Think": bool(thinks), "IsThinkSet": thinks is not None, "ThinkLevel": "", "Tools": []}
        turns: list[dict[str, Any]] = []
        for message in messages:
            if turns and turns[-1]["Role"] == message.role:
                turns[-1]["Content"] += "\n\n" + message.content
            else:
                turns.append({"Role": message.role, "Content": message.content, "Thinking": "", "ToolCalls": []})
        if "messages" in self._fields:
            system = "\n\n".join(message.content for message in messages if message.role == "system")
            return self._run(shared | {"System": system, "Messages": turns, "Response": ""}, False)
        # Without .Messages it is run for each exchange, and for the last only up to the response.
        blank = shared | dict.fromkeys(("System", "Prompt", "Response"), "")
        written, exchange = "", dict(blank)
        for turn in turns:
            name = {"system": "System", "user": "Prompt"}.get(turn["Role"], "Response")
            if name != "Response" and (exchange["Response"] or (name == "System" and exchange["Prompt"])):
                written, exchange = written + self._run(exchange, False), dict(blank)
            exchange[name] = turn["Content"]
        return written + self._run(exchange, True)

    def _run(self, root: dict[str, Any], ends_at_response: bool) -> str:
        run = _Run(root, ends_at_response)
        try:
            run.block(self._nodes, root)
        except GoTemplateError:
            raise
        except Exception as error:  # its operands may be of any type and size
            raise GoTemplateError(f"it fails ({error!r:.100})") from error
        return run.written
