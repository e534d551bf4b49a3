"""Translates a chat template between Jinja and Go.

Neither is parsed for that. One is run on chats of marked messages, which shows the text that it puts around them, and
the other is written from those texts. `first_difference` then checks it on other chats.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.interop.ollama.go_template import quoted
from uzaleat.tokenizer import Message

Render = Callable[[Sequence[Message]], str]  # a chat that ends with the user's message, to its prompt

SYSTEM, DATE, DATE_END = "\ue000", "\ue001", "\ue002"  # in a frame: the system text, and a date's format between two
_MARK = "\ue003"
_PARTS = re.compile(f"({SYSTEM}|{DATE}.*?{DATE_END})", re.DOTALL)
_MONTHS = "January February March April May June July August September October November December"
_TURNS = "user", "assistant", "user", "assistant", "user"


class Frames(NamedTuple):
    """The texts between the messages of a prompt."""

    opening: str  # before the user's first message
    only_opening: str  # if that is also the last
    answering: str  # between the user's message and an earlier answer
    asking: str  # between an answer and the user's next message
    last_asking: str
    ending: str  # after the user's last message, up to where the model writes


class ChatFormat(NamedTuple):
    plain: Frames
    with_system: Frames
    trimmed: frozenset[str]  # the roles whose messages lose the white space around them


def _chat(system: str | None, texts: Sequence[str]) -> list[Message]:
    return [*([Message("system", system)] if system else []), *map(Message, _TURNS, texts)]


def _frames(render: Render, system: str | None) -> Frames:
    short, long = (render(_chat(system, [_MARK] * count)).split(_MARK) for count in (1, 5))
    if (len(short), len(long)) != (2, 6):
        raise UzaleatError("It does not write each message of a chat once, and as it is.")
    return Frames(long[0], short[0], long[1], long[2], long[4], long[5])


def format_of(render: Render) -> ChatFormat:
    """A template that refuses a system message is taken to leave it out."""
    plain = _frames(render, None)
    try:
        with_system, system = _frames(render, SYSTEM), f" {SYSTEM}\n"
    except UzaleatError:
        with_system, system = plain, ""
    texts = {"system": system, "assistant": " \ue004\n", "user": " \ue005\n"}
    padded = render(_chat(system, [_MARK, texts["assistant"], texts["user"]]))
    return ChatFormat(plain, with_system, frozenset(role for role, text in texts.items() if text not in padded))


def first_difference(one: Render, other: Render, system: str | None, awkward: bool = False) -> str | None:
    """Tells of the first chat for which two templates give different prompts. One that `one` refuses is passed over."""
    texts = ["Hi.", "Hello!", 'What is "{{ 1 + 1 }}"?', "It is\n2.", "Thanks"]
    texts = [f" {text}\n\n{text}\n" for text in texts] if awkward else texts
    for chat in (_chat(given, texts[:count]) for given in (None, system or "Be brief.") for count in (1, 3, 5)):
        try:
            wanted = one(chat)
        except UzaleatError:
            continue
        if wanted != (got := other(chat)):
            at = next((at for at, (a, b) in enumerate(zip(wanted, got, strict=False)) if a != b), len(wanted) - 1)
            shown = slice(max(at - 20, 0), at + 40)
            return f"{wanted[shown]!r} against {got[shown]!r}"
    return None


def _either(condition: str, yes: str, no: str, form: str) -> str:
    return yes if yes == no else form.format(condition=condition, yes=yes, no=no)


def _jinja_text(frame: str) -> str:
    def term(part: str) -> str:
        text = json.dumps(part.strip(DATE + DATE_END), ensure_ascii=False)
        return "system" if part == SYSTEM else f"strftime_now({text})" if part.startswith(DATE) else text

    return " + ".join(map(term, filter(None, _PARTS.split(frame)))) or '""'


def as_jinja(chat: ChatFormat, closing: str) -> str:
    """`closing` follows the last answer, and so is what the model learns to end with."""

    def either(condition: str, yes: str, no: str) -> str:
        return _either(condition, yes, no, "(({yes}) if {condition} else ({no}))")

    def trim(role: str) -> str:
        return " | trim" * (role in chat.trimmed)

    pairs = zip(map(_jinja_text, chat.with_system), map(_jinja_text, chat.plain), strict=True)
    text = Frames(*(either("system", *pair) for pair in pairs))
    opening, asking = (
        either("is_last", text.only_opening, text.opening),
        either("is_last", text.last_asking, text.asking),
    )
    lines = [
        "{%- set system = messages | selectattr('role', 'equalto', 'system') | map(attribute='content') "
        f"| join('\\n\\n'){trim('system')} %}}",
        "{%- for message in messages | rejectattr('role', 'equalto', 'system') | list %}",
        "  {%- set is_last = loop.revindex <= 2 %}",
        "  {%- if message.role != ['user', 'assistant'][loop.index0 % 2] %}",
        "    {{- raise_exception('the user and the assistant must take turns, and the user begin') }}",
        "  {%- elif message.role == 'user' %}",
        f"    {{{{- {either('loop.first', opening, asking)} }}}}",
        f"    {{{{- message.content{trim('user')} }}}}",
        "    {%- if add_generation_prompt or not loop.last %}",
        f"      {{{{- {either('is_last', text.ending, text.answering)} }}}}",
        "    {%- endif %}",
        "  {%- else %}",
        f"    {{{{- message.content{trim('assistant')} }}}}",
        f"    {{{{- {_jinja_text(closing)} if loop.last else '' }}}}",
        "  {%- endif %}",
        "{%- endfor %}",
    ]
    return "\n".join(lines)


def _month(letters: int | None) -> str:
    """Go has no arithmetic, so the name is picked by comparing."""
    names = enumerate(_MONTHS.split(), 1)
    cases = (f'(and (eq (slice $date 5 7) "{number:02}") "{name[:letters]}")' for number, name in names)
    return f"(or {' '.join(cases)})"


_GO_DATES = {"%Y": "(slice $date 0 4)", "%y": "(slice $date 2 4)", "%m": "(slice $date 5 7)"}
_GO_DATES |= {"%d": "(slice $date 8 10)", "%b": _month(3), "%B": _month(None)}


def _go_terms(part: str) -> list[str]:
    if not part.startswith(DATE):
        return ["$system" if part == SYSTEM else quoted(part)]
    pieces = [*filter(None, re.split("(%-?.)", part[1:-1]))]
    if unknown := [piece for piece in pieces if piece.startswith("%") and piece not in _GO_DATES]:
        raise UzaleatError(f"It writes the time with {unknown[0]}, and Ollama knows only the year, month and day.")
    return [_GO_DATES.get(piece) or quoted(piece) for piece in pieces]


def _go_text(frame: str) -> str:
    terms = [term for part in filter(None, _PARTS.split(frame)) for term in _go_terms(part)]
    return f"{{{{- {'print ' * (len(terms) > 1)}{' '.join(terms)} }}}}" if terms else ""


def _go_trim(name: str) -> list[str]:
    """Ollama's templates have no function for that."""
    spaces = '" " "\\n" "\\t" "\\r"'
    return [
        f"{{{{- range len {name} }}}}{{{{ if eq (slice {name} 0 1) {spaces} }}}}"
        f"{{{{ {name} = slice {name} 1 }}}}{{{{ else }}}}{{{{ break }}}}{{{{ end }}}}{{{{ end }}}}",
        f"{{{{- range len {name} }}}}{{{{ $end := len (slice {name} 1) }}}}{{{{ if eq (slice {name} $end) {spaces} }}}}"
        f"{{{{ {name} = slice {name} 0 $end }}}}{{{{ else }}}}{{{{ break }}}}{{{{ end }}}}{{{{ end }}}}",
    ]


