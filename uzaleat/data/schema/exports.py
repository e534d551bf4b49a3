"""The table of exported chats. Each is read into posts, and those into dialogues in which one speaker answers."""

import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from uzaleat.data.readers.rows import BadFileError, Row
from uzaleat.data.records import BadRecordError
from uzaleat.data.schema import whatsapp
from uzaleat.data.schema.fields import filled, first_of, fold, listed, lookup
from uzaleat.data.schema.posts import Post, seconds_between, time_of
from uzaleat.untrusted import visible

SILENCE_HOURS = 6  # after which a new conversation begins
REPLY_HOURS = 24  # or after which, if it is the speaker who breaks the silence to reply
MAX_TURNS = 100  # of a conversation; a chat that is never silent is cut there
MAX_LISTED_SPEAKERS = 20

# The columns of a table with a message in each row.
NAME_KEYS = ("speaker", "sender", "author", "from", "character", "username", "user", "name", "role")
SAID_KEYS = ("text", "message", "content", "utterance", "line", "body")
TIME_KEYS = ("timestamp", "datetime", "date", "created_at", "sent_at")
CHAT_KEYS = ("conversation_id", "dialogue_id", "chat_id", "thread_id", "session_id", "conversation", "channel")

_DISCORD_NOTICE = re.compile(  # in CSV, which does not give a message's type
    r"(Pinned a message|Joined the server|Started a (thread|call that lasted .*)|Changed the channel icon"
    r"|(Added|Removed) (a recipient|.* (to|from) the group)|Left the group)\.|Changed the channel name[:.].*"
)
_META_NOTICE = re.compile(
    r"(Reacted \S+ to your message|Liked a message|This poll is no longer available|You are now connected on \w+"
    r"|(\S+ ){1,3}(sent (an attachment|a (photo|video|sticker|GIF|link|voice message|(live )?location)|\d+ photos)"
    r"|(unsent|liked|pinned) a message|reacted \S+ to your message|shared a (story|post)|(left|created) the group"
    r"|(added|removed) .+ (to|from) the group|(named the group|created a poll:).*"
    r"|changed the (group photo|(chat )?theme).*"
    r"|set (the|your|his|her|their) (own )?(nickname|emoji|quick reaction) .*|missed (a|your) (video )?(call|chat).*"
    r"|(started|joined) (a|an|the) (video |audio )?(call|chat)))\.?\s*"
)
_NOTICE_STARTS = ("You ", "Reacted ", "Liked ", "This poll ")  # or the sender's own name
_CITATION = re.compile(r" ?(?:【[^【】†]*†[^【】]*】|\ue200[^\ue200\ue201]*\ue201)")  # ChatGPT's


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in listed(value) if isinstance(item, dict)]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _has_messages(row: Any, *keys: str) -> bool:
    """Whether it has a list of messages, of which one of the first has all the keys."""
    return any(message.keys() >= {*keys} and "role" not in message for message in _objects(lookup(row, "messages"))[:9])


def _is_telegram(row: Any) -> bool:
    return any(_has_messages(chat, "type", "date", "text") for chat in _telegram_chats(row))


def _telegram_chats(row: Any) -> list[Any]:
    return [row, *_objects(lookup(row, "chats.list")), *_objects(lookup(row, "left_chats.list"))]


def _telegram(line: int, row: Any) -> Iterator[Post]:
    for number, chat in enumerate(_telegram_chats(row)):
        for message in _objects(lookup(chat, "messages")):
            if message.get("type") == "message":
                typed = listed(message.get("text")) * message.keys().isdisjoint(("forwarded_from", "via_bot"))
                parts = (part.get("text") if isinstance(part, dict) else part for part in typed)
                name = str(message.get("from") or message.get("from_id") or "")  # a deleted account has no name
                yield Post(line, number, time_of(message.get("date")), name, "".join(map(_text, parts)))


def _discord(line: int, row: Any) -> Iterator[Post]:
    for message in _objects(lookup(row, "messages")):
        if message.get("type") in ("Default", "Reply"):
            name, nickname = (_text(lookup(message, f"author.{key}")) for key in ("name", "nickname"))
            yield Post(line, 0, time_of(message.get("timestamp")), name, _text(message.get("content")), nickname)


def _is_discord_table(row: Any) -> bool:
    names = {re.sub("[ _-]", "", fold(key)) for key in row} if isinstance(row, dict) else set()
    return names >= {"authorid", "author", "date", "content"}


