"""A message of an exported chat, and its time as the world's phones and spreadsheets write it."""

import re
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from uzaleat.data.readers.rows import BadFileError
from uzaleat.data.schema.fields import is_blank

MAX_DAYS, MAX_SECONDS = 1e5, 1e11

Time = tuple[float | None, float | None] | None  # in seconds, if the day comes first and if the month does

_WORD = r"[^\W\d_]{1,6}\.?(?:\s?[mM]\.)?"  # such as PM, p. m., klo or 下午
STAMP = (
    r"(?P<a>\d{1,4})[./-] ?(?P<b>\d{1,2})[./-] ?(?P<c>\d{1,4})\.?[,،]?\s"
    rf"(?P<before>(?:{_WORD}\s?)?)(?P<hour>\d{{1,2}})[:.](?P<minute>\d\d)(?P<second>[:.]\d\d)?(?P<after>(?:\s?{_WORD})?)"
)
_STAMP = re.compile(STAMP)
_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]+)?")
_NAMED_MONTHS = ("%d-%b-%y %I:%M %p", "%d %b %Y %H:%M:%S")  # the first is that of earlier DiscordChatExporters
_HALVES = {0: "am 上午 凌晨 清晨 早上 午前 오전 vorm öö ص", 12: "pm 下午 中午 傍晚 晚上 午後 오후 nachm ös م"}
_HOURS = {word: hours for hours, words in _HALVES.items() for word in words.split()}


class Post(NamedTuple):
    line: int
    chat: Hashable  # which differs between the chats of one file
    time: Time
    name: str
    text: str  # empty for a picture, or anything else that is not read
    nickname: str = ""


def time_of(value: Any) -> Time:
    """None if it is blank. One that cannot be read is an error: all of the chat would be one conversation."""
    if is_blank(value):
        return None
    text = str(value).strip()
    if _NUMBER.fullmatch(text):  # a spreadsheet counts days, Unix seconds, and Meta milliseconds
        count = float(text)
        return (count * 86_400 if count < MAX_DAYS else count if count < MAX_SECONDS else count / 1000,) * 2
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return (time.replace(tzinfo=time.tzinfo or UTC).timestamp(),) * 2
    if found := _STAMP.match(text):
        return stamped_time(found)
    for form in _NAMED_MONTHS:
        with suppress(ValueError):
            return (datetime.strptime(text, form).replace(tzinfo=UTC).timestamp(),) * 2
    raise BadFileError(f"the date {text[:40]!r} cannot be read. Write dates as 2026-03-01 09:30, or export it again.")


def stamped_time(stamp: re.Match[str]) -> Time:
    a, b, c, hour, minute = map(int, stamp.group("a", "b", "c", "hour", "minute"))
    half = re.sub(r"\W", "", stamp["after"] or stamp["before"]).casefold()
    hour = hour % 12 + _HOURS[half] if half in _HOURS else hour

    def seconds(year: int, month: int, day: int) -> float | None:
        with suppress(ValueError):
            return datetime(year + 2000 * (year < 100), month, day, hour, minute, tzinfo=UTC).timestamp()
        return None

    return (seconds(a, b, c),) * 2 if a > 31 else (seconds(c, b, a), seconds(c, a, b))


def seconds_between(earlier: Time, later: Time) -> float:
    """The shorter of the two readings: read in the wrong order, the next day is a month away, and no day is nearer."""
    readings = zip(earlier or (), later or (), strict=False)
    return min((abs(second - first) for first, second in readings if first and second), default=0)