def as_go(chat: ChatFormat, unthinking: ChatFormat | None = None) -> str:
    """A model that reasons has a second format, for a request with `think` off.

    An answer that comes last is left open, for the model to go on with. One that comes first, where Ollama has cut a
    long chat, is left out.
    """

    def either(condition: str, yes: str, no: str) -> str:
        return _either(condition, yes, no, "{{{{- if {condition} }}}}{yes}{{{{ else }}}}{no}{{{{ end }}}}")

    def texts(one: ChatFormat) -> list[str]:
        pairs = zip(map(_go_text, one.with_system), map(_go_text, one.plain), strict=True)
        return [either("$.System", *pair) for pair in pairs]

    def trim(role: str, name: str, indent: str) -> list[str]:
        return [indent + line for line in _go_trim(name) if role in chat.trimmed]

    pairs = zip(texts(unthinking or chat), texts(chat), strict=True)
    text = Frames(*(either("and $.IsThinkSet (not $.Think)", *pair) for pair in pairs))
    lines = [
        *["{{- $date := currentDate }}"] * ("$date" in "".join(text)),
        "{{- $system := .System }}",
        *trim("system", "$system", ""),
        '{{- $last := 0 }}{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $last = $i }}{{ end }}{{ end }}',
        '{{- $before := "" }}',
        "{{- range $i, $_ := .Messages }}",
        "  {{- $text := .Content }}",
        '  {{- if eq .Role "user" }}',
        *trim("user", "$text", "    "),
        "    {{- if not $before }}" + either("eq $i $last", text.only_opening, text.opening),
        '    {{- else if eq $before "user" }}{{ "\\n\\n" }}',
        "    {{- else }}" + either("eq $i $last", text.last_asking, text.asking),
        "    {{- end }}",
        "    {{- $text }}{{ $before = .Role }}",
        "    {{- if eq $i $last }}" + text.ending + "{{ end }}",
        '  {{- else if and (eq .Role "assistant") $before }}',
        *trim("assistant", "$text", "    "),
        '    {{- if and (eq $before "user") (lt $i $last) }}' + text.answering + "{{ end }}",
        # Ollama takes the tags of reasoning from the text around .Thinking.
        *["    {{- if false }}<think>{{ .Thinking }}</think>{{ end }}"] * bool(unthinking),
        "    {{- $text }}{{ $before = .Role }}",
        "  {{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)
