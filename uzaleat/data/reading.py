"""Reads files into records, and reports what was read, what was skipped, and why."""

import functools
import io
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from uzaleat.batch import MAX_LABELS
from uzaleat.data.finding.splits import mixed_splits
from uzaleat.data.matches import as_match
from uzaleat.data.readers.formats import DOCUMENT_FORMATS, TABLE_FORMATS, DataFile, read_rows
from uzaleat.data.readers.rows import BadFileError, Row, in_sheet, is_compressed, text_chunks
from uzaleat.data.records import (
    BadRecordError,
    Example,
    Group,
    Keepable,
    Preference,
    Record,
    TextPair,
    Thumb,
    excerpt,
    labelled,
    record_json,
)
from uzaleat.data.schema.advice import columns_found, failure
from uzaleat.data.schema.columns import Column
from uzaleat.data.schema.exports import dialogue_rows, export_of
from uzaleat.data.schema.fields import fold, lookup
from uzaleat.data.schema.markup import parted_rows
from uzaleat.data.schema.recognising import Reread
from uzaleat.data.schema.shapes import GRADE_KEYS, LABEL_KEYS, LABELLED_KEYS
from uzaleat.data.schema.survey import Survey, survey_of
from uzaleat.data.source import Source
from uzaleat.data.store import LABELLED, MATCHES
from uzaleat.errors import UzaleatError
from uzaleat.system.memory import MemoryCap
from uzaleat.tokenizer.dialogue import Dialogue

SMALL_PACKED_BYTES = 1 << 24
MAX_NOTES = 10  # of each kind: records, unreadable files, other files
MAX_SHOWN_FILES = 20
MORE_LABEL_KEYS = "labels", "label_text", "label_name", "target", "topic", "tag"  # which only a classifier reads so


@dataclass
class FileReport:
    path: str
    format: str
    shape: str = ""  # the usual one; empty until it is recognised
    other_shapes: dict[str, int] = field(default_factory=dict)  # with the records of each
    used: list[str] = field(default_factory=list)  # columns that hold text, and are read
    unused: list[str] = field(default_factory=list)  # and those that are not
    remarks: dict[str, str] = field(default_factory=dict)  # by column: why it is left out, though its name is known
    warnings: list[str] = field(default_factory=list)  # that it may not be read as was meant
    records: int = 0
    skipped: int = 0
    thumbs_down: int = 0  # of the records: they give no example, unless thumbs are kept whole
    refused: int = 0  # of the records, by the chat template, or as no matching pair
    reasons: list[tuple[int, str]] = field(default_factory=list)  # line and reason, of the first skipped records
    problem: str = ""  # why the file was given up

    @classmethod
    def of(cls, stored: dict[str, Any], path: str) -> "FileReport":
        """Restores a cached report, under the path that the file has now."""
        return replace(cls(**stored), path=path, reasons=[(line, why) for line, why in stored["reasons"]])

    def lines(self) -> list[str]:
        """How it was read."""
        if self.problem and not self.records:
            return [f"{self.path}: not read"]
        kind = ", ".join(dict.fromkeys(filter(None, (self.format, self.shape))))
        columns = {"taken": self.used * (self.format not in ("text", *DOCUMENT_FORMATS)), "left out": self.unused}
        return [
            f"{self.path} ({kind}): {self.records - self.refused:,} read, {self.skipped + self.refused:,} skipped",
            *(f"  {count:,} of them as {shape}" for shape, count in self.other_shapes.items()),
            *[f"  {self.thumbs_down:,} of them are marked as bad, and are never learned as answers"]
            * bool(self.thumbs_down),
            *(f"  columns {fate}: {', '.join(names)}" for fate, names in columns.items() if names),
            *(f"  {remark}" for remark in self.remarks.values()),
        ]

    def skip(self, line: int, reason: str) -> None:
        self.skipped += 1
        if len(self.reasons) < MAX_NOTES:
            self.reasons.append((int(line), reason + in_sheet(line)))


