"""Files -> records -> tokens -> packed batches, all streamed."""

from uzaleat.data.documents import Documents
from uzaleat.data.preparing.corpus import Corpus, prepare, read_through, unpacked_size
from uzaleat.data.reading import Report, read_records
from uzaleat.data.records import Choice, Record, record_json
from uzaleat.data.source import Source

__all__ = [
    "Choice",
    "Corpus",
    "Documents",
    "Record",
    "Report",
    "Source",
    "prepare",
    "read_records",
    "read_through",
    "record_json",
    "unpacked_size",
]
