"""A row's prompt and answer, where names alone would mislead: a column only describes the record, or two are rivals."""

import functools
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from uzaleat.data.readers.rows import BadFileError, Row
from uzaleat.data.schema.fields import filled, fold, lookup
from uzaleat.data.schema.shapes import ANSWER_KEYS, TEXT_KEYS, Pair, Shape, recognise
from uzaleat.data.source import Source

Reread = Callable[[], AbstractContextManager[Iterator[Row]]]  # gives a file's rows again, from the first

SPEAKER_KEYS = ("user", "human")  # beside these, `model` and `bot` are the other speaker
ORIGIN_KEYS = ("source", "src", "model", "bot", "assistant")  # which as often say where a record came from
TAG_KEYS = (*ORIGIN_KEYS, "label", "target", "tgt")
SAMPLE_ROWS = 100
MIN_ROWS = 3  # fewer cannot show that a column hardly varies
SAME_SHARE = 0.95
KEPT_CHARS = 256  # of a value, to compare it

_SHORT_PHRASE = re.compile(r"(?:[^\n]{0,40}|[!-~]*)(?<![.!?。！？])")
_NAME = re.compile(r"(?=.*[-_/0-9])[A-Za-z][\w.:/@=?&%#~ -]*", re.ASCII)  # gpt-4, GPT 4o, a path or an address
_RIVAL = re.compile(
    r"((long|short|final|full|worked|detailed|generated|reference|expected|best|correct|gold|accepted)[_ ]?)?"
    r"(answer|solution|response|output|explanation|rationale|reasoning)|(complex_)?cot"
)


class Recogniser:
    """Gives each row of one file its shape. A column that the user names by flag is never doubted."""

    def __init__(self, source: Source, reread: Reread) -> None:
        self._source, self._reread = source, reread
        self._verdicts: dict[tuple[str, str], bool] = {}
        self.remarks: dict[str, str] = {}  # by column: why it is left out

    def shape_of(self, row: dict[str, Any]) -> Shape | None:
        fields = filled(row)
        while isinstance(shape := recognise(row, self._source, fields), Pair):
            if not (side := self._side_column(shape, fields)):
                break
            del fields[side]
        return shape

    def _side_column(self, pair: Pair, fields: dict[str, Any]) -> str | None:
        """The pair's prompt or answer, if it only describes the record."""
        prompt, answer = pair.prompt, pair.answer
        may_mislead = not self._source.input_key and (prompt in ORIGIN_KEYS or _leaves_out_prose(pair, fields))
        if may_mislead and self._is_side(prompt, answer, "--input-key"):
            return prompt
        if self._source.output_key:
            return None
        rivals = [
            key
            for key, value in fields.items()
            if key != answer and _is_rival(key) and key != fold(prompt) and _differs(value, fields[answer])
        ]
        # Every question may well have one answer, as in data that teaches a model its name.
        is_doubtful = rivals or prompt in TEXT_KEYS or (answer in TAG_KEYS and prompt not in SPEAKER_KEYS)
        if is_doubtful and self._is_side(answer, prompt, "--output-key"):
            return answer
        if rivals := [key for key in rivals if not self._is_side(key, prompt, "--output-key")]:
            flags = ", or ".join(f"--output-key {shlex.quote(key)}" for key in (answer, *rivals))
            raise BadFileError(f"{' and '.join([answer, *rivals])} could each be the answer. Choose one: {flags}")
        return None

    def _is_side(self, column: str, partner: str, flag: str) -> bool:
        if (column, partner) not in self._verdicts:
            with self._reread() as rows:
                why = _why_side(column, _values(rows, column, partner))
            self._verdicts[column, partner] = bool(why)
            if why:
                self.remarks[column] = f"The column {column} {why}, so it is left out unless {flag} names it."
        return self._verdicts[column, partner]


@functools.lru_cache(maxsize=1024)
def _is_rival(key: str) -> bool:
    """Beside another answer, a label, a model or a bot describes it."""
    return key not in ("label", "model", "bot") and (key in ANSWER_KEYS or bool(_RIVAL.fullmatch(key)))


def _leaves_out_prose(pair: Pair, fields: dict[str, Any]) -> bool:
    """Whether the prompt is one column, while another that is not read could be the question."""
    if len(fields) == 2 or not isinstance(fields[pair.prompt], str) or not fields.keys().isdisjoint(pair.details):
        return False
    unread = (fields[key] for key in fields.keys() - map(fold, pair.keys) if not _is_rival(key))
    return any(isinstance(value, str) and not _SHORT_PHRASE.fullmatch(value[:KEPT_CHARS]) for value in unread)


def _differs(rival: Any, answer: Any) -> bool:
    return not isinstance(rival, dict | list | bool) and str(rival).strip() != str(answer).strip()


def _values(rows: Iterator[Row], column: str, partner: str) -> Iterator[tuple[str, str]]:
    """Of the rows that have both."""
    for _, row in rows:
        if isinstance(row, dict) and column in (fields := filled(row)) and (other := lookup(row, partner)) is not None:
            yield str(fields[column])[:KEPT_CHARS].strip(), str(other)


def _why_side(column: str, values: Iterator[tuple[str, str]]) -> str | None:
    """Labels often come sorted, so a column that begins all alike is followed until it varies."""
    sample = {(value, hash(other)) for _, (value, other) in zip(range(SAMPLE_ROWS), values, strict=False)}
    counts = Counter(value for value, _ in sample)  # in which the copies of a record count once
    if column in (*ORIGIN_KEYS, *SPEAKER_KEYS) and all(map(_SHORT_PHRASE.fullmatch, counts)):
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
