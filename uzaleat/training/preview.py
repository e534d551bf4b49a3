"""Data as a model will read it: the ids of each training sequence, and which of them are scored."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from uzaleat.corpora import source_of, warn_of
from uzaleat.data.batches.windows import Windows
from uzaleat.data.store import token_ids
from uzaleat.errors import UzaleatError
from uzaleat.importing import open_tokenizer
from uzaleat.monitor import Monitor
from uzaleat.options import Paths, SequenceOptions
from uzaleat.system.memory import machine_memory
from uzaleat.training.plan import sizing, tuning
from uzaleat.training.plan.datasets import tokenize_for_training
from uzaleat.untrusted import visible

TOGETHER = 1024  # windows
SHOWN_SEQUENCES, SHOWN_CHARS = 3, 600  # and of each stretch that is scored, or is not
SCORED_FROM, SCORED_TO = "⟦", "⟧"
QUANTILES = {"shortest": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}


class Sequences:
    """Iterate over it for each training sequence, as `{"ids", "scored"}`. No weights are read or downloaded.

    `from_` names the model; without it, a tokenizer is trained as `train` would. With no `context`, nothing is cut.
    """

    def __init__(self, data: Paths, *, monitor: Monitor | None = None, **options: Any) -> None:
        asked, monitor = SequenceOptions.of(options), monitor or Monitor()
        given, system, self._longest = open_tokenizer(asked.from_, monitor) if asked.from_ else (None, None, 0)
        if given and given.mask_id is not None:
            raise UzaleatError(f"{asked.from_} is an encoder, whose targets are drawn anew in each epoch; leave it out")
        source, memory = source_of(data, asked, system), machine_memory().free
        source.download(monitor)
        vocab = None if given else sizing.vocab_for(source, memory)
        corpus = tokenize_for_training(source, given, asked, vocab, None, monitor, memory, tell=warn_of)
        self.report, self._tokenizer, self._context = corpus.report, corpus.tokenizer, asked.context
        self._documents = corpus.documents.sequences()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        context = self._context or self._documents.tokens
        documents = self._documents.fitted(context)
        windows = Windows(documents, context, answers_only=True)
        for first in range(0, windows.count, TOGETHER):
            some = windows.cut(np.arange(first, min(first + TOGETHER, windows.count)), None)
            for start, length in zip(*some, strict=True):
                stored = documents.store.read(np.arange(start, start + length + 1))
                yield {"ids": token_ids(stored).tolist(), "scored": [False, *(stored[1:] >= 0).tolist()]}

    def summary(self) -> dict[str, Any]:
        """Of the sequences before any is cut. A length counts inputs, so a sequence has one id more."""
        documents = self._documents
        lengths = np.concatenate([entries["length"] for _, entries in documents.index.chunks()])
        usual = tuning.context_for(documents, self._longest) if self._longest else sizing.dialogue_context(documents)
        context = self._context or usual or None
        spread = np.quantile(lengths, list(QUANTILES.values()), method="inverted_cdf").tolist()
        return {
            "sequences": len(documents),
            "tokens": documents.tokens,
            "scored": documents.scored,
            "lengths": dict(zip(QUANTILES, spread, strict=True)),
            "context": context,
            "cut": int(np.count_nonzero(lengths > context)) if context else 0,
        }

    def lines(self) -> list[str]:
        """How the files were read, the first sequences, and the summary."""
        lines = self.report.file_lines()
        for number, sequence in enumerate(itertools.islice(self, SHOWN_SEQUENCES), 1):
            legend = f", with what is scored {SCORED_FROM}in brackets{SCORED_TO}" * (number == 1)
            lines += [f"Sequence {number}{legend}:", *(f"  | {line}" for line in self._marked(sequence).split("\n"))]
        facts = self.summary()
        counts = "{sequences:,}, with {tokens:,} tokens, of which {scored:,} are scored".format(**facts)
        lines.append(f"Sequences{' before cutting' * bool(self._context and facts['cut'])}: {counts}")
        lines.append("Lengths: " + ", ".join(f"{name} {length:,}" for name, length in facts["lengths"].items()))
        if context := facts["context"]:
            which = f"--context {context}" + ", which train would choose" * (not self._context)
            fate = f"{facts['cut']:,} would be cut into parts, with no scored token lost"
            lines.append(f"At {which}: {fate if facts['cut'] else 'none is cut'}")
        return lines

    def _marked(self, sequence: dict[str, Any]) -> str:
        text, pairs = "", zip(sequence["scored"], sequence["ids"], strict=True)
        for is_scored, some in itertools.groupby(pairs, lambda pair: pair[0]):
            part = self._tokenizer.spell(token for _, token in some)
            if len(part) > SHOWN_CHARS:
                part = f"{part[: SHOWN_CHARS // 2]} [...] {part[-SHOWN_CHARS // 2 :]}"
            text += SCORED_FROM + part + SCORED_TO if is_scored else part
        return visible(text)
