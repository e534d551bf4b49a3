"""What every file is read into: texts, dialogues and choices."""

import re
from dataclasses import dataclass
from typing import Any

ROLES = ("system", "user", "assistant", "tool")

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Message:
    role: str  # one of ROLES
    content: str


@dataclass(frozen=True)
class Choice:
    prompt: str
    options: tuple[str, ...]
    answer: int  # the number of the right option, from 0


Record = str | tuple[Message, ...] | Choice


class BadRecordError(Exception):
    """One record cannot be used. The text says why, and the rest of the file is still read."""


def record_json(record: Record) -> dict[str, Any]:
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, Choice):
        return {"prompt": record.prompt, "options": list(record.options), "answer": record.answer}
    return {"messages": [{"role": message.role, "content": message.content} for message in record]}


def texts_of(record: Record) -> list[str]:
    if isinstance(record, Choice):
        return [record.prompt, *record.options]
    return [record] if isinstance(record, str) else [message.content for message in record]


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which JSON escapes and command lines can hold but UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
