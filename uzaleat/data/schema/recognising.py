"""Gives each row of a file its shape. Where a column's name may mislead, the rest of the file decides."""

import functools
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from uzaleat.data.readers.rows import BadFileError, Row
from uzaleat.data.records import BadRecordError
from uzaleat.data.schema.columns import Column
from uzaleat.data.schema.fields import KEPT_CHARS, filled, fold, is_blank, is_prose
from uzaleat.data.schema.matching import ColumnTest, Match, Matcher
from uzaleat.data.schema.shapes import ANSWER_KEYS, REPLY_KEYS, SHAPES, TEXT_KEYS, is_truth

Reread = Callable[[], AbstractContextManager[Iterator[Row]]]  # gives a file's rows again, from the first

SPEAKER_KEYS = ("user", "human")  # beside these, `model` and `bot` are the other speaker
ORIGIN_KEYS = ("source", "src", "model", "bot", "assistant")  # which as often say where a record came from
TAG_KEYS = (*ORIGIN_KEYS, "label", "target", "tgt")
JUDGED_ROWS = 100
MIN_ROWS = 3  # fewer cannot show that a column hardly varies
SAME_SHARE = 0.95

_NAME = re.compile(r"(?=.*[-_/0-9])[A-Za-z][\w.:/@=?&%#~ -]*", re.ASCII)  # gpt-4, GPT 4o, a path or an address
_RIVAL = re.compile(
    r"((long|short|final|full|worked|detailed|generated|reference|expected|best|correct|gold|accepted)[_ ]?)?"
    r"(answer|solution|response|output|explanation|rationale|reasoning)|(complex_)?cot"
)


class Recogniser:
    """Leaves out the columns that are metadata. A column that a flag names is always taken."""

    def __init__(self, flagged: dict[str, Column], reread: Reread) -> None:
        self._matcher, self._reread = Matcher(SHAPES, flagged, self.holds), reread
        self._verdicts: dict[tuple[object, Column], bool] = {}
        self.remarks: dict[str, str] = {}  # by column: why it is left out

    def match(self, row: dict[str, Any], fields: dict[str, Any]) -> Match | None:
        while (match := self._matcher.match(row, fields)) and match.shape.is_exchange:
            if not (side := self._side_column(match, row, fields)):
                break
            fields = {key: value for key, value in fields.items() if key != side}
        return match

    def holds(self, test: ColumnTest, column: Column) -> bool:
        """Whether the column's values in the whole file pass the test."""
        if (test, column) not in self._verdicts:
            with self._reread() as rows:
                values = (column.value(row) for _, row in rows if isinstance(row, dict))
                self._verdicts[test, column] = test(value for value in values if not is_blank(value))
        return self._verdicts[test, column]

    def _side_column(self, match: Match, row: dict[str, Any], fields: dict[str, Any]) -> str | None:
        """The match's prompt or answer column, if it is really metadata."""
        prompt, answer = match.columns[:2]
        may_mislead = not prompt.flag and (prompt.name in ORIGIN_KEYS or _leaves_out_prose(match, fields))
        if may_mislead and self._is_side(prompt.name, answer, "--input-key"):
            return prompt.name
        if answer.flag:
            return None
        if answer.name == "label" and is_truth(fields["label"]) and (_has_reply(row) or self._has_replies):
            return answer.name  # the thumb of a reply that is blank or missing
        rivals = [
            key
            for key, value in fields.items()
            if key != answer.name and _is_rival(key) and key not in prompt.keys and _differs(value, fields[answer.name])
        ]
        # Every question may well have one answer, as in data that teaches a model its name.
        is_tag = answer.name in TAG_KEYS and prompt.name not in SPEAKER_KEYS
        if (rivals or is_tag or prompt.name in TEXT_KEYS) and self._is_side(answer.name, prompt, "--output-key"):
            return answer.name
        if rivals := [key for key in rivals if not self._is_side(key, prompt, "--output-key")]:
            flags = ", or ".join(f"--output-key {shlex.quote(key)}" for key in (answer.name, *rivals))
            raise BadFileError(f"{' and '.join([answer.name, *rivals])} could each be the answer. Choose one: {flags}")
        return None

    @functools.cached_property
    def _has_replies(self) -> bool:
        with self._reread() as rows:
            return any(_has_reply(row) for _, row in itertools.islice(rows, JUDGED_ROWS) if isinstance(row, dict))

    def _is_side(self, key: str, partner: Column, flag: str) -> bool:
        if (key, partner) not in self._verdicts:
            with self._reread() as rows:
                why = _why_side(key, _values(rows, key, partner))
            self._verdicts[key, partner] = bool(why)
            if why:
                self.remarks[key] = f"The column {key} {why}, so it is left out unless {flag} names it."
        return self._verdicts[key, partner]


def _has_reply(row: dict[str, Any]) -> bool:
    return not set(map(fold, row)).isdisjoint(REPLY_KEYS)


@functools.lru_cache(maxsize=1024)
def _is_rival(key: str) -> bool:
    """Whether this column could be the answer too. A label, model or bot beside an answer is only metadata."""
    return key not in ("label", "model", "bot") and (key in ANSWER_KEYS or bool(_RIVAL.fullmatch(key)))


def _leaves_out_prose(match: Match, fields: dict[str, Any]) -> bool:
    """Whether the prompt is one column, while another that is not read could be the question."""
    if len(fields) == 2 or not isinstance(fields[match.columns[0].name], str):
        return False
    if not fields.keys().isdisjoint(match.details):
        return False
    return any(is_prose(fields[key]) for key in fields.keys() - map(fold, match.keys) if not _is_rival(key))


def _differs(rival: Any, answer: Any) -> bool:
    return not isinstance(rival, dict | list | bool) and str(rival).strip() != str(answer).strip()


def _values(rows: Iterator[Row], key: str, partner: Column) -> Iterator[tuple[str, str]]:
    """The values of the two columns, in the rows that have both."""
    for _, row in rows:
        with suppress(BadRecordError):  # a format with a blank column
            if isinstance(row, dict) and key in (fields := filled(row)) and (other := partner.value(row)) is not None:
                yield str(fields[key])[:KEPT_CHARS].strip(), str(other)


def _why_side(key: str, values: Iterator[tuple[str, str]]) -> str | None:
    """Why a column is metadata, if it is. Labels often come sorted, so a constant one is followed until it varies."""
    sample = {(value, hash(other)) for _, (value, other) in zip(range(JUDGED_ROWS), values, strict=False)}
    counts = Counter(value for value, _ in sample)  # in which the copies of a record count once
    if key in (*ORIGIN_KEYS, *SPEAKER_KEYS) and not any(map(is_prose, counts)):
        names = sum(count for value, count in counts.items() if _NAME.fullmatch(value))
        if 2 * names > len(sample) or 2 * len(counts) <= len(sample):
            return "describes the records"
    if len(sample) < MIN_ROWS:
        return None
    ((usual, same),), seen = counts.most_common(1), len(sample)
    while same >= SAME_SHARE * seen:
        if not (pair := next(values, None)):
            return "hardly varies"
        same, seen = same + (pair[0] == usual), seen + 1
    return None
