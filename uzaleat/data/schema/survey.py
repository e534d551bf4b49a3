"""Schema detection: finds a file's usual shape and its columns from its first rows, or advises which flags to give."""

import functools
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from uzaleat.data.readers.rows import BadFileError, Row
from uzaleat.data.records import BadRecordError, Record
from uzaleat.data.schema.fields import count_from_one, filled, fold, is_blank, is_pointer, leaves, lookup, read_options
from uzaleat.data.schema.shapes import (
    ANSWER_KEYS,
    DETAIL_KEYS,
    DIALOGUE_KEYS,
    PROMPT_KEYS,
    QUESTION_KEYS,
    TEXT_KEYS,
    MultipleChoice,
    Pair,
    Shape,
    as_row,
    recognise,
)
from uzaleat.data.source import Source

SAMPLE_ROWS = 100
MAX_ROWS = 10_000  # read while none has had a shape
MAX_CHARS = 1 << 22
LEAF_CHARS = 32  # what any value costs to hold
MAX_LISTED = 20
MAX_TITLE_ROWS = 20
TITLE_ADVICE = " The first row must be the header: remove any title above it."
WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "samples", "dataset", "train")
Reread = Callable[[], AbstractContextManager[Iterator[Row]]]  # gives a file's rows again, from the first

SPEAKER_KEYS = ("user", "human")  # beside these, `model` and `bot` are the other speaker
ORIGIN_KEYS = ("source", "src", "model", "bot", "assistant")  # which as often say where a record came from
TAG_KEYS = (*ORIGIN_KEYS, "label", "target", "tgt")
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
    """Gives each row of a file its shape, leaving out metadata columns. A column named by a flag is always taken."""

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
        """The pair's prompt or answer column, if it is really metadata."""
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
    """Whether this column could be the answer too. A label, model or bot beside an answer is only metadata."""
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
    """The values of the two columns, in the rows that have both."""
    for _, row in rows:
        if isinstance(row, dict) and column in (fields := filled(row)) and (other := lookup(row, partner)) is not None:
            yield str(fields[column])[:KEPT_CHARS].strip(), str(other)


def _why_side(column: str, values: Iterator[tuple[str, str]]) -> str | None:
    """Why a column is metadata, if it is. Labels often come sorted, so a constant one is followed until it varies."""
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


