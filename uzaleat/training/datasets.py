"""The data that a command was pointed at, as tokens."""

import itertools
import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from uzaleat.data import Corpus, Documents, Source, Tokenizer, prepare, record_json
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.options import DataOptions, FilePath, TrainOptions, size_text

Paths = FilePath | Sequence[FilePath]

USUAL_HOLDOUT = Path("holdout.jsonl")
KEY_FLAGS = ("--text-key", "--input-key", "--output-key")
HELD_SHARE = 0.03
HELD_TOKENS = 16_384
FEW_HELD_TOKENS = 4096  # for a pretrained model, which is slow to score; but a question gives only one target


def source_of(data: Paths, options: DataOptions) -> Source:
    paths = tuple(
        os.fspath(path) for path in (data if isinstance(data, Sequence) and not isinstance(data, str) else [data])
    )
    if not paths:
        raise OptionError("there is no data; name a file or folder with --data")
    return Source.from_environment(paths, **{name: getattr(options, name) for name in vars(DataOptions())})


def with_trained_keys(source: Source, flags: list[str], monitor: Monitor) -> Source:
    """A source with no keys of its own takes those among a run's flags, in the files that have such columns."""
    given = dict(itertools.pairwise(flags))
    text, prompt, answer = map(given.get, KEY_FLAGS)
    if source.text_key or source.input_key or source.output_key or not (text or prompt or answer):
        return source
    shown = shlex.join(part for name in KEY_FLAGS if name in given for part in (name, given[name]))
    monitor.note(f"Where the data has such columns, it is read as in training: {shown}")
    return replace(source, text_key=text, input_key=prompt, output_key=answer, keys_are_hints=True)


def tokenize(
    source: Source,
    tokenizer: Tokenizer | None,
    vocab: int | None,
    threads: int | None,
    monitor: Monitor,
    memory: int | None = None,
    masked: bool = False,
) -> Corpus:
    corpus = prepare(
        source,
        tokenizer=tokenizer,
        vocab=vocab,
        threads=threads,
        memory=memory,
        progress=monitor.preparing,
        masked=masked,
    )
    if corpus.excess:
        monitor.warning(f"preparing this data took up to {size_text(corpus.excess)} more than the memory allows")
    if corpus.is_lean:
        monitor.note("To fit the memory, the tokenizer learned from a smaller sample of the data.")
    for note in corpus.report.notes():
        monitor.warning(note)
    return corpus


@dataclass(frozen=True)
class TrainingData:
    tokenizer: Tokenizer
    train: Documents
    held_out: Documents | None
    fingerprint: str
    holdout: Source | None = None  # the files that `held_out` came from, if they are its own
    holdout_fingerprint: str | None = None
    judged_tokens: int = HELD_TOKENS  # that a validation in the course of the run scores
    has_answers: bool = False  # some file has prompts with answers


def _given_tokenizer(options: TrainOptions) -> Tokenizer | None:
    if options.tokenizer is None or not Path(options.tokenizer).exists():
        return None
    tokenizer = Tokenizer.from_file(options.tokenizer)
    if options.vocab and options.vocab < tokenizer.vocab_size:
        raise UzaleatError(f"--vocab is {options.vocab}, but {options.tokenizer} has {tokenizer.vocab_size} tokens")
    return tokenizer


def _without(source: Source, holdout: Source) -> Source:
    """The source less the held-out files, which people often keep in the same folder."""
    rest = replace(source, excluded=frozenset(file.path.resolve() for file in holdout.find()[0]))
    if source.find()[0] and not rest.find()[0]:
        raise UzaleatError("--holdout is all of the data, which leaves nothing to train on")
    return rest


def _holdout_of(source: Source, options: TrainOptions, monitor: Monitor) -> Source | None:
    if options.holdout is not None:
        return source_of(options.holdout, options)
    usual = USUAL_HOLDOUT.resolve()
    if not usual.is_file() or all(file.path.resolve() == usual for file in source.find()[0]):
        return None
    monitor.note(f"{USUAL_HOLDOUT} is in this folder, so it is the held-out data.")
    return source_of(USUAL_HOLDOUT, options)


def _alike(held_out: Documents | None, train: Documents, monitor: Monitor) -> Documents | None:
    """Validation must be of what is learned."""
    if held_out and bool(held_out.choices) != bool(train.choices):
        monitor.warning("only one of the data and the held-out data has questions with options")
        return None
    return held_out


def load_training_data(
    source: Source,
    options: TrainOptions,
    stored: Tokenizer | None,
    vocab: int | None,
    validates: bool,
    monitor: Monitor,
    *,
    memory: int | None = None,
    writes: bool = True,
    masked: bool = False,
    pretrained: bool = False,
) -> TrainingData:
    """With no tokenizer stored or given, one of `vocab` tokens is trained. `validates` asks for held-out data.

    `memory` is the bytes that preparing may add to the command's. Without `writes`, only the cache is written.
    A tokenizer gains what the data needs of it: a mask token for a `masked` model, else a chat template for dialogue.
    """
    holdout = _holdout_of(source, options, monitor)
    source = _without(source, holdout) if holdout else source
    given = stored or _given_tokenizer(options)
    is_base = given and not (masked or given.bare or given.chat_template)
    corpus = tokenize(
        source, given.with_chat() if given and is_base else given, vocab, options.threads, monitor, memory, masked
    )
    tokenizer, documents = corpus.tokenizer, corpus.documents
    if given and is_base and not documents.dialogue_share:  # plain text has the same ids either way
        tokenizer = given
    if writes and options.tokenizer is not None and not Path(options.tokenizer).exists():
        tokenizer.save(options.tokenizer)
        monitor.note(f"Wrote the tokenizer to {options.tokenizer}.")
    judged = FEW_HELD_TOKENS if pretrained and not documents.choices else HELD_TOKENS
    has_answers = any((file.shape or "").startswith("prompt and answer") for file in corpus.report.files)
    data = TrainingData(tokenizer, documents, None, corpus.fingerprint, judged_tokens=judged, has_answers=has_answers)
    if holdout and validates:
        held = tokenize(holdout, tokenizer, None, options.threads, monitor, memory)
        data = replace(
            data, fingerprint=f"{data.fingerprint} whole", holdout=holdout, holdout_fingerprint=held.fingerprint
        )
        return replace(data, held_out=_alike(held.documents, documents, monitor))
    train, held_out = documents.split(HELD_SHARE if validates else 0, judged)
    return replace(data, train=train, held_out=_alike(held_out, train, monitor))


def held_out_file(data: TrainingData, folder: Path) -> Path:
    """The held-out records as JSONL. A user's own such file stays as it is, with the keys that its plugin expects."""
    files = data.holdout.find()[0] if data.holdout else []
    if len(files) == 1 and files[0].path.suffix.lower() == ".jsonl":
        return files[0].path
    assert data.held_out
    with (path := folder / USUAL_HOLDOUT).open("w", encoding="utf-8") as file:
        for record in data.held_out.records(data.tokenizer):
            print(json.dumps(record_json(record), ensure_ascii=False), file=file)
    return path
