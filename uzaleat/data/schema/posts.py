"""A message of an exported chat, and its time as the world's phones and spreadsheets write it."""

import re
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

Time = tuple[float | None, float | None] | None  # in seconds, if the day comes first and if the month does

_WORD = r"[^\W\d_]{1,6}\.?(?:\s?[mM]\.)?"  # such as PM, p. m., klo or 下午
STAMP = (
    r"(?P<a>\d{1,4})[./-] ?(?P<b>\d{1,2})[./-] ?(?P<c>\d{1,4})\.?[,،]?\s"
    rf"(?P<before>(?:{_WORD}\s?)?)(?P<hour>\d{{1,2}})[:.](?P<minute>\d\d)(?P<second>[:.]\d\d)?(?P<after>(?:\s?{_WORD})?)"
)
_STAMP = re.compile(STAMP)
_HALVES = {0: "am 上午 凌晨 清晨 早上 午前 오전 vorm öö ص", 12: "pm 下午 中午 傍晚 晚上 午後 오후 nachm ös م"}
_HOURS = {word: hours for hours, words in _HALVES.items() for word in words.split()}


class Post(NamedTuple):
    line: int
    chat: Hashable  # which differs between the chats of one file
    time: Time
    name: str
    text: str
    nickname: str = ""


def time_of(value: Any) -> Time:
    text = str(value).strip()
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return (time.replace(tzinfo=time.tzinfo or UTC).timestamp(),) * 2
    with suppress(ValueError):  # DiscordChatExporter's, in its earlier versions
        return (datetime.strptime(text, "%d-%b-%y %I:%M %p").replace(tzinfo=UTC).timestamp(),) * 2
    return stamped_time(found) if (found := _STAMP.match(text)) else None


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
