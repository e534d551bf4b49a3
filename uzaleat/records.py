"""Data as training will see it, for the Python API."""

from collections.abc import Iterator
from typing import Any

from uzaleat.corpora import source_of
from uzaleat.data import Report, read_records, record_json
from uzaleat.monitor import Monitor
from uzaleat.options import DataOptions, Paths


class Records:
    """Iterate over it for each record, as a dict such as `{"text"}` or `{"messages"}`; docs/data-shapes.md has all.

    `report` fills as they are read.
    """

    def __init__(self, data: Paths, *, monitor: Monitor | None = None, **options: Any) -> None:
        self._source = source_of(data, DataOptions.of(options))
        self._source.download(monitor or Monitor())
        self.report = Report()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.report = Report()
        return map(record_json, read_records(self._source, self.report))
