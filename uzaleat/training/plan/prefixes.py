"""What a run makes of records that begin alike, as those under one system text do."""

import math
import statistics
from collections.abc import Iterable
from itertools import islice, pairwise

import numpy as np

from uzaleat.batch import Batch
from uzaleat.data import Documents
from uzaleat.data.store import token_ids
from uzaleat.engine.prefixes import Distinct, common_length

USUAL_HEAD = 64  # tokens of a chat template and a short system text, with which the defaults were chosen
COMPARED_RECORDS, COMPARED_BATCHES = 32, 4
MOST_DISTINCT = 0.8  # with more, gathering the copies would cost what sharing saves
ROOM = 1.15  # for a step that has more than the mean
PARTS = 20  # of 1, in which the share is kept


def counted_share(documents: Documents, context: int) -> float:
    """Of a dialogue's tokens: all but what a long common beginning adds, which neither teaches nor takes time."""
    sample = documents.sample(COMPARED_RECORDS * context, context)
    if len(sample) < 2:
        return 1.0
    entries = sample.index.between(0, min(len(sample), COMPARED_RECORDS))
    records = [token_ids(documents.store.read(start + np.arange(length))) for start, length, *_ in entries.tolist()]
    excess = statistics.mean(max(0, common_length(*pair) - USUAL_HEAD) for pair in pairwise(records))
    return 1 - excess / statistics.mean(map(len, records[1:]))


def distinct_share(batches: Iterable[Batch], replay: float) -> float:
    """Of a step's tokens, with room to spare; or 1, where too few are copies."""
    some = list(islice(batches, COMPARED_BATCHES))
    own = sum(len(Distinct.of(batch).firsts) for batch in some) / sum(len(batch.inputs) for batch in some)
    share = own * (1 - replay) + replay
    return math.ceil(PARTS * ROOM * share) / PARTS if share <= MOST_DISTINCT else 1.0
