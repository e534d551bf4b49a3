"""WhatsApp's text export: `[date, time] Name: text` on iOS, and `date, time - Name: text` on Android."""

import re
from collections.abc import Iterator
from typing import Any

from uzaleat.data.readers.rows import Row
from uzaleat.data.schema.posts import STAMP, Post, stamped_time

HEAD_CHARS = 1 << 16  # that show whether a text is a chat

_MARKS = "\u200e\u200f"  # of direction; iOS puts one before whatever nobody typed
_INVISIBLE = dict.fromkeys(map(ord, _MARKS + "\u202a\u202b\u202c\u2066\u2067\u2068\u2069"))
_START = re.compile(rf"(?P<bracket>\[)?{STAMP}(?(bracket)\]\s|\s[-–]\s)(?:(?P<name>[^:\"“„«]{{1,100}}):(?:\s|$))?")
_AFTER_NAME = re.compile(r":\s")
_LOG_LEVEL = re.compile(r"(?i)\b(trace|debug|info|notice|warn|warning|error|critical|fatal)\b")
_PLACEHOLDER = re.compile(
    r"<[^<>\d][^<>\n]*>|null|POLL:\n(?s:.*)|\w+: https://maps\.google\.com/\S+|[Ll]ive location shared"
    r"|(image|video|audio|sticker|GIF|Contact card|.*document) omitted|Missed (group )?(voice|video) call"
    r"|Waiting for this message.*|Messages and calls are end-to-end encrypted\..*"
    r"|(This message was deleted|You deleted this message|Diese Nachricht wurde gelöscht"
    r"|Du hast diese Nachricht gelöscht"
    r"|Se eliminó este mensaje|Eliminaste este mensaje|Ce message a été supprimé|Vous avez supprimé ce message"
    r"|Mensagem apagada|Questo messaggio è stato eliminato|Данное сообщение удалено|Вы удалили данное сообщение)\.?"
)
_ATTACHMENT = re.compile(r"\A(?:[A-Z]{3}-\d{8}-WA\d+\.\w+ \([^()\n]+\)|.+\.\w{2,4} \(file attached\))$", re.MULTILINE)
_EDITED = re.compile(r" <[^<>\n]*(?:edited|bearbeitet|editó|modifi|editada|bewerkt|изменено)[^<>\n]*>\Z")
_FILE_NAME = re.compile(r".+\.\w{2,4}( •.*)?")


def may_be_chat(text: Any) -> bool:
    return isinstance(text, str) and bool(_start_of(text[:HEAD_CHARS].lstrip().partition("\n")[0]))


def is_chat(text: Any) -> bool:
    """Whether it is one and no log, whose lines may have the same form."""
    if not may_be_chat(text):
        return False
    head = text[:HEAD_CHARS]
    starts = [start for line in head.split("\n") if (start := _start_of(line))]
    if "\u200e" in head or "<Media omitted>" in head or "end-to-end encrypted" in head:
        return True
    names = {start["name"] for start in starts if start["name"]}
    is_like_a_log = len(starts[0]["a"]) == 4 or bool(starts[0]["second"]) != bool(starts[0]["bracket"])
    return len(names) > 1 and not is_like_a_log and not any(map(_LOG_LEVEL.search, names))


def _start_of(line: str) -> re.Match[str] | None:
    return _START.match(line.translate(_INVISIBLE))


def posts(rows: Iterator[Row]) -> Iterator[Post]:
    for number, start, lines in _entries(rows):
        if start["name"]:
            text = _typed("\n".join(map(str.rstrip, lines)), bool(start["bracket"]))
            yield Post(number, 0, stamped_time(start), start["name"].strip("~\u202f\xa0 "), text)


def _entries(rows: Iterator[Row]) -> Iterator[tuple[int, re.Match[str], list[str]]]:
    """Each message or notice, with the lines of its text."""
    entry = None
    for first, text in rows:
        for number, line in enumerate(str(text).removesuffix("\n").split("\n"), first):
            if start := _start_of(line):
                if entry:
                    yield entry
                entry = number, start, [_AFTER_NAME.split(line + " ", 1)[-1]]
            elif entry:
                entry[2].append(line)
    if entry:
        yield entry


def _typed(text: str, is_ios: bool) -> str:
    """What is left of a message without the placeholders and notices."""
    if is_ios and "\u200e" in text:
        text = text.partition("\u200e")[0].strip()
        text = "" if _FILE_NAME.fullmatch(text) and "://" not in text else text
    text = _EDITED.sub("", _ATTACHMENT.sub("", text.translate(_INVISIBLE).strip())).strip()
    return "" if _PLACEHOLDER.fullmatch(text) else text
