"""The data that a command was pointed at, as tokens."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from uzaleat.data import Corpus, Documents, Source, Tokenizer, prepare
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.options import DataOptions, FilePath, TrainOptions

Paths = FilePath | Sequence[FilePath]

HELD_SHARE = 0.03
HELD_TOKENS = 16_384


def source_of(data: Paths, options: DataOptions) -> Source:
    paths = tuple(
        os.fspath(path) for path in (data if isinstance(data, Sequence) and not isinstance(data, str) else [data])
    )
    if not paths:
        raise OptionError("there is no data; name a file or folder with --data")
    return Source(paths, options.text_key, options.input_key, options.output_key, options.encoding, options.strict)


def tokenize(
    source: Source, tokenizer: Tokenizer | None, vocab: int | None, threads: int | None, monitor: Monitor
) -> Corpus:
    corpus = prepare(source, tokenizer=tokenizer, vocab=vocab, threads=threads, progress=monitor.preparing)
    for note in corpus.report.notes():
        monitor.warning(note)
    return corpus


@dataclass(frozen=True)
class TrainingData:
    tokenizer: Tokenizer
    train: Documents
    held_out: Documents | None
    fingerprint: str


def _given_tokenizer(options: TrainOptions, stored: Tokenizer | None) -> Tokenizer | None:
    if options.tokenizer is None or not Path(options.tokenizer).exists():
        return stored
    tokenizer = Tokenizer.from_file(options.tokenizer)
    if stored and tokenizer != stored:
        raise UzaleatError(
            f"{options.tokenizer} is not the tokenizer of {options.model}; leave out --tokenizer, or name a new --model"
        )
    if options.vocab and options.vocab < tokenizer.vocab_size:
        raise UzaleatError(f"--vocab is {options.vocab}, but {options.tokenizer} has {tokenizer.vocab_size} tokens")
    return tokenizer


def _without(source: Source, holdout: Source) -> Source:
    """The source less the held-out files, which people often keep in the same folder."""
    held = {file.path.resolve() for file in holdout.find()[0]}
    files = source.find()[0]
    kept = [str(file.path) for file in files if file.path.resolve() not in held]
    if files and not kept:
        raise UzaleatError("--holdout is all of the data, which leaves nothing to train on")
    return source if len(kept) == len(files) else replace(source, paths=tuple(kept))


def load_training_data(
    source: Source, options: TrainOptions, stored: Tokenizer | None, vocab: int, monitor: Monitor
) -> TrainingData:
    """With no tokenizer stored or given, one of `vocab` tokens is trained."""
    holdout = None if options.holdout is None else source_of(options.holdout, options)
    source = _without(source, holdout) if holdout else source
    corpus = tokenize(source, _given_tokenizer(options, stored), vocab, options.threads, monitor)
    if options.tokenizer is not None and not Path(options.tokenizer).exists():
        corpus.tokenizer.save(options.tokenizer)
        monitor.note(f"Wrote the tokenizer to {options.tokenizer}.")
    if holdout:
        held = tokenize(holdout, corpus.tokenizer, None, options.threads, monitor).documents
        return TrainingData(corpus.tokenizer, corpus.documents, held, f"{corpus.fingerprint} whole")
    return TrainingData(corpus.tokenizer, *corpus.documents.split(HELD_SHARE, HELD_TOKENS), corpus.fingerprint)
