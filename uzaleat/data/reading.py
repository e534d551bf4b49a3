"""Files to records, with an account of all that is skipped."""

import io
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import closing

from uzaleat.data.formats import read_rows
from uzaleat.data.records import BadRecordError, Record
from uzaleat.data.report import FileReport, Report
from uzaleat.data.rows import BadFileError, Row
from uzaleat.data.shapes import as_row
from uzaleat.data.source import DataFile, Source
from uzaleat.data.survey import Survey
from uzaleat.data.unpacking import is_compressed, text_chunks
from uzaleat.errors import UzaleatError

SMALL_PACKED_BYTES = 1 << 24


def read_records(source: Source, report: Report) -> Iterator[Record]:
    """Streams every usable record, and fills the report on the way. It is an error if there is none."""
    return iter(Reading(source, report))


class Reading:
    """One pass over a source, which knows how far it has come."""

    def __init__(self, source: Source, report: Report) -> None:
        self._source, self._report = source, report
        self._files, report.ignored = source.find()
        self._sizes = [file.path.stat().st_size for file in self._files]
        self._bytes_done = 0
        self._raw: io.BufferedReader | None = None

    @property
    def progress(self) -> float:
        at = self._raw.tell() if self._raw and not self._raw.closed else 0
        return (self._bytes_done + at) / max(sum(self._sizes), 1)

    def __iter__(self) -> Iterator[Record]:
        for file, size in zip(self._files, self._sizes, strict=True):
            account = FileReport(str(file.path), file.format)
            self._report.files.append(account)
            try:
                yield from self._read(file, size, account)
            except (BadFileError, OSError) as error:
                account.problem = f"{error.strerror}." if isinstance(error, OSError) else str(error)
                if file.named or self._source.strict:
                    raise UzaleatError(f"{file.path}: {account.problem}") from error
            self._bytes_done += size
        if not self._report.records:
            notes = self._report.notes() or ["Expected text, Markdown, JSON, JSONL, CSV, TSV or Parquet files."]
            raise UzaleatError("\n".join([f"No usable record in {', '.join(self._source.paths)}.", *notes]))

    def _read(self, file: DataFile, size: int, account: FileReport) -> Iterator[Record]:
        encoding = self._source.encoding
        # Decoded once beforehand, a folder's file with a bad last byte is skipped whole, and a bomb is refused at once.
        may_be_bomb = is_compressed(file.path) and size < SMALL_PACKED_BYTES
        if (may_be_bomb or not file.named) and file.format in ("text", "json", "csv"):
            deque(text_chunks(file.path, encoding), maxlen=0)
        with file.path.open("rb") as self._raw, closing(read_rows(self._raw, file.format, encoding)) as rows:
            yield from self._records(rows, account)

    def _survey(self, rows: Iterator[Row], kind: str) -> tuple[Survey, Iterator[Row]]:
        """Also the rows that follow the survey's."""
        keyless = Source(())
        source = keyless if kind == "text" else self._source  # the key flags are about columns, and text has none
        survey = Survey(rows, source)
        if survey.shape is None and (inner := survey.wrapped_rows()):
            survey = Survey(rows := enumerate(inner, 1), source)
        if survey.shape is None and source.keys_are_hints:
            survey = Survey(rows := itertools.chain(survey.rows, rows), keyless)
        return survey, rows

    def _records(self, rows: Iterator[Row], account: FileReport) -> Iterator[Record]:
        survey, rows = self._survey(rows, account.format)
        if survey.shape is None:
            raise BadFileError(survey.failure(has_header=account.format == "csv"))
        if survey.counts_from_one():
            raise BadFileError("its answers seem to count from 1. Count from 0, or give each as its option's text.")
        account.shape, account.unused = str(survey.shape), survey.unused()
        for line, value in itertools.chain(survey.rows, rows):
            try:
                record = survey.shape.read(as_row(value))
            except BadRecordError as error:
                if self._source.strict:
                    raise UzaleatError(f"{account.path}:{line}: {error}. Without --strict it is skipped.") from None
                account.skip(line, str(error))
            else:
                account.records += 1
                yield record
        if not account.records:
            line, reason = account.reasons[0]
            raise BadFileError(f"no usable record; line {line}: {reason}. {survey.advice()}")
