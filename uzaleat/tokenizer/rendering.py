"""Runs a chat template on real messages, and finds what the model must write. It runs in the sandbox.

A template is a black box. So an answer's text is found by rendering the dialogue twice: up to its generation prompt,
and with the answer. This file imports nothing of uzaLEAT.
"""

import bisect
import datetime
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from jinja2 import Environment

MAX_DIALOGUE_CHARS = 2**22
MAX_FRAME_CHARS, MAX_CHARS_PER_MESSAGE, MAX_GROWTH = 2**16, 2**8, 8  # what it writes: those, and times the dialogue
MAX_HISTORY_EXCHANGES = 32  # before an answer that needs a sequence of its own; more would take quadratic time
MAX_SEQUENCES_CHARS = 2**24
MAX_PREFILL_CHARS = 64  # of a generation prompt, that the template leaves out once the answer is there

# All that it needs, since the sandbox can open no file.
IMPORTS = "encodings.unicode_escape html pprint textwrap jinja2.constants jinja2.debug jinja2.ext jinja2.sandbox"

_GENERATION = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")  # marks answers for transformers
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]")
# A model whose prompt opens its reasoning writes only the closing tag.
_THOUGHT = re.compile(r"(?:\s*<think>|(?!.*<think>)(?=.*?\n</think>\n))(.*?)</think>\s*", re.DOTALL)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_STAND_INS = range(0xA000, 0xA48D), range(0x20000, 0x2A6E0)  # rare letters, which no change of case or repr() alters

