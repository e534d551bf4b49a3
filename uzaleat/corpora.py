"""The data that a command was pointed at, as tokens, with those records kept whole that its objective takes."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from uzaleat.config import KEYS, TrainConfig, flags_of
from uzaleat.data import Corpus, Documents, Report, Source, prepare
from uzaleat.data.labels import are_classes
from uzaleat.data.mixing import split_weight
from uzaleat.data.store import LABELLED, MATCHES
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.objectives import BY_RECORDS
from uzaleat.options import DataOptions, Paths, as_tuple, size_text
from uzaleat.tokenizer import Tokenizer

PAIR_SHAPES = "pair of texts", "prompt and answer", "dialogue", "preference pair"


@dataclass(frozen=True)
class Wanted:
    """The kinds of records to keep whole. Data that is not plainly of one is read as its good answers."""

    kinds: tuple[str, ...] = ()
    required_by: str | None = None  # for messages: the flag or model that takes the one kind, and no other records
    prompts: tuple[str, str] | None = None  # an embedding model's, to which a question and its answer are a match


GOOD_ANSWERS = Wanted()
Tell = Callable[[Report, Monitor], None]  # what to say of the files that were read


def source_of(data: Paths, options: DataOptions, system: str | None = None) -> Source:
    """`system` is the default of --system."""
    if not (paths := tuple(split_weight(os.fspath(path))[0] for path in as_tuple(data))):
        raise OptionError("there is no data; name a file or folder with --data")
    given = {name: getattr(options, name) for name in vars(DataOptions())}
    return Source.from_environment(paths, **given | {"system": system if options.system is None else options.system})


def weights_of(data: Paths) -> list[float | None]:
    return [split_weight(os.fspath(path))[1] for path in as_tuple(data)]


def with_trained_keys(source: Source, config: TrainConfig, monitor: Monitor) -> Source:
    """A source with no keys of its own takes a run's, in the files that have such columns."""
    keys = {name: key for name in KEYS if (key := getattr(config, name))}
    if not keys or any(getattr(source, name) for name in KEYS):
        return source
    monitor.note(f"Where the data has such columns, it is read as in training: {shlex.join(flags_of(keys))}")
    return replace(source, **keys, keys_are_hints=True)


def warn_of(report: Report, monitor: Monitor) -> None:
    for note in report.notes():
        monitor.warning(note)


def say_nothing(report: Report, monitor: Monitor) -> None:
    """For files that have been read once already."""


def tokenize(
    source: Source,
    tokenizer: Tokenizer | None,
    vocab: int | None,
    threads: int | None,
    monitor: Monitor,
    memory: int | None = None,
    masked: bool = False,
    tell: Tell = warn_of,
    day: str | None = None,
    wanted: Wanted = GOOD_ANSWERS,
) -> Corpus:
    source.download(monitor)
    prepared = partial(
        prepare,
        tokenizer=tokenizer,
        vocab=vocab,
        threads=threads,
        memory=memory,
        progress=monitor.preparing,
        masked=masked,
        day=day,
    )
    as_matches = replace(source, prompts=wanted.prompts)
    corpus = prepared(replace(as_matches if wanted.required_by else source, keeps=wanted.kinds))
    kind = corpus.documents.grouped
    is_plainly_one_kind = kind and all(corpus.documents.labels(kind))
    if kind == LABELLED:  # short answers are labels only if they repeat
        labels = corpus.documents.store.labels
        is_plainly_one_kind = are_classes(labels) or (len(labels) > 1 and has_shape(corpus.report, "text with a label"))
    may_match = wanted.prompts and not (wanted.required_by or (is_plainly_one_kind and kind != MATCHES))
    if may_match and has_shape(corpus.report, *PAIR_SHAPES) and (paired := prepared(as_matches)).documents.grouped:
        corpus = paired
    elif not (wanted.required_by or is_plainly_one_kind) and set(wanted.kinds).intersection(corpus.report.keepable):
        corpus = prepared(source)
    if corpus.excess:
        monitor.warning(
            f"preparing this data may have taken up to {size_text(corpus.excess)} more than the memory allows"
        )
    if corpus.is_lean:
        monitor.note("To fit the memory, the tokenizer learned from a smaller sample of the data.")
    tell(corpus.report, monitor)
    for warning in corpus.warnings:
        monitor.warning(warning)
    if wanted.required_by:
        return replace(corpus, documents=_required(corpus, source, wanted, monitor))
    return corpus


def has_shape(report: Report, *names: str) -> bool:
    return any(shape.startswith(names) for file in report.files for shape in (file.shape, *file.other_shapes))


def _required(corpus: Corpus, source: Source, wanted: Wanted, monitor: Monitor) -> Documents:
    (kind,), documents, names = wanted.kinds, corpus.documents, ", ".join(source.paths)
    if not (count := sum(documents.labels(kind))):
        others = [other for other in corpus.report.keepable if other not in (kind, LABELLED)]
        found = f"{others[0]}, which are for --objective {BY_RECORDS[others[0]].task}" if others else "none"
        columns = "; in a table, name the columns with --input-key or --prompt-format, and --output-key"
        raise UzaleatError(
            f"{wanted.required_by} needs {kind}, such as {BY_RECORDS[kind].example}, "
            f"and {names} has {found}{columns * (kind in (LABELLED, MATCHES) and not others)}"
        )
    if count == len(documents):
        return documents
    monitor.warning(f"{len(documents) - count:,} records of {names} are no {kind}, and are left out")
    return documents.only(kind)
