"""A look at a file's first rows: the shape that most of them have, or advice on which flags to give."""

import itertools
import shlex
from collections import Counter
from collections.abc import Iterator

from uzaleat.data.columns import fold, leaves
from uzaleat.data.records import BadRecordError
from uzaleat.data.rows import Row
from uzaleat.data.shapes import ANSWER_KEYS, PROMPT_KEYS, Shape, as_row, recognise
from uzaleat.data.source import Source

SAMPLE_ROWS = 100
MOST_ROWS = 10_000  # read while none has had a shape
MOST_CHARS = 1 << 22
MOST_LISTED = 20


class Survey:
    def __init__(self, rows: Iterator[Row], source: Source) -> None:
        self.rows: list[Row] = []  # taken from the iterator, and still to be read
        self._source = source
        self._keys: dict[str, None] = {}
        self._chars: Counter[str] = Counter()  # by text column, in the file's order
        votes: Counter[Shape] = Counter()
        chars = 0
        for line, value in rows:
            self.rows.append((line, value))
            try:
                row = as_row(value)
            except BadRecordError:
                row = {}
            sizes = {path: len(leaf) for path, leaf in leaves(row) if isinstance(leaf, str | bytes) and leaf}
            chars += sum(sizes.values())
            self._chars.update(sizes)
            self._keys |= dict.fromkeys(row)
            if shape := recognise(row, source):
                votes[shape] += 1
            if chars > MOST_CHARS or len(self.rows) >= (SAMPLE_ROWS if votes else MOST_ROWS):
                break
        self.shape = max(votes, key=votes.__getitem__, default=None)

    def failure(self, has_header: bool) -> str:
        """Why no shape was found."""
        if not self.rows:
            return "it holds no records."
        if not self._keys:
            line, value = self.rows[0]
            return f"no usable record; line {line}: {value if isinstance(value, BadRecordError) else 'no columns'}."
        source = self._source
        flags = {"--text-key": source.text_key, "--input-key": source.input_key, "--output-key": source.output_key}
        given = " ".join(f"{flag} {shlex.quote(key)}" for flag, key in flags.items() if key)
        cause = f"no row fits {given}" if given else "found no text, dialogue, or prompt with an answer"
        title = " The first row must be the header: remove any title above it." if has_header else ""
        return f"{cause}.{title} {self.advice()}"

    def advice(self) -> str:
        """The columns found, and the flags that are most likely meant."""
        if not self._chars:
            return f"None of its columns holds text: {_listing(list(self._keys))}."
        columns = list(self._chars)
        found = f"Text columns: {_listing(columns)}."
        prompts, answers = _called(columns, PROMPT_KEYS), _called(columns, ANSWER_KEYS)
        # Siblings, such as info.question and info.answer, were most likely written as a pair.
        pairs = sorted(itertools.product(prompts, answers), key=lambda pair: _parent(pair[0]) != _parent(pair[1]))
        if pairs:
            return f"{found} Try: --input-key {shlex.quote(pairs[0][0])} --output-key {shlex.quote(pairs[0][1])}"
        longest = self._chars.most_common(1)[0][0]
        return f"{found} Name a pair with --input-key and --output-key, or try: --text-key {shlex.quote(longest[:200])}"


def _called(columns: list[str], names: tuple[str, ...]) -> list[str]:
    """The columns whose path ends in one of the names, list indices aside; the likeliest name first."""
    ends = {column: fold(column).rstrip(".0123456789").rpartition(".")[2] for column in columns}
    return [column for name in names for column in [c for c in columns if ends[c] == name][:MOST_LISTED]]


def _parent(column: str) -> str:
    return column.rpartition(".")[0]


def _listing(names: list[str]) -> str:
    return ", ".join(name[:60] for name in names[:MOST_LISTED]) + (", ..." if len(names) > MOST_LISTED else "")