class Survey:
    def __init__(self, rows: Iterator[Row], source: Source, reread: Reread) -> None:
        self.rows: list[Row] = []  # taken from the iterator, and still to be read
        self._source, self.recogniser = source, Recogniser(source, reread)
        self._keys: dict[str, None] = {}
        self._filled: set[str] = set()
        self._chars: Counter[str] = Counter()  # by text column, in the file's order
        votes: Counter[Shape] = Counter()
        chars = 0
        for line, value in rows:
            self.rows.append((line, value))
            try:
                row = as_row(value)
            except BadRecordError:
                row = {}
            for path, leaf in itertools.islice(leaves(row), MAX_CHARS // LEAF_CHARS):
                chars += LEAF_CHARS
                if isinstance(leaf, str | bytes) and leaf:
                    self._chars[path] += len(leaf)
                    chars += len(leaf)
            self._keys |= dict.fromkeys(row)
            self._filled.update(filled(row))
            if shape := self.recogniser.shape_of(row):
                votes[shape] += 1
            if chars > MAX_CHARS or len(self.rows) >= (SAMPLE_ROWS if votes else MAX_ROWS):
                break
        self._shapes = list(votes)
        self.shape = max(votes, key=votes.__getitem__, default=None)  # the usual one

    def read(self, row: dict[str, Any]) -> tuple[Shape, Record]:
        """Reads a row by its own shape, unless it has the file's usual shape with a part missing."""
        usual = self.shape
        assert usual
        is_plain = isinstance(usual, Pair) and usual.prompt not in DIALOGUE_KEYS and row.keys() == set(usual.needed)
        if is_plain or not (own := self.recogniser.shape_of(row)) or own == usual:
            return usual, usual.read(row)
        has_columns = set(map(fold, row)).issuperset(usual.needed)
        is_usual = has_columns and not all(is_blank(lookup(row, key)) for key in usual.needed)
        if isinstance(usual, MultipleChoice) and isinstance(own, Pair):
            is_usual |= is_pointer(lookup(row, own.answer))
        if is_usual:
            usual.read(row)  # which raises if a part is missing
        return own, own.read(row)

    def columns(self, taken: bool) -> list[str]:
        """The columns that are read if `taken`, else the text columns that are not."""
        used = tuple(fold(key) + "." for shape in self._shapes for key in shape.keys)
        needed = {fold(key) for shape in self._shapes for key in shape.needed}
        has_text = {path.partition(".")[0] for path in self._chars}
        numeric = [key for key in self._keys if fold(key) in needed and key.strip() not in has_text]
        paths = (path for path in (*self._chars, *numeric) if (fold(path) + ".").startswith(used) == taken)
        names = dict.fromkeys(re.sub(r"\.[0-9]+(\..*)?$", "", path)[:60] for path in paths)  # a list counts once
        return list(filter(None, names))[:MAX_LISTED]

    def counts_from_one(self) -> bool:
        """Whether the answers of choices count from 1, which would make every one of them wrong."""
        answers = []
        for shape in (shape for shape in self._shapes if isinstance(shape, MultipleChoice)):
            for _, value in self.rows:
                with suppress(BadRecordError):
                    options = read_options(lookup(row := as_row(value), shape.options), shape.options)
                    answers.append((lookup(row, shape.answer), options))
        return count_from_one(answers)

    def wrapped_rows(self) -> list[Any]:
        """The records of a file that is one object around their list, as in {"data": [...]}."""
        whole = self.rows[0][1] if len(self.rows) == 1 else None
        lists = [value for key in WRAPPER_KEYS if isinstance(value := lookup(whole, key), list)]
        return lists[0] if len(lists) == 1 else []

    def failure(self, has_header: bool) -> str:
        """The error's text when no shape was found."""
        if not self.rows:
            return "it holds no records."
        if not self._keys:
            line, value = self.rows[0]
            reason = value if isinstance(value, BadRecordError) else "no columns"
            return f"no usable record; line {line}: {reason}.{TITLE_ADVICE * has_header}"
        source = self._source
        flags = {"--text-key": source.text_key, "--input-key": source.input_key, "--output-key": source.output_key}
        given = " ".join(f"{flag} {shlex.quote(key)}" for flag, key in flags.items() if key)
        cause = f"no row fits {given}" if given else "found no text, dialogue, or prompt with an answer"
        if has_header and (header := self._header_line()):
            return f"line {header} looks like the header. Remove the title above it: the header must come first."
        named = recognise(dict.fromkeys(self._keys, "text"), source)
        if empty := [key for key in (named.needed if named else ()) if fold(key) not in self._filled]:
            cause = f"the column {empty[0]} is empty"
        remarks = "".join(f" {remark}" for remark in self.recogniser.remarks.values())
        may_be_title = has_header and not empty and not _called(list(self._keys), (*PROMPT_KEYS, *ANSWER_KEYS))
        return f"{cause}.{remarks}{TITLE_ADVICE * may_be_title} {self.advice()}"

    def _header_line(self) -> int | None:
        """The line of an early row whose cells are the column names of a known shape."""
        for line, row in self.rows[:MAX_TITLE_ROWS]:
            cells = re.split(r"[,;\t]", ",".join(row.values())) if isinstance(row, dict) else []
            if recognise(dict.fromkeys((cell.strip('" ') for cell in cells), "text"), self._source):
                return line
        return None

    def advice(self) -> str:
        """The columns found, and the flags that are most likely meant."""
        if len(self.rows) == 1 and _is_by_column(self.rows[0][1]):
            return 'It holds columns, not records. From pandas, save it with to_json(path, orient="records").'
        if not self._chars:
            return f"None of its columns holds text: {_listing(list(self._keys))}."
        columns = list(self._chars)
        found = f"Text columns: {_listing(columns)}."
        columns = [column for column in columns if fold(column) not in self.recogniser.remarks]
        prompts, answers = _called(columns, PROMPT_KEYS), _called(columns, ANSWER_KEYS)
        # Siblings, such as info.question and info.answer, were most likely written as a pair.
        pairs = sorted(itertools.product(prompts, answers), key=lambda pair: _parent(pair[0]) != _parent(pair[1]))
        for prompt in _called(columns, ("instruction", "prompt", *QUESTION_KEYS)):  # its answer most likely follows it
            pairs += [(prompt, key) for key in columns[columns.index(prompt) + 1 :] if fold(key) not in DETAIL_KEYS]
        pairs += [(key, answer) for answer in answers for key in reversed(columns[: columns.index(answer)])]
        if pairs:
            return f"{found} Try: --input-key {shlex.quote(pairs[0][0])} --output-key {shlex.quote(pairs[0][1])}"
        longest = self._chars.most_common(1)[0][0]
        return f"{found} Name a pair with --input-key and --output-key, or try: --text-key {shlex.quote(longest[:200])}"


def _is_by_column(whole: Any) -> bool:
    """Whether it is a table as pandas writes one by default: an object for each column, keyed by row number."""
    columns = whole.values() if isinstance(whole, dict) else [None]
    return all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in columns)


def _called(columns: list[str], names: tuple[str, ...]) -> list[str]:
    """The columns whose path ends in one of the names or its plural, list indices aside; the likeliest first."""
    ends = {column: fold(column).rstrip(".0123456789").rpartition(".")[2].removesuffix("s") for column in columns}
    return [column for name in names for column in [c for c in columns if ends[c] == name][:MAX_LISTED]]


def _parent(column: str) -> str:
    return column.rpartition(".")[0]


def _listing(names: list[str]) -> str:
    return ", ".join(name[:60] for name in names[:MAX_LISTED]) + (", ..." if len(names) > MAX_LISTED else "")