@dataclass
class Report:
    files: list[FileReport] = field(default_factory=list)
    ignored: dict[str, str] = field(default_factory=dict)  # the paths of files that are not data, each with why
    too_short: int = 0  # records that were read, but whose tokens hold no target
    first: list[str] = field(default_factory=list)  # the lines that show the first record
    keepable: list[str] = field(default_factory=list)  # the kinds among the records that can be kept whole
    examples: int = 0  # that the records gave
    labels: dict[str, int] = field(default_factory=dict)  # of the labelled texts that were kept, with their counts

    @property
    def records(self) -> int:
        return sum(file.records for file in self.files)

    @property
    def skipped(self) -> int:
        return sum(file.skipped for file in self.files)

    @property
    def refused(self) -> int:
        return sum(file.refused for file in self.files)

    @property
    def totals(self) -> tuple[int, int]:
        """The records that are read and that are skipped. One that the chat template refuses counts as skipped."""
        return self.records - self.refused, self.skipped + self.refused

    def lines(self) -> list[str]:
        return [*self.file_lines(), "The first record:", *self.first]

    def file_lines(self) -> list[str]:
        """A summary of each of the first files, and the totals."""
        lines = [line for file in self.files[:MAX_SHOWN_FILES] for line in file.lines()]
        read, skipped = self.totals
        total = f"In all {len(self.files):,} files: {read:,} records read, {skipped:,} skipped"
        return [*lines, *[total] * (len(self.files) > 1)]

    def notes(self) -> list[str]:
        """A line for each of the first skipped records and files, and a count of the rest."""
        records = [f"{file.path}:{line}: skipped: {reason}" for file in self.files for line, reason in file.reasons]
        files = [
            f"{file.path}: {'rest of ' if file.records else ''}file skipped: {file.problem}"
            for file in self.files
            if file.problem
        ]
        others = [f"{path}: file skipped: {why}" for path, why in self.ignored.items()]
        warnings = [f"{file.path}: {warning}" for file in self.files for warning in file.warnings]
        prose = "text", *DOCUMENT_FORMATS  # testing.md and train.py are no splits
        splits = [file.path for file in self.files if file.format not in prose or ".txt" in file.path]
        return [
            *_first(warnings, len(warnings), "warnings about how files are read"),
            *_first(records, self.skipped, "skipped records"),
            *([f"records skipped for being a single token: {self.too_short:,}"] if self.too_short else []),
            *_first(files, len(files), "unreadable files"),
            *_first(others, len(others), "files that are not data"),
            *mixed_splits(splits),
        ]


def _first(lines: list[str], total: int, what: str) -> list[str]:
    return lines if total <= MAX_NOTES else [*lines[:MAX_NOTES], f"and {total - MAX_NOTES:,} more {what}"]


class RecordTooLargeError(UzaleatError):
    """It might fit with more memory, so it is never skipped."""


def read_records(source: Source, report: Report) -> Iterator[Record]:
    """Streams every usable record, and fills the report on the way. It is an error if there is none."""
    return iter(Reading(source, report))


def holds_export(source: Source) -> bool:
    """Whether any of its files is an exported chat."""
    for file in source.find()[0]:
        with suppress(BadFileError, OSError), _rows_of(file, source.encoding) as rows:
            if not file.is_code and export_of(next(rows, (0, None))[1], source.speaker):
                return True
    return False


@contextmanager
def _rows_of(file: DataFile, encoding: str | None) -> Iterator[Iterator[Row]]:
    with file.path.open("rb") as raw, closing(read_rows(raw, file, encoding)) as rows:
        yield rows


def _varying_grade(survey: Survey) -> str | None:
    grades = (key for key in survey.keys if fold(key) in GRADE_KEYS)
    return next((key for key in grades if len({str(lookup(row, key)) for _, row in survey.sample}) > 1), None)


def _unread_labels(survey: Survey) -> dict[str, Column]:
    """The columns of texts and of labels, where those would pass for metadata: they hardly vary, or are wordy.

    To a classifier, the rare label is the one that matters.
    """
    if survey.flagged or (survey.usual and survey.usual.shape.name != "text"):
        return {}
    text, label = (
        next(filter(survey.filled.__contains__, keys), None)
        for keys in (LABELLED_KEYS, (*LABEL_KEYS, *MORE_LABEL_KEYS))
    )
    if not (text and label) or any(isinstance(lookup(row, label), dict | list) for _, row in survey.sample):
        return {}
    return {"prompt": Column(text, "--input-key"), "answer": Column(label, "--output-key")}


