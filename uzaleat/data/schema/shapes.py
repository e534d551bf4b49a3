"""The shapes of rows: which columns hold the text, and how they become a record."""

from dataclasses import dataclass
from typing import Any

from uzaleat.data.records import BadRecordError, Choice, Record
from uzaleat.data.schema.fields import as_text, filled, is_options, lookup, read_answer, read_options
from uzaleat.data.schema.messages import (
    SIDE_KEYS,
    awaits_answer,
    check_no_media,
    is_turns,
    read_turns,
    with_side_fields,
)
from uzaleat.data.source import Source
from uzaleat.tokenizer.dialogue import Message

# In each list, the first that a row has is taken.
DIALOGUE_KEYS = ("messages", "conversations", "conversation", "dialogue", "chat")
PROMPT_KEYS = (
    *("instruction", "prompt", "question", "query", "input", "text", "content"),
    *("problem", "message", "context", "src", "source", "user", "human"),
)
ANSWER_KEYS = (
    *("output", "completion", "answer", "response", "solution", "summary", "target"),
    *("label", "reply", "tgt", "assistant", "bot", "model"),
)
TEXT_KEYS = ("text", "content")
OPTIONS_KEYS, CHOSEN_KEYS = ("options", "choices"), ("answer", "label")
DETAIL_KEYS = ("input", "context")  # Alpaca's and Dolly's: they follow the prompt
QUESTION_KEYS = ("question", "query", "problem")  # which follow an instruction
REPLY_KEYS = ("output", "completion", "answer", "response")  # which follow a dialogue that the user ends
MAX_CHOICE_CHARS = 1 << 20  # an encoder's batch holds each of its choices whole, before it trims them


@dataclass(frozen=True)
class Text:
    key: str

    def __str__(self) -> str:
        return "text" if self.key == "text" else f"text ({self.key})"

    @property
    def needed(self) -> tuple[str, ...]:
        return (self.key,)

    keys = needed

    def read(self, row: dict[str, Any]) -> Record:
        return as_text(lookup(row, self.key), self.key)


@dataclass(frozen=True)
class Turns:
    key: str

    def __str__(self) -> str:
        return f"dialogue ({self.key})"

    @property
    def needed(self) -> tuple[str, ...]:
        return (self.key,)

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key, *SIDE_KEYS)

    def read(self, row: dict[str, Any]) -> Record:
        return _dialogue(filled(row), read_turns(lookup(row, self.key), self.key))


@dataclass(frozen=True)
class Pair:
    prompt: str
    answer: str
    details: tuple[str, ...]

    def __str__(self) -> str:
        return f"prompt and answer ({self.prompt}, {self.answer})"

    @property
    def needed(self) -> tuple[str, ...]:
        return (self.prompt, self.answer)

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.needed, *self.details, *SIDE_KEYS)

    def read(self, row: dict[str, Any]) -> Record:
        fields = filled(row)
        prompt, answer = lookup(row, self.prompt), lookup(row, self.answer)
        if is_turns(prompt):
            turns = read_turns(prompt, self.prompt)
        else:
            turns = [Message("user", _detailed(as_text(prompt, self.prompt), fields, self.details))]
        if is_turns(answer):
            replies = read_turns(answer, self.answer)
            turns = replies if replies[: len(turns)] == turns else turns + replies  # some repeat the prompt
        else:
            turns.append(Message("assistant", as_text(answer, self.answer)))
        return _dialogue(fields, turns)


@dataclass(frozen=True)
class MultipleChoice:
    prompt: str
    options: str
    answer: str
    details: tuple[str, ...]

    def __str__(self) -> str:
        return f"choice ({self.prompt}, {self.options}, {self.answer})"

    @property
    def needed(self) -> tuple[str, ...]:
        return (self.prompt, self.options, self.answer)

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.needed, *self.details)

    def read(self, row: dict[str, Any]) -> Record:
        prompt = _detailed(as_text(lookup(row, self.prompt), self.prompt), filled(row), self.details)
        options = read_options(lookup(row, self.options), self.options)
        if len(prompt) + sum(map(len, options)) > MAX_CHOICE_CHARS:
            raise BadRecordError(f"a choice is longer than the limit of {MAX_CHOICE_CHARS:,} characters")
        return Choice(prompt, options, read_answer(lookup(row, self.answer), options, self.answer))


Shape = Text | Turns | Pair | MultipleChoice  # each reads its `keys`, and cannot do without those `needed`


def as_row(value: Any) -> dict[str, Any]:
    """A parsed value as columns: a bare string is a text, and a bare list of turns a dialogue."""
    if isinstance(value, BadRecordError):
        raise value
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if is_turns(value):
        return {"messages": value}
    raise BadRecordError("not an object, a string or a list of messages")


def recognise(row: dict[str, Any], source: Source, fields: dict[str, Any] | None = None) -> Shape | None:
    """The shape that the names in one row suggest, given the user's key flags. `fields` are those to choose among."""
    fields = filled(row) if fields is None else fields

    def pick(flag: str | None, keys: tuple[str, ...], taken: str | None = None) -> str | None:
        if flag:
            return flag if lookup(row, flag) is not None else None
        for key in keys:
            if key in fields and key != taken:
                return key
        return None

    if source.text_key:
        key = pick(source.text_key, ())
        return (Turns if is_turns(lookup(row, key)) else Text)(key) if key else None
    wants_pair = source.input_key or source.output_key
    if not wants_pair:
        for key in DIALOGUE_KEYS:
            if (turns := fields.get(key)) and (is_turns(turns) or (isinstance(turns, str) and turns.startswith("["))):
                reply = pick(None, REPLY_KEYS)
                return Pair(key, reply, ()) if reply and awaits_answer(turns) else Turns(key)
    prompt = pick(source.input_key, PROMPT_KEYS, source.output_key)
    answer = pick(source.output_key, ANSWER_KEYS, source.input_key)
    if prompt and answer:
        details = () if source.input_key else tuple(key for key in DETAIL_KEYS if key not in (prompt, answer))
        if prompt in ("instruction", "prompt") and not source.input_key:
            asked = (key for key in QUESTION_KEYS if key != answer and isinstance(fields.get(key), str))
            details += tuple(key for key in asked if fields[key].strip() not in str(fields[prompt]))[:1]
        options = next((key for key in OPTIONS_KEYS if key in fields and is_options(fields[key])), None)
        if options and not wants_pair and (chosen := pick(None, CHOSEN_KEYS)):
            return MultipleChoice(prompt, options, chosen, details)
        return Pair(prompt, answer, details)
    key = pick(None, TEXT_KEYS)
    return Text(key) if key and not wants_pair and "role" not in fields else None  # a lone message is no text


def _detailed(prompt: str, fields: dict[str, Any], details: tuple[str, ...]) -> str:
    return "\n\n".join([prompt, *(as_text(fields[key], key) for key in details if key in fields)])


def _dialogue(fields: dict[str, Any], turns: list[Message]) -> Record:
    if not any(turn.is_learned for turn in turns):
        is_weightless = any(turn.role == "assistant" for turn in turns)
        raise BadRecordError(f"the dialogue has no answer {'of weight 1' if is_weightless else 'from the assistant'}")
    check_no_media(fields)
    return with_side_fields(turns, fields)
