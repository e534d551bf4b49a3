"""Gives texts their labels, with a model's classifier."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from uzaleat.engine import NotFiniteError
from uzaleat.errors import UzaleatError
from uzaleat.generation.scoring import Embedder
from uzaleat.objectives.classification import classifier_of, labelled_batch, log_probabilities
from uzaleat.plugins.runtime import Runtime
from uzaleat.pooling import Pooling
from uzaleat.tokenizer import Tokenizer

READ_TOGETHER = 4096  # tokens


@dataclass(frozen=True)
class Classification:
    text: str
    label: str  # the likeliest
    probabilities: dict[str, float]  # of all the labels, the likeliest first


def classified(
    runtime: Runtime, tokenizer: Tokenizer, texts: Iterable[str], warn: Callable[[str], None]
) -> Iterator[Classification]:
    """Some at a time, so there may be any number. A text that is longer than the context keeps its start."""
    cutter = Embedder(runtime, tokenizer, Pooling(max_tokens=runtime.context), {})
    waiting, tokens, cut = list[tuple[str, list[int]]](), 0, 0
    for text in texts:
        if not isinstance(text, str):
            raise UzaleatError(f"expected a text to classify, not {text!r:.60}")
        ids, was_cut = cutter.cut(text)
        if not (ids and text.strip()):
            raise UzaleatError("a blank text has no label")
        waiting.append((text, ids))
        cut += was_cut
        if (tokens := tokens + len(ids)) >= READ_TOGETHER:
            yield from _together(runtime, waiting)
            waiting, tokens = [], 0
    if cut:
        warn(f"this model reads only the first {runtime.context:,} tokens of a text, so {cut:,} had to be cut")
    yield from _together(runtime, waiting) if waiting else ()


def _together(runtime: Runtime, texts: list[tuple[str, list[int]]]) -> Iterator[Classification]:
    batch, labels = labelled_batch(runtime, [ids for _, ids in texts], 0), classifier_of(runtime).labels
    if not np.isfinite(chances := np.exp(log_probabilities(runtime, batch))).all():
        raise NotFiniteError("the model's probabilities are not finite numbers; train it with a lower --lr")
    for (text, _), row in zip(texts, chances, strict=True):
        order = np.argsort(-row, kind="stable").tolist()
        yield Classification(text, labels[order[0]], {labels[place]: float(row[place]) for place in order})