Json = dict[str, Any]
Piece = tuple[str, bool, bool, bool]  # text; whether it is a control token, is scored, and opens a user's message


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
    """As in transformers. Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, **more)


def _reasoning(answer: Json) -> str:
    thought = _THOUGHT.match(answer["content"])
    return str(answer.get("thinking", thought[1] if thought else "")).strip()


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


@functools.cache
def _environment() -> "Environment":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    verdicts: dict[tuple[type, str], bool] = {}

    class Quick(ImmutableSandboxedEnvironment):
        """With the same rules. Checking each attribute afresh would take most of a rendering's time."""

        def getattr(self, obj: Any, attribute: str) -> Any:
            if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            return super().getattr(obj, attribute)

        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            if (key := (type(obj), attr)) not in verdicts:
                verdicts[key] = super().is_safe_attribute(obj, attr, value)
            return verdicts[key]

    jinja = Quick(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = _tojson
    return jinja


class Template:
    def __init__(self, text: str, variables: Json, controls: list[str], stops: list[str]) -> None:
        from jinja2 import TemplateSyntaxError

        try:
            self.compiled = _environment().from_string(_GENERATION.sub(r"\1\2with\3", text))
        except TemplateSyntaxError as error:
            _refuse(f"line {error.lineno}: {error.message}")
        self.variables = {"raise_exception": _refuse, "documents": None} | variables
        self.written = text + json.dumps([variables, controls], ensure_ascii=False)
        self.control, self.stop = re.compile(_any_of(controls)), re.compile(_any_of(stops))
        # What could begin a control token in a message, whatever the template does to it: every < and [, but for
        # the tags that the template names itself, such as </think>.
        tags = {tag for tag in _TAG.findall(text) if not self.control.search(tag)}
        tags -= {control[: len(tag)] for tag in tags for control in controls}
        self.tags, self.openers = tuple(tags), sorted({control[0] for control in controls})
        begins = [f"{re.escape(one[0])}(?={re.escape(one[1:])})" for one in controls if one[0] not in "<["]
        for opener in {"<", "["}.intersection(self.openers):
            begins.append(f"{re.escape(opener)}(?!{_any_of([tag[1:] for tag in tags if tag[0] == opener])})")
        self.hidden = re.compile("|".join(begins) or "(?!)")

    @functools.cached_property
    def ignored(self) -> set[str]:
        """The parts of a dialogue that change nothing in what it writes."""

        def text(messages: list[Json], tools: list[Json] | None = None) -> str | None:
            probe = Conversation(self, {"messages": messages, "tools": tools}, "2000-01-01")
            with suppress(Exception):  # then so will a real dialogue fail, with the template's reason
                return probe.render(probe.messages, prompts=False)
            return None

        def saying(role: str, content: str = "x", **more: Any) -> Json:
            return {"role": role, "content": content} | more

        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        function = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
        user, answer, calling = saying("user"), saying("assistant"), saying("assistant", tool_calls=[call])
        thought, plain = {"reasoning_content": "y"}, text([user, answer])
        pairs = {
            "spaces": (plain, text([saying("user", " x"), answer])),
            "answers": (plain, text([user, saying("assistant", "y")])),
            "reasoning": (plain, text([user, answer | thought])),
            "reasoning beside a call": (text([user, calling]), text([user, calling | thought])),
            "tools": (plain, text([user, answer], [{"type": "function", "function": function}])),
            "tool calls": (plain, text([user, calling])),
            "tool results": [text([user, calling, saying("tool", x, tool_call_id=call["id"]), answer]) for x in "xy"],
            "later system": [text([user, answer, saying("system", x), user, answer]) for x in "xy"],
        }
        return {part for part, (one, other) in pairs.items() if one and one == other}


@dataclass
class Sequence:
    text: str
    scored: list[tuple[int, int]]
    openings: dict[int, int] = field(default_factory=dict)  # where the user's messages begin, by their numbers


class Conversation:
    """One dialogue under a template. Its texts hold stand-ins for hidden characters, until `pieces` restores those."""

    def __init__(self, template: Template, dialogue: Json, day: str | None, hides: bool = True) -> None:
        self._template, self._hides, self.losses = template, hides, set[str]()
        flat = json.dumps(dialogue, ensure_ascii=False)
        if len(flat) > MAX_DIALOGUE_CHARS:
            _refuse(f"the dialogue is over the limit of {MAX_DIALOGUE_CHARS:,} characters")
        self._most = MAX_FRAME_CHARS + MAX_CHARS_PER_MESSAGE * len(dialogue["messages"]) + MAX_GROWTH * len(flat)
        self.spells_control = bool(template.control.search(flat))
        free = (c for c in map(chr, itertools.chain(*_STAND_INS)) if c not in flat and c not in template.written)
        self._mark, *stand_ins = itertools.islice(free, len(template.openers) + 1)
        self._stand_ins, self.hid = dict(zip(template.openers, stand_ins, strict=True)), dict[str, str]()

        now = datetime.datetime.fromisoformat(day) if day else datetime.datetime.now()
        self._variables: Json = template.variables | {"strftime_now": now.strftime}
        self._variables["tools"] = self._hidden(dialogue.get("tools"))
        self._learned = [m["role"] == "assistant" and m.get("weight", 1) for m in dialogue["messages"]]
        self.messages = [self._hidden(self._with_reasoning(message)) for message in dialogue["messages"]]
        # One that begins with a tag that the template names may be a tool's result.
        self._users = [
            number
            for number, message in enumerate(self.messages)
            if message["role"] == "user"
            and (text := message["content"].lstrip())
            and not text.startswith(template.tags)
        ]
        self._user_set = set(self._users)

    def _with_reasoning(self, message: Json) -> Json:
        """Templates know reasoning by two names, and transformers gives both."""
        message = {key: value for key, value in message.items() if key != "weight"}
        is_plain = message["role"] == "assistant" and "reasoning_content" not in message
        part = "reasoning beside a call" if "tool_calls" in message else "reasoning"
        if is_plain and (thought := _THOUGHT.match(message["content"])) and part not in self._template.ignored:
            message = message | {"content": thought.string[thought.end() :], "reasoning_content": thought[1].strip()}
        return message | {"thinking": message["reasoning_content"]} if "reasoning_content" in message else message

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._template.hidden.sub(self._stand_in, value) if self._hides else value
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        return list(map(self._hidden, value)) if isinstance(value, list) else value

    def _stand_in(self, found: re.Match[str]) -> str:
        if (stand_in := self._stand_ins[found[0]]) not in self.hid:
            self.hid[stand_in] = self.hid[json.dumps(stand_in)[1:-1]] = found[0]  # as tojson may write it
        return stand_in

    def render(self, messages: list[Json], prompts: bool, **defaults: Any) -> str:
        text = self._template.compiled.render(
            defaults | self._variables, messages=messages, add_generation_prompt=prompts
        )
        if len(text) > self._most:
            _refuse(f"it wrote {len(text):,} characters, and the limit is {self._most:,}")
        return text

    def _picked(self, numbers: list[int], marked: bool = False) -> list[Json]:
        """If `marked`, the text of each user's message begins with a mark, which shows where the template puts it."""
        picked = []
        for number in numbers:
            message = self.messages[number]
            if marked and number in self._user_set:
                text = message["content"]
                at = len(text) - len(text.lstrip()) if "spaces" in self._template.ignored else 0  # it would stop a trim
                message = message | {"content": text[:at] + self._mark + text[at:]}
            picked.append(message)
        return picked

    def _history(self, first: int, last: int) -> list[int]:
        """The numbers of the messages from a user's `first` until `last`, after those that precede any user's."""
        head = min(self._users[0] if self._users else 0, first)
        return [*range(head), *range(first, last)]

    def prompt(self, numbers: list[int], whole: str = "") -> Sequence:
        """Up to where the next answer begins. If `whole`, which has that answer, agrees, it saves a rendering."""
        parts = self.render(self._picked(numbers, marked=True), prompts=True).split(self._mark)
        text, users = "".join(parts), [number for number in numbers if number in self._user_set]
        if not whole.startswith(text) and text != (real := self.render(self._picked(numbers), prompts=True)):
            return Sequence(real, [])  # the marks have misled the template
        places = itertools.accumulate(map(len, parts))
        return Sequence(text, [], dict(zip(users, places, strict=False)) if len(parts) == len(users) + 1 else {})

    def _answered(self, first: int, number: int) -> Sequence:
        """The generation prompt of that answer, and then what the model must write."""
        before, answer = self._history(first, number), self.messages[number]
        whole = self.render(self._picked([*before, number]), prompts=False)
        prompt = self.prompt(before, whole)
        if not whole.startswith(prompt.text) and "thinking" in answer:  # the prompt may have closed the reasoning
            plain = {key: value for key, value in answer.items() if key not in ("reasoning_content", "thinking")}
            if whole.startswith(opened := self.render(self._picked(before), prompts=True, enable_thinking=True)):
                prompt.text = opened  # which is how such an answer is generated
                self.losses.add("opened")
            elif (without := self.render([*self._picked(before), plain], prompts=False)).startswith(prompt.text):
                whole = without
        written = whole[len(prompt.text) :] if whole.startswith(prompt.text) else self._spliced(number)
        if stop := self._template.stop.search(written):
            written = written[: stop.end()]
        if not written:
            _refuse("it leaves out an answer")
        if _reasoning(answer) not in written:
            self.losses.add("reasoning")
        if "tool_calls" in answer and answer["content"].rpartition("</think>")[2].strip() not in written:
            self.losses.add("text")
        return Sequence(prompt.text + written, [(len(prompt.text), len(prompt.text + written))], prompt.openings)

    def _spliced(self, number: int) -> str:
        """An answer's text, where the template writes its prompt in another way once the answer is there."""
        before = self._history(first := self._opening(number), min(first + 1, number))
        prompt = self.render(self._picked(before, marked=True), prompts=True).rpartition(self._mark)[2]
        whole = self.render(self._picked([*before, number], marked=True), prompts=False).rpartition(self._mark)[2]
        shared = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        tags = itertools.chain(_TAG.finditer(whole), self._template.control.finditer(whole))
        shared = min([shared, *(tag.start() for tag in tags if tag.start() < shared < tag.end())])
        if len(prompt) - shared > MAX_PREFILL_CHARS:
            _refuse("it writes the turns before an answer in two ways, so the answer's start cannot be found")
        written = whole[shared:]
        if prompt.rstrip().endswith("<think>") and "</think>" not in written:  # it opens reasoning, and writes none
            return f"{_reasoning(self.messages[number])}\n</think>\n\n{written.lstrip()}"
        return written

    def _place_in(self, whole: Sequence, number: int) -> tuple[int, int] | None:
        """Where an answer stands in `whole` just as it would be generated. Only its own exchange is rendered."""
        first = self._opening(number)
        if first not in whole.openings:
            return None
        own, head = self._answered(first, number), whole.openings[self._users[0]]
        shift, ((begin, end),) = whole.openings[first] - head, own.scored
        stands = whole.text.startswith(own.text[:head]) and whole.text.startswith(own.text[head:], head + shift)
        return (begin + shift, end + shift) if stands else None

    def _opening(self, number: int, exchanges: int = 1) -> int:
        """The user's message that many exchanges back."""
        earlier = bisect.bisect(self._users, number) - exchanges
        return self._users[earlier] if earlier >= 0 else 0

    def _check_parts(self, messages: list[Json]) -> None:
        """A dialogue makes no sense without some of its parts, and can do without others."""
        ignored, roles = self._template.ignored, [message["role"] for message in messages]
        if "answers" in ignored:
            _refuse("it does not write an answer's text")
        needed = {"tool calls": any("tool_calls" in message for message in messages), "tool results": "tool" in roles}
        if lacking := [part for part, is_there in needed.items() if is_there and part in ignored]:
            _refuse(f"it writes no {lacking[0]} (--template chatml does)")
        wanted = {"tools": self._variables["tools"], "later system": "system" in roles[1:]}
        self.losses.update(part for part, is_there in wanted.items() if is_there and part in ignored)

    def sequences(self) -> list[Sequence]:
        """One for the last answer, and one for each earlier answer that no later sequence holds as it is generated."""
        answers = [number for number, is_learned in enumerate(self._learned) if is_learned and number]
        if not answers:
            _refuse("no message comes before its answer")
        self._check_parts(self.messages[: answers[-1] + 1])
        found, room = [whole := self._answered(0, answers.pop())], MAX_SEQUENCES_CHARS
        for number in reversed(answers):
            is_rewriting = len(whole.scored) == 1 and len(found) > 2  # then a look in `whole` would be wasted
            if not is_rewriting and (place := self._place_in(whole, number)):
                whole.scored.append(place)
                continue
            try:
                own = self._answered(self._opening(number, MAX_HISTORY_EXCHANGES + 1), number)
            except ValueError:
                if any(message["role"] == "user" for message in self.messages[:number]):
                    raise
                continue  # a greeting, for which this template has no prompt
            if later := next((one for one in (whole, found[-1]) if one.text.startswith(own.text)), None):
                later.scored += own.scored
            elif (room := room - len(own.text)) < 0:
                _refuse(
                    f"its answers need sequences of their own, over the limit of {MAX_SEQUENCES_CHARS:,} characters"
                )
            else:
                found.append(own)
        return found[::-1]

    def pieces(self, sequence: Sequence) -> Iterator[Piece]:
        text, openings = sequence.text, set(sequence.openings.values())
        controls = dict(found.span() for found in self._template.control.finditer(text))
        bounds = sorted(itertools.chain(*sequence.scored))
        for start, end in itertools.pairwise(sorted({0, len(text), *controls, *controls.values(), *bounds, *openings})):
            piece = text[start:end]
            for stand_in, character in self.hid.items():
                piece = piece.replace(stand_in, character)
            yield piece, controls.get(start) == end, bisect.bisect(bounds, start) % 2 == 1, start in openings


@functools.lru_cache(maxsize=4)
def _template(rules: str) -> Template:
    return Template(*json.loads(rules))


def _as_text(
    template: Template, dialogue: Json, day: str | None, make: Callable[[Conversation], list[Sequence]]
) -> tuple[list[list[Piece]], list[str]]:
    """The template gets the messages just as they are, unless that puts a control token where there would be none."""

    def made(conversation: Conversation) -> tuple[list[list[Piece]], list[str]]:
        return [list(conversation.pieces(one)) for one in make(conversation)], sorted(conversation.losses)

    def controls(sequences: list[list[Piece]]) -> list[str]:
        return [text for pieces in sequences for text, is_control, *_ in pieces if is_control]

    safe = made(hiding := Conversation(template, dialogue, day))
    if not hiding.hid or hiding.spells_control:
        return safe
    real = made(Conversation(template, dialogue, day, hides=False))
    return real if controls(real[0]) == controls(safe[0]) else safe


def _prompt(rules: str, dialogue: Json) -> list[Piece]:
    numbers = list(range(len(dialogue["messages"])))
    return _as_text(_template(rules), dialogue, None, lambda conversation: [conversation.prompt(numbers)])[0][0]


def _lay_out(rules: str, dialogues: list[Json], day: str | None) -> list[Any]:
    """For each dialogue, the pieces of its sequences and what the template leaves out; or why it is refused."""

    def laid_out(dialogue: Json) -> Any:
        try:
            return _as_text(template, dialogue, day, Conversation.sequences)
        except MemoryError:
            raise
        except Exception as error:
            return str(error)[:200] or type(error).__name__

    template = _template(rules)
    return list(map(laid_out, dialogues))


TASKS: dict[str, Callable[..., object]] = {"prompt": _prompt, "lay out": _lay_out}
