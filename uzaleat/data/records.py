"""What every file is read into: records; and the examples that a language model learns from those."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from uzaleat.data.labels import label_of
from uzaleat.tokenizer.dialogue import Dialogue, Message, exchange
from uzaleat.untrusted import visible

MAX_SHOWN_MESSAGES, MAX_SHOWN_CHARS = 6, 400
SHOWN_LINE_CHARS = 32  # a line of an excerpt counts for at least so many
KEYED_CHARS = 1 << 16  # of a text at a time


@dataclass(frozen=True)
class Choice:
    prompt: str
    options: tuple[str, ...]
    answer: int  # the number of the right option, from 0

    def to_json(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "options": list(self.options), "answer": self.answer}


@dataclass(frozen=True)
class Group:
    """A record that is kept whole, for an objective that needs more of it than its good answer."""

    kind: str  # a key of the store's GROUPS
    members: tuple[Dialogue | str, ...]  # each becomes one sequence
    label: int = 0
    refusal: str | None = None  # why it is skipped


Example = str | Dialogue | Choice | Group  # what is tokenized


def _unlearned(messages: Iterable[Message]) -> Iterator[Message]:
    return (replace(message, weight=0) if message.is_learned else message for message in messages)


@dataclass(frozen=True)
class Preference:
    """A dialogue that awaits an answer, with a better and a worse way to go on."""

    kind: ClassVar[str] = "pairs"
    prompt: Dialogue
    chosen: tuple[Message, ...]
    rejected: tuple[Message, ...]

    def to_json(self) -> dict[str, Any]:
        prompt, sides = self.prompt.to_json(), {"chosen": self.chosen, "rejected": self.rejected}
        answers = {name: [message.to_json() for message in side] for name, side in sides.items()}
        return {"prompt": prompt.pop("messages")} | answers | prompt

    def with_system(self, system: str | None) -> "Preference":
        return replace(self, prompt=self.prompt.with_system(system))

    def example(self) -> Dialogue:
        """Nobody has judged the earlier answers, so only the chosen one is learned."""
        return self._answered(self.chosen)

    def whole(self) -> Group:
        rejected = self.rejected  # which data for other trainers may mark as not to be learned
        if not any(message.is_learned for message in rejected):
            rejected = tuple(replace(message, weight=1) for message in rejected)
        return Group(self.kind, (self.example(), self._answered(rejected)))

    def _answered(self, answer: tuple[Message, ...]) -> Dialogue:
        return replace(self.prompt, messages=(*_unlearned(self.prompt.messages), *answer))


@dataclass(frozen=True)
class Thumb:
    """A dialogue whose answer is marked as good or bad."""

    kind: ClassVar[str] = "thumbs"
    dialogue: Dialogue
    is_up: bool

    def to_json(self) -> dict[str, Any]:
        return self.dialogue.to_json() | {"label": self.is_up}

    def with_system(self, system: str | None) -> "Thumb":
        return replace(self, dialogue=self.dialogue.with_system(system))

    def example(self) -> Dialogue | None:
        return self.dialogue if self.is_up else None

    def whole(self) -> Group:
        """The thumb is for the last answer."""
        messages = self.dialogue.messages
        last = max(number for number, message in enumerate(messages) if message.is_learned)
        judged = replace(self.dialogue, messages=(*_unlearned(messages[:last]), messages[last]))
        return Group(self.kind, (judged,), int(self.is_up))


@dataclass(frozen=True)
class LabelledText:
    text: str
    label: str

    def to_json(self) -> dict[str, Any]:
        return {"text": self.text, "label": self.label}

    def example(self) -> Dialogue:
        return exchange(self.text, self.label)


@dataclass(frozen=True)
class TextPair:
    """Two texts that belong together, or whose label or score says how they are related."""

    first: str
    second: str
    negatives: tuple[str, ...] = ()  # texts that do not belong with the first
    label: str | None = None
    score: float | None = None

    def to_json(self) -> dict[str, Any]:
        extras = {"negatives": list(self.negatives) or None, "label": self.label, "score": self.score}
        return {"text1": self.first, "text2": self.second} | {key: x for key, x in extras.items() if x is not None}

    @property
    def is_judged(self) -> bool:
        return self.label is not None or self.score is not None

    def example(self) -> Dialogue:
        if not self.is_judged:
            raise BadRecordError(
                "a pair of texts with no label or score has no answer to learn. For embeddings, give --objective "
                "embed to `train`. To learn to write one text from the other, name them with --input-key and "
                "--output-key"
            )
        return exchange(f"{self.first}\n\n{self.second}", self.label or f"{self.score:g}")


def labelled(record: object) -> LabelledText | None:
    """The record as a text with a label, if it is one, or else a lone prompt with a short answer."""
    match record:
        case LabelledText(text, answer):
            pass
        case Dialogue((*earlier, Message("user", text), Message("assistant", answer) as reply), tools=()):
            if reply.tool_calls or not text.strip() or any(message.role != "system" for message in earlier):
                return None
        case _:
            return None
    return LabelledText(text, label) if (label := label_of(answer)) else None


Keepable = Preference | Thumb  # as a Group
Record = str | Dialogue | Choice | Preference | Thumb | LabelledText | TextPair


class BadRecordError(Exception):
    """One record cannot be used. The text says why, and the rest of the file is still read."""


def record_json(record: Record) -> dict[str, Any]:
    """As a row that would be read into the same record."""
    return {"text": record} if isinstance(record, str) else record.to_json()


def texts_of(example: Example) -> list[str]:
    """All of its text, with tools and calls as JSON."""
    if isinstance(example, str):
        return [example]
    if isinstance(example, Choice):
        return [example.prompt, *example.options]
    if isinstance(example, Group):
        return [text for member in example.members for text in texts_of(member)]
    texts = [json.dumps(tool, ensure_ascii=False) for tool in example.tools]
    for message in example.messages:
        texts += [message.reasoning, *_said(message)] if message.reasoning else _said(message)
    return texts


def _said(message: Message) -> list[str]:
    if not message.tool_calls:
        return [message.content]
    calls = [json.dumps(call.to_json()["function"], ensure_ascii=False) for call in message.tool_calls]
    return [message.content] * bool(message.content) + calls


def key_of(example: Example) -> int:
    """A hash for deduplication, which ignores case, spacing, system text, tools, reasoning and the order of options."""
    if isinstance(example, Choice):
        texts = [example.prompt, example.options[example.answer], *sorted(example.options)]
    elif isinstance(example, Group):
        texts = [str(key_of(member)) for member in example.members]
    elif isinstance(example, Dialogue):
        texts = [text for message in example.messages if message.role != "system" for text in _said(message)]
    else:
        texts = [example]
    digest = hashlib.sha256()
    for text in texts:
        for at in range(0, len(text), KEYED_CHARS):
            digest.update(text[at : at + KEYED_CHARS].lower().encode().translate(None, b" \t\n\r\v\f"))
        digest.update(b"\0")
    return int.from_bytes(digest.digest()[:8])


def _shown_parts(message: dict[str, Any], side: str) -> list[tuple[str, str]]:
    role, calls = message["role"] + side + ", not learned" * ("weight" in message), message.get("tool_calls", [])
    return [
        *[(f"{role}, reasoning", message.get("reasoning_content", ""))] * ("reasoning_content" in message),
        *[(role, message["content"])] * bool(message["content"] or not calls),
        *((f"{role}, a call", json.dumps(call["function"], ensure_ascii=False)) for call in calls),
    ]


def excerpt(record: dict[str, Any]) -> list[str]:
    """The lines that show a record's JSON, with each of its texts cut short."""
    parts = []
    for key, value in record.items():
        if key == "options":
            parts += [(f"option {n}{', the answer' * (n == record['answer'])}", text) for n, text in enumerate(value)]
        elif key == "tools":
            parts.append((key, ", ".join(str(tool["function"]["name"]) for tool in value)))
        elif key == "negatives":
            parts += [("negative", text) for text in value[:MAX_SHOWN_MESSAGES]]
        elif isinstance(value, list):
            side = f", {key}" * (key in ("chosen", "rejected"))
            parts += [part for message in value[:MAX_SHOWN_MESSAGES] for part in _shown_parts(message, side)]
        elif key != "answer":
            parts.append(
                (key * (key not in ("text", "prompt")), value if isinstance(value, str) else json.dumps(value))
            )
    lines = []
    for title, text in parts:
        kept = "\n".join(text[:MAX_SHOWN_CHARS].split("\n")[: MAX_SHOWN_CHARS // SHOWN_LINE_CHARS]).rstrip()
        shown = kept + " ..." * (len(kept) < len(text[: 2 * MAX_SHOWN_CHARS].rstrip()))
        lines += [f"  {title}:"] * bool(title) + [f"  | {visible(line)}" for line in shown.split("\n") if shown]
    return lines
