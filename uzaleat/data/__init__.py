"""Files -> records -> tokens -> packed batches, all streamed."""

from uzaleat.data.corpus import Corpus, prepare, unpacked_size
from uzaleat.data.documents import Documents
from uzaleat.data.packing import TrainingBatches, evaluation_batches
from uzaleat.data.reading import read_records
from uzaleat.data.records import Message, Record, record_json
from uzaleat.data.report import Report
from uzaleat.data.source import Source
from uzaleat.data.tokenizer import Tokenizer

__all__ = [
    "Corpus",
    "Documents",
    "Message",
    "Record",
    "Report",
    "Source",
    "Tokenizer",
    "TrainingBatches",
    "evaluation_batches",
    "prepare",
    "read_records",
    "record_json",
    "unpacked_size",
]