def _discord_table(line: int, row: Any) -> Iterator[Post]:
    for post in _table(line, row):
        if not _DISCORD_NOTICE.fullmatch(post.text):
            yield post._replace(nickname=post.name.partition("#")[0])


def _is_table(row: Any) -> bool:
    return isinstance(row, dict) and not any(set(map(fold, row)).isdisjoint(keys) for keys in (NAME_KEYS, SAID_KEYS))


def _table(line: int, row: Any) -> Iterator[Post]:
    fields, columns = filled(row), {fold(key): fold(key) for key in row}
    chat, time, name, text = (
        fields.get(first_of(columns, *keys), "") for keys in (CHAT_KEYS, TIME_KEYS, NAME_KEYS, SAID_KEYS)
    )
    yield Post(line, str(chat), time_of(time), str(name), "" if isinstance(text, dict | list) else str(text))


def _is_meta(row: Any) -> bool:
    return _has_messages(row, "sender_name", "timestamp_ms") or _has_messages(row, "senderName", "timestamp")


def _meta(line: int, row: Any) -> list[Post]:
    """Facebook's and Instagram's downloads, and that of Messenger's encrypted chats, which has keys of its own."""
    posts = []
    for message in _objects(lookup(row, "messages")):
        name, text = (
            _mended(first_of(message, *keys)) for keys in (("sender_name", "senderName"), ("content", "text"))
        )
        is_notice = (
            message.get("type", "text") not in ("Generic", "Share", "text", "link", "media")
            or "call_duration" in message
            or first_of(message, "is_unsent", "isUnsent")
            or ("share" in message and (_text(lookup(message, "share.link")) or "\0") not in text)
            or (_META_NOTICE.fullmatch(text) and text.startswith((name.partition(" ")[0], *_NOTICE_STARTS)))
        )
        if not is_notice or "share" in message or " sent " in text:
            time = time_of(first_of(message, "timestamp_ms", "timestamp"))
            posts.append(Post(line, 0, time, name, "" if is_notice else text))
    return sorted(posts[::-1] if _has_messages(row, "timestamp_ms") else posts, key=lambda post: post.time or ())


def _mended(text: Any) -> str:
    """Meta writes each byte of UTF-8 as a character."""
    with suppress(UnicodeError):
        return _text(text).encode("latin-1").decode()
    return _text(text)


def _is_chatgpt(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get("mapping"), dict) and "current_node" in row


def _chatgpt(line: int, row: Any) -> Iterator[Post]:
    """The branch that was last shown, up to the first image or file, which the answers after it would speak of."""
    nodes, at, branch = dict(row["mapping"]) if _is_chatgpt(row) else {}, row.get("current_node"), []
    while isinstance(at, str) and isinstance(node := nodes.pop(at, None), dict):
        branch += _objects(node.get("message"))
        at = node.get("parent")
    for message in reversed(branch):
        role, kind = lookup(message, "author.role"), lookup(message, "content.content_type")
        parts = listed(lookup(message, "content.parts"))
        has_image = any("image" in str(part.get("content_type")) for part in _objects(parts))
        if has_image or lookup(message, "metadata.attachments"):
            return
        is_hidden = lookup(message, "metadata.is_visually_hidden_from_conversation")
        is_shown = message.get("recipient") in ("all", None) and not is_hidden  # the rest is to or from tools
        if role in ("user", "assistant") and kind in ("text", "multimodal_text") and is_shown:
            texts = (_text(part.get("text") if isinstance(part, dict) else part) for part in parts)  # or speech
            yield Post(line, 0, None, role, _CITATION.sub("", "\n".join(filter(None, texts))))


def _by_row(posts: Callable[[int, Any], Iterable[Post]]) -> Callable[[Iterator[Row]], Iterator[Post | Row]]:
    """Each row holds chats of its own, which its posts number; unless they give their chat's name."""

    def read(rows: Iterator[Row]) -> Iterator[Post | Row]:
        for number, (line, row) in enumerate(rows):
            if isinstance(row, dict):
                yield from (
                    post if isinstance(post.chat, str) else post._replace(chat=(number, post.chat))
                    for post in posts(line, row)
                )
            else:
                yield line, row if isinstance(row, BadRecordError) else BadRecordError("not an object")

    return read


class Export(NamedTuple):
    name: str
    fits: Callable[[Any], bool]  # a test of the file's first row
    posts: Callable[[Iterator[Row]], Iterator[Post | Row]]  # among which a Row is one that cannot be read
    speaker: str | None = None  # who answers, if that is plain without --speaker
    is_on_request: bool = False  # other files look the same, so only with --speaker


