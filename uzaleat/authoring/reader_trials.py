"""The trials of `uzaleat check` for a reader, on the sample that it writes itself."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from uzaleat.authoring.trials import Bench, UntriedError
from uzaleat.data.readers.formats import DataFile, format_of
from uzaleat.data.readers.pack_rows import PlainCopy, load_reader, pack_rows
from uzaleat.data.readers.rows import BadFileError, is_compressed
from uzaleat.data.records import BadRecordError
from uzaleat.errors import UzaleatError
from uzaleat.packs import Entry
from uzaleat.records import Records


def is_free_ending(entry: Entry) -> bool:
    """Whether a file that ends in its name would get as far as the packs."""
    path = Path(f"sample.{entry.name}")
    if is_compressed(path) or entry.name.lower() == "uleat" or path.suffix != f".{entry.name}":
        return False
    format, reader = format_of(path)
    return format != "parquet" and not DataFile(path, format or "", True, reader).is_parsed_text


class ReaderTrials:
    """Each gives what it saw, or raises UzaleatError."""

    NEEDED: ClassVar[tuple[str, ...]] = ("loading", "rows")
    OTHERS: ClassVar[tuple[str, ...]] = ("records",)

    def __init__(self, entry: Entry, bench: Bench) -> None:
        self._entry, self._path = entry, bench.folder / f"sample.{entry.name}"

    def loading(self) -> str:
        if not is_free_ending(self._entry):
            raise UzaleatError(
                f"no file would reach {self._entry}: its name must be an ending that is not built in, with no dot"
            )
        self._reader = load_reader(self._entry)
        return f"{self._entry} reads files that end in .{self._entry.name}"

    @cached_property
    def _sample(self) -> list[Any]:
        """Writes it, and gives its rows in the form in which the host hands them on."""
        with self._entry.blamed("in write_sample"):
            rows = self._reader.write_sample(self._path)
            plain = [PlainCopy(row).value for row in rows or ()]
        if rows is None:
            raise UntriedError("it has no write_sample, so there is no file to read")
        if not (plain and self._path.is_file()):
            raise self._entry.fault("in write_sample", "must write a file at its path, and return that file's rows")
        return plain

    def rows(self) -> str:
        expected = self._sample
        for where in ("in rows", "in a second call of rows"):
            try:
                rows = [row for _, row in pack_rows(self._entry, self._path, None)]
            except BadFileError as error:
                raise UzaleatError(f"its own sample cannot be read: {error}") from error
            rows = [row for row in rows if not isinstance(row, BadRecordError)]  # a sample may hold a row to skip
            for number, (got, wanted) in enumerate(zip([*rows, None], [*expected, None], strict=False), 1):
                if got != wanted:
                    what = f"gives {got!r:.200} as row {number}, where write_sample has {wanted!r:.200}"
                    raise self._entry.fault(where, what)
        return f"it gives the {len(expected):,} rows of its sample, twice"

    def records(self) -> str:
        rows, records = len(self._sample), Records(self._path)
        if (count := len(list(records))) < rows:
            lines = [f"gives {rows:,} rows, of which only {count:,} can be trained on", *records.report.notes()]
            raise self._entry.fault("in its sample", "\n".join(lines))
        return f"they make {count:,} records to train on"
