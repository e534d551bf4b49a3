"""What every file is read into: texts and dialogues."""

import re
from dataclasses import dataclass
from typing import Any

ROLES = ("system", "user", "assistant", "tool")

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Message:
    role: str  # one of ROLES
    content: str


Record = str | tuple[Message, ...]


class BadRecordError(Exception):
    """One record cannot be used. The text says why, and the rest of the file is still read."""


def record_json(record: Record) -> dict[str, Any]:
    if isinstance(record, str):
        return {"text": record}
    return {"messages": [{"role": message.role, "content": message.content} for message in record]}


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which JSON escapes and command lines can hold but UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
