"""Files -> records -> tokens -> packed batches, all streamed."""

from uzaleat.data.documents import Documents as Documents
from uzaleat.data.preparing.corpus import Corpus as Corpus
from uzaleat.data.preparing.corpus import prepare as prepare
from uzaleat.data.preparing.corpus import read_through as read_through
from uzaleat.data.preparing.corpus import unpacked_size as unpacked_size
from uzaleat.data.reading import Report as Report
from uzaleat.data.reading import holds_export as holds_export
from uzaleat.data.reading import read_records as read_records
from uzaleat.data.records import Choice as Choice
from uzaleat.data.records import Record as Record
from uzaleat.data.records import record_json as record_json
from uzaleat.data.source import Source as Source