EXPORTS = (
    Export("Telegram", _is_telegram, _by_row(_telegram)),
    Export("Discord", lambda row: _has_messages(row, "author", "timestamp", "type"), _by_row(_discord)),
    Export("Discord", _is_discord_table, _by_row(_discord_table)),
    Export("Messenger or Instagram", _is_meta, _by_row(_meta)),
    Export("WhatsApp", whatsapp.is_chat, whatsapp.posts),
    Export("WhatsApp", whatsapp.may_be_chat, whatsapp.posts, is_on_request=True),
    Export("ChatGPT", _is_chatgpt, _by_row(_chatgpt), speaker="assistant"),
    Export("chat table", _is_table, _by_row(_table), is_on_request=True),
)


def export_of(first_row: Any, speaker: str | None) -> Export | None:
    return next(
        (export for export in EXPORTS if (speaker or not export.is_on_request) and export.fits(first_row)), None
    )


def dialogue_rows(export: Export, rows: Iterator[Row], speaker: str | None, remarks: dict[str, str]) -> Iterator[Row]:
    """A row of messages for each conversation. The speaker is the assistant, and all others are the user."""
    speaker = export.speaker or speaker
    wanted, counts = _comparable(speaker or ""), Counter[str]()
    bad_rows: list[Row] = []
    answering, kept = set(), 0

    def sided() -> Iterator[tuple[str, Post]]:
        for post in export.posts(rows):
            if not isinstance(post, Post):
                bad_rows.append(post)
            elif post.name and post.text.strip():
                counts[post.name] += 1
                if wanted and wanted in map(_comparable, (post.name, post.nickname)):
                    answering.add(post.name)
                yield "assistant" if post.name in answering else "user", post
            elif post.name in counts and post.name not in answering:  # a group's notices come under its own name
                yield "unread", post

    for turns in _conversations(sided()):
        if answered := turns[: len(turns) // 2 * 2]:
            kept += sum(len(posts) for _, posts in answered)
            messages = [{"role": role, "content": "\n".join(p.text.strip() for p in posts)} for role, posts in answered]
            yield answered[0][1][0].line, {"messages": messages}
    if not kept:
        raise BadFileError(_why_none(export, speaker, bool(answering), counts))
    if lost := counts.total() - kept:
        remarks["messages"] = f"messages left out, as they get no answer or answer no text: {lost:,}"
    yield from bad_rows


def _conversations(posts: Iterator[tuple[str, Post]]) -> Iterator[list[tuple[str, list[Post]]]]:
    """The turns of each, from the user's first. A turn is the posts that one side wrote in a row."""
    turns: list[tuple[str, list[Post]]] = []
    for role, post in posts:
        if turns and _ends_before(turns, role, post):
            yield turns
            turns = []
        if role == "unread":
            continue
        if turns and turns[-1][0] == role:
            turns[-1][1].append(post)
        elif turns or role == "user":
            turns.append((role, [post]))
    yield turns


def _comparable(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _ends_before(turns: list[tuple[str, list[Post]]], role: str, post: Post) -> bool:
    side, last = turns[-1][0], turns[-1][1][-1]
    if side == "assistant" and (role == "unread" or (role == "user" and len(turns) >= MAX_TURNS)):
        return True  # what the speaker says to a picture is no part of the answer before it
    hours = REPLY_HOURS if (side, role) == ("user", "assistant") else SILENCE_HOURS
    return last.chat != post.chat or seconds_between(last.time, post.time) > hours * 3600


def _why_none(export: Export, speaker: str | None, is_found: bool, counts: Counter[str]) -> str:
    if not counts or export.speaker:
        return f"this {export.name} export holds no text with an answer."
    if is_found:
        cause = f"{speaker!r} never answers anyone within {REPLY_HOURS} hours."
    else:
        cause = f"nobody in this chat is called {speaker!r}." if speaker else f"it is a chat from {export.name}."
    usual = counts.most_common(MAX_LISTED_SPEAKERS)
    names = ", ".join(f"{visible(name[:60])} ({count:,})" for name, count in usual) + ", ..." * (
        len(counts) > len(usual)
    )
    return (
        f"{cause} Its speakers, with their messages: {names}. "
        f"Say whose messages are the answers, as in: --speaker {shlex.quote(visible(usual[0][0][:200]))}"
    )
