"""What every file is read into: texts, dialogues and choices."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from uzaleat.tokenizer.dialogue import Dialogue, Message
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


def texts_of(example: Example) -> list[str]:
    """All of its text, with tools and calls as JSON."""
    if isinstance(example, str):
        return [example]
    if isinstance(example, Choice):
        return [example.prompt, *example.options]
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


def excerpt(record: dict[str, Any]) -> list[str]:
    """The lines that show a record's JSON, with each of its texts cut short."""
    parts = [("", record.get("text", record.get("prompt", "")))]
    for number, option in enumerate(record.get("options", [])):
        parts.append((f"option {number}{', the answer' * (number == record['answer'])}", option))
    if tools := record.get("tools"):
        parts.append(("tools", ", ".join(str(tool["function"]["name"]) for tool in tools)))
    for message in record.get("messages", [])[:MAX_SHOWN_MESSAGES]:
        role, calls = message["role"] + ", not learned" * ("weight" in message), message.get("tool_calls", [])
        parts += [(f"{role}, reasoning", message.get("reasoning_content"))] * ("reasoning_content" in message)
        parts += [(role, message["content"])] * bool(message["content"] or not calls)
        parts += [(f"{role}, a call", json.dumps(call["function"], ensure_ascii=False)) for call in calls]
    lines = []
    for title, text in parts:
        kept = "\n".join(text[:MAX_SHOWN_CHARS].split("\n")[: MAX_SHOWN_CHARS // SHOWN_LINE_CHARS]).rstrip()
        shown = kept + " ..." * (len(kept) < len(text[: 2 * MAX_SHOWN_CHARS].rstrip()))
        lines += [f"  {title}:"] * bool(title) + [f"  | {visible(line)}" for line in shown.split("\n") if shown]
    return lines
