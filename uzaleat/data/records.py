"""What every file is read into: texts, dialogues and choices."""

import hashlib
from dataclasses import dataclass
from typing import Any

from uzaleat.tokenizer.dialogue import Dialogue
from uzaleat.untrusted import visible

MAX_SHOWN_MESSAGES, MAX_SHOWN_CHARS = 6, 400
SHOWN_LINE_CHARS = 32  # a line of an excerpt counts for at least so many
KEYED_CHARS = 1 << 16  # of a text at a time


@dataclass(frozen=True)
class Choice:
    prompt: str
    options: tuple[str, ...]
    answer: int  # the number of the right option, from 0


Example = str | Dialogue | Choice  # what is tokenized
Record = Example


class BadRecordError(Exception):
    """One record cannot be used. The text says why, and the rest of the file is still read."""


def record_json(record: Record) -> dict[str, Any]:
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, Choice):
        return {"prompt": record.prompt, "options": list(record.options), "answer": record.answer}
    return record.to_json()


def texts_of(record: Record) -> list[str]:
    if isinstance(record, Choice):
        return [record.prompt, *record.options]
    return [record] if isinstance(record, str) else [message.content for message in record.messages]


def key_of(record: Record) -> int:
    """A hash for deduplication, which ignores case, spacing, system text and the order of options."""
    if isinstance(record, Choice):
        texts = [record.prompt, record.options[record.answer], *sorted(record.options)]
    else:
        texts = [record] if isinstance(record, str) else [m.content for m in record.messages if m.role != "system"]
    digest = hashlib.sha256()
    for text in texts:
        for at in range(0, len(text), KEYED_CHARS):
            digest.update(text[at : at + KEYED_CHARS].lower().encode().translate(None, b" \t\n\r\v\f"))
        digest.update(b"\0")
    return int.from_bytes(digest.digest()[:8])


def excerpt(record: dict[str, Any]) -> list[str]:
    """The lines that show a record's JSON, with each of its texts cut short."""
    parts = [("", record.get("text", record.get("prompt", "")))]
    for number, option in enumerate(record.get("options", [])):
        parts.append((f"option {number}{', the answer' * (number == record['answer'])}", option))
    parts += [(message["role"], message["content"]) for message in record.get("messages", [])[:MAX_SHOWN_MESSAGES]]
    lines = []
    for title, text in parts:
        kept = "\n".join(text[:MAX_SHOWN_CHARS].split("\n")[: MAX_SHOWN_CHARS // SHOWN_LINE_CHARS]).rstrip()
        shown = kept + " ..." * (len(kept) < len(text[: 2 * MAX_SHOWN_CHARS].rstrip()))
        lines += [f"  {title}:"] * bool(title) + [f"  | {visible(line)}" for line in shown.split("\n") if shown]
    return lines