class Reading:
    """One pass over a source, with its progress."""

    def __init__(self, source: Source, report: Report, cap: MemoryCap | None = None) -> None:
        self._source, self._report, self._cap = source, report, cap
        self._files, report.ignored = source.find()
        self._sizes = [file.path.stat().st_size for file in self._files]
        self._bytes_done = self._line = 0
        self._label_numbers: dict[str, int] = {}
        self._raw: io.BufferedReader | None = None
        self.on_file: Callable[[DataFile], None] = lambda file: None  # called as each is begun

    @property
    def progress(self) -> float:
        at = self._raw.tell() if self._raw and not self._raw.closed else 0
        return (self._bytes_done + at) / max(sum(self._sizes), 1)

    @property
    def place(self) -> tuple[int, int]:
        """Of the latest record: its file's number in the report, and its line."""
        return len(self._report.files) - 1, self._line

    def examples(self) -> Iterator[Example]:
        """What is learned from the records."""
        for record in self:
            try:
                example = self._example(record)
            except BadRecordError as error:
                raise UzaleatError(f"{self._report.files[-1].path}:{self._line}: {error}.") from None
            if example is not None:
                self._report.examples += 1
                yield example
        if not self._report.examples:
            raise UzaleatError(f"Every answer in {', '.join(self._source.paths)} is marked as bad, so none is learned.")

    def _example(self, record: Record) -> Example | None:
        is_bare_pair = isinstance(record, TextPair) and not record.is_judged and self._keeps(MATCHES)
        if (self._source.prompts or is_bare_pair) and (match := as_match(record, self._source.prompts or ("", ""))):
            return match
        if (found := labelled(record)) and self._keeps(LABELLED):
            return Group(LABELLED, (found.text,), self._numbered(found.label))
        if isinstance(record, Example):
            return record
        if isinstance(record, Keepable) and self._keeps(record.kind):
            return record.whole()
        dialogue = record.example()
        return dialogue and dialogue.with_system(self._source.system)

    def _keeps(self, kind: str) -> bool:
        """Whether records of that kind are kept whole. The report learns that the data has some."""
        self._report.keepable += [kind] * (kind not in self._report.keepable)
        return kind in self._source.keeps

    def _numbered(self, label: str) -> int:
        """Counts it. One label beyond the limit is enough to refuse the data by."""
        numbers, counts = self._label_numbers, self._report.labels
        if label in counts or len(counts) <= MAX_LABELS:
            counts[label] = counts.get(label, 0) + 1
            numbers.setdefault(label, len(numbers))
        return numbers.get(label, 0) % MAX_LABELS

    def __iter__(self) -> Iterator[Record]:
        for file, size in zip(self._files, self._sizes, strict=True):
            account, self._line = FileReport(str(file.path), file.format), 0
            self._report.files.append(account)
            self.on_file(file)
            try:
                records = self._read(file, size, account)
                yield from self._cap.over(records) if self._cap and file.format != "text" else records  # text is cut
            except MemoryError:
                place = account.path + f", at or after line {self._line:,}" * (self._line > 1)
                raise RecordTooLargeError(
                    f"{place}: one record needs more memory to read than --memory, or what is free, leaves. "
                    "Split it up, or give a larger --memory."
                ) from None
            except (BadFileError, OSError) as error:
                account.problem = f"{error.strerror}." if isinstance(error, OSError) else str(error)
                if file.named or self._source.strict:
                    raise UzaleatError(f"{file.path}: {account.problem}") from error
            self._bytes_done += size
        if not self._report.records:
            notes = self._report.notes() or ["Expected text, documents, source code, JSON, tables or Parquet files."]
            raise UzaleatError("\n".join([f"No usable record in {', '.join(self._source.paths)}.", *notes]))

    def _read(self, file: DataFile, size: int, account: FileReport) -> Iterator[Record]:
        encoding = self._source.encoding
        # Decoded once beforehand, a folder's file with a bad last byte is skipped whole, and a bomb is refused at once.
        may_be_bomb = is_compressed(file.path) and size < SMALL_PACKED_BYTES
        if (may_be_bomb or not file.named) and file.is_parsed_text:
            deque(text_chunks(file.path, encoding), maxlen=0)
        with file.path.open("rb") as self._raw, closing(read_rows(self._raw, file, encoding)) as rows:
            if file.is_code:
                yield from self._code(rows, account)
            else:
                yield from self._records(self._survey(rows, file, account), account)

    def _code(self, rows: Iterator[Row], account: FileReport) -> Iterator[Record]:
        """Source code has no shape to detect: the tokens and dialogues that it spells are part of it."""
        for self._line, text in rows:
            account.records += 1
            self._report.first = self._report.first or excerpt(record_json(text))
            yield text
        if not account.records:
            raise BadFileError("it holds no records.")

    def _survey(self, rows: Iterator[Row], file: DataFile, account: FileReport) -> Survey:
        """Detects the file's shape from its first rows, and says in the account how it is read."""
        source, head = self._source, list(itertools.islice(rows, 1))
        first, rows = head[0][1] if head else None, itertools.chain(head, rows)
        reread: Reread = functools.partial(_rows_of, file, source.encoding)
        if (source.speaker or not source.text_key) and (export := export_of(first, source.speaker)):
            account.shape = f"{export.name} export"
            return Survey(dialogue_rows(export, rows, source.speaker, account.remarks), {}, reread)
        if isinstance(first, str) and (file.format == "text" or file.reader):  # the key flags are about columns
            survey = Survey(parted_rows(rows) if file.format == "text" else rows, {}, reread)
        else:
            survey = survey_of(rows, reread, source.columns(), source.keys_are_hints)
        if (columns := _unread_labels(survey)) and self._keeps(LABELLED):
            survey, key = survey_of(survey.rows(), reread, columns), columns["answer"].name
            survey.recogniser.remarks[key] = f"The column {key} is read as the labels, which only a classifier does."
        if not survey.usual:
            raise BadFileError(failure(survey, has_header=file.format in TABLE_FORMATS))
        account.shape, account.remarks = str(survey.usual), survey.recogniser.remarks
        account.used, account.unused = survey.columns(taken=True), survey.columns(taken=False)
        if not survey.flagged and (lost := survey.lost_columns()):
            account.warnings.append(
                f"the text in {', '.join(lost)} is left out. Choose the columns with --input-key or --prompt-format "
                "and --output-key, or with --text-key."
            )
        if survey.usual.shape.name in ("prompt and answer", "dialogue") and (grade := _varying_grade(survey)):
            account.warnings.append(
                f"every answer is learned, whatever its {grade}. Keep only the good ones, or make that true or false."
            )
        if source.speaker and not source.keys_are_hints:
            if survey.usual.shape.name == "text" and not self._has_chat:  # dialogues may be held out beside a chat
                raise UzaleatError(
                    f"{file.path}: it is no chat, so --speaker cannot choose among its lines. Leave the flag out, or "
                    "give an exported chat, or a table with the columns speaker and text."
                )
            account.warnings.append("it is no chat, so --speaker does nothing to it.")
        return survey

    @functools.cached_property
    def _has_chat(self) -> bool:
        return holds_export(self._source)

    def _records(self, survey: Survey, account: FileReport) -> Iterator[Record]:
        system = self._source.system
        for self._line, value in survey.rows():
            try:
                match, records = survey.read(value)
            except BadRecordError as error:
                if self._source.strict:
                    place = f"{account.path}:{self._line}{in_sheet(self._line)}"
                    raise UzaleatError(f"{place}: {error}. Without --strict it is skipped.") from None
                account.skip(self._line, str(error))
                continue
            if match is not survey.usual and (shape := str(match)) != str(survey.usual):
                account.other_shapes[shape] = account.other_shapes.get(shape, 0) + len(records)
            for record in records:
                account.records += 1
                account.thumbs_down += isinstance(record, Thumb) and not record.is_up
                if system and isinstance(record, Dialogue | Preference | Thumb):
                    record = record.with_system(system)
                self._report.first = self._report.first or excerpt(record_json(record))
                yield record
        if not account.records:
            line, reason = account.reasons[0]
            raise BadFileError(f"no usable record; line {line}: {reason}. {columns_found(survey)}")
