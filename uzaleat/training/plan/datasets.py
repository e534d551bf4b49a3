"""A run's data: what it learns from, and what it holds out."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

from uzaleat.corpora import GOOD_ANSWERS, Tell, Wanted, has_shape, say_nothing, source_of, tokenize, warn_of, weights_of
from uzaleat.data import Corpus, Documents, Report, Source, prepare, read_through, record_json
from uzaleat.data.copies import separate
from uzaleat.data.documents import MIN_HELD_TOKENS
from uzaleat.data.labels import check_learnable, in_order, label_places
from uzaleat.data.mixing import mix
from uzaleat.data.preparing.corpus import today
from uzaleat.data.store import LABELLED, MATCHES
from uzaleat.errors import UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.options import TemplateOptions, TrainOptions
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.template_options import with_template_options
from uzaleat.training.plan.sizing import RECITING_TOKENS

USUAL_HOLDOUT = Path("holdout.jsonl")
ALL_HELD_OUT = "--holdout is all of the data, which leaves nothing to train on"
HELD_SHARE, HELD_GROUPS_SHARE = 0.03, 0.1  # a pair or a thumb gives only one target
MAX_HELD_RECORDS = 0.1  # beside a few long records, that share of the tokens could be all the short ones
HELD_TOKENS = 16_384
LOST_SHARE, HOLDOUT_LOST_SHARE = 0.03, 0.5  # of the data, at most, that goes for repeating what is held out
MAX_LOST_TOKENS = 1 << 20  # for a held-out share
FEW_HELD_TOKENS = 4096  # for a pretrained model, which is slow to score; but a question gives only one target
HELD_TEXTS = 500  # of labelled ones, however long they are: enough to tell an accuracy to about a point


def _show(report: Report, monitor: Monitor) -> None:
    monitor.note("\n".join(report.lines()))
    warn_of(report, monitor)


def _show_held_out(report: Report, monitor: Monitor) -> None:
    monitor.note("\n".join(["Held out:", *(f"  {line}" for line in report.file_lines())]))
    warn_of(report, monitor)


def tokenize_for_training(
    source: Source,
    given: Tokenizer | None,
    options: TemplateOptions,
    vocab: int | None,
    threads: int | None,
    monitor: Monitor,
    memory: int | None,
    masked: bool = False,
    tell: Tell = _show,
    day: str | None = None,
    wanted: Wanted = GOOD_ANSWERS,
) -> Corpus:
    """A tokenizer gains what the data needs of it: a mask token for a `masked` model, else a template for dialogue."""
    if not given and (options.template is not None or options.template_set):  # which are options of a tokenizer
        given = prepare(source, tokenizer=None, vocab=vocab, threads=threads, memory=memory, masked=masked).tokenizer
    given = given and with_template_options(given.with_mask() if masked else given, options, monitor)
    chatty = given.with_chat() if given and not masked else given
    corpus = tokenize(source, chatty, vocab, threads, monitor, memory, masked, tell, day, wanted)
    is_plain = not corpus.documents.dialogue_share  # which has the same ids with no template
    return replace(corpus, tokenizer=given) if given and is_plain else corpus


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
    copies: int = 0  # records that repeat an earlier one
    keepable: tuple[str, ...] = ()  # the kinds of its records that can be kept whole
    day: str | None = None  # that the chat template wrote
    # What lay on both sides, and so was taken from each.
    unlearned_tokens: int = 0
    unscored_tokens: int = 0
    # As format 1 split it, by tokens alone. The order of batches depends on the split, so its runs resume only on this.
    old_split: "TrainingData | None" = None

    @property
    def is_for_reciting(self) -> bool:
        """So little data, with no held-out files of its own, is meant to be learned by heart."""
        return not self.holdout and self.train.tokens < RECITING_TOKENS

    def is_same_as(self, fingerprint: str) -> bool:
        """However each was split: a fingerprint's first word stands for the data, and the rest for the split."""
        return fingerprint.partition(" ")[0] == self.fingerprint.partition(" ")[0]

    def duplicate_notes(self) -> list[str]:
        notes = {
            "Copies: {:,} of the records repeat an earlier one.": self.copies,
            "{:,} tokens repeat held-out data, and are not trained on.": self.unlearned_tokens,
            "{:,} held-out tokens are in the training data too, and are not scored.": self.unscored_tokens,
        }
        lines = [text.format(count) for text, count in notes.items() if count]
        is_off = self.old_split and not self.held_out
        return lines + ["The data repeats itself so much that no part of it can be held out."] * bool(is_off)


def _given_tokenizer(options: TrainOptions) -> Tokenizer | None:
    if options.tokenizer is None or not Path(options.tokenizer).exists():
        return None
    tokenizer = Tokenizer.from_file(options.tokenizer)
    if options.vocab and options.vocab < tokenizer.vocab_size:
        raise UzaleatError(f"--vocab is {options.vocab}, but {options.tokenizer} has {tokenizer.vocab_size} tokens")
    return tokenizer


def _without(source: Source, holdout: Source) -> Source:
    """The source less the held-out files, which people often keep in the same folder."""
    rest = replace(source, excluded=source.excluded | {file.path.resolve() for file in holdout.find()[0]})
    if source.find()[0] and not rest.find()[0]:
        raise UzaleatError(ALL_HELD_OUT)
    return rest


def _holdout_of(source: Source, options: TrainOptions, takes_usual: bool, monitor: Monitor) -> Source | None:
    if options.holdout is not None:
        (holdout := source_of(options.holdout, options)).download(monitor)
        return holdout
    usual = USUAL_HOLDOUT.resolve()
    if not takes_usual or not usual.is_file() or all(file.path.resolve() == usual for file in source.find()[0]):
        return None
    monitor.note(f"{USUAL_HOLDOUT} is in this folder, so it is the held-out data.")
    return source_of(USUAL_HOLDOUT, options)


def _alike(data: TrainingData, monitor: Monitor) -> TrainingData:
    """Validation must be of what is learned."""
    data = replace(data, old_split=data.old_split and _alike(data.old_split, Monitor()))
    if data.held_out and bool(data.held_out.choices) != bool(data.train.choices):
        monitor.warning("only one of the data and the held-out data has questions with options")
        return replace(data, held_out=None)
    return data


def show_data(source: Source, options: TrainOptions, memory: int | None, monitor: Monitor) -> None:
    """Reads the data with no tokenizer, so that it is shown, or refused, before a model is downloaded."""
    holdout = _holdout_of(source, options, False, monitor)
    _show(read_through(_without(source, holdout) if holdout else source, memory, monitor.preparing), monitor)
    if holdout:
        _show_held_out(read_through(replace(holdout, keeps=source.keeps), memory, monitor.preparing), monitor)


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
    takes_usual_holdout: bool = False,
    is_shown: bool = False,
    day: str | None = None,
    wanted: Wanted = GOOD_ANSWERS,
) -> TrainingData:
    """With no tokenizer stored or given, one of `vocab` tokens is trained. `validates` asks for held-out data.

    `memory` is the bytes that preparing may add to the command's. Without `writes`, only the cache is written.
    `day` is the date for a chat template that writes one, by default today.
    `takes_usual_holdout` makes ./holdout.jsonl the default --holdout. `is_shown` says that `show_data` has run.
    """
    holdout = _holdout_of(source, options, takes_usual_holdout, monitor)
    source = _without(source, holdout) if holdout else source
    given = stored or _given_tokenizer(options)
    show, show_held_out = (say_nothing, say_nothing) if is_shown else (_show, _show_held_out)
    day = day or today()
    corpus = tokenize_for_training(
        source, given, options, vocab, options.threads, monitor, memory, masked, show, day, wanted
    )
    tokenizer, documents = corpus.tokenizer, corpus.documents
    if writes and options.tokenizer is not None and not Path(options.tokenizer).exists():
        tokenizer.save(options.tokenizer)
        monitor.note(f"Wrote the tokenizer to {options.tokenizer}.")
    judged = FEW_HELD_TOKENS if pretrained and not (documents.choices or documents.grouped) else HELD_TOKENS
    has_answers = has_shape(corpus.report, "prompt and answer")
    data = TrainingData(
        tokenizer, documents, None, corpus.fingerprint, None, None, judged, has_answers, copies=corpus.copies
    )
    data, kind = replace(data, keepable=tuple(corpus.report.keepable)), documents.grouped
    if kind == "thumbs" and not all(counts := documents.labels(kind)):
        way, advice = ("up", "add bad answers, or give --objective next") if counts[1] else ("down", "add good answers")
        raise UzaleatError(f"every thumb is {way}, and {wanted.required_by} needs both kinds; {advice}")
    if kind == LABELLED:
        check_learnable(documents.store.labels, ", ".join(source.paths))
    if holdout and validates:
        alike = Wanted((kind,), "--holdout, like --data,") if kind else GOOD_ANSWERS
        alike = replace(alike, prompts=wanted.prompts or ("", "")) if kind == MATCHES else alike
        held = tokenize(holdout, tokenizer, None, options.threads, monitor, memory, False, show_held_out, day, alike)
        label_places(held.documents.store.labels, in_order(documents.store.labels), holdout.paths[0], "--data")
        data = _with_holdout(data, holdout, held)
    elif validates:
        data = _with_share_held_out(data)
    data = _as_sequences(replace(_alike(data, monitor), day=day if tokenizer.writes_date else None))
    return _mixed(data, corpus, source, weights, monitor) if any(weights := weights_of(options.data)) else data


def _as_sequences(data: TrainingData) -> TrainingData:
    train, held_out = data.train.sequences(), data.held_out and data.held_out.sequences()
    return replace(data, train=train, held_out=held_out, old_split=data.old_split and _as_sequences(data.old_split))


def _mixed(
    data: TrainingData, corpus: Corpus, source: Source, weights: list[float | None], monitor: Monitor
) -> TrainingData:
    documents, shares, repeats = mix(data.train, corpus, source, weights)
    for path, share, times in zip(source.paths, shares, repeats, strict=True):
        often = "once" if times == 1 else f"{times:,.1f} times"
        monitor.note(f"{path} gives {share:.1%} of the scored tokens, and comes {often} in an epoch.")
    return replace(data, train=documents, fingerprint=f"{data.fingerprint} mixed {documents.digest()}")


def _with_share_held_out(data: TrainingData) -> TrainingData:
    share = HELD_GROUPS_SHARE if data.train.grouped else HELD_SHARE
    limits = (data.train.tokens, HELD_TEXTS) if data.train.grouped == LABELLED else (data.judged_tokens, None)
    train, held_out = data.train.split(share, *limits)
    plain = replace(data, train=train, held_out=held_out)
    if len(train) < len(data.train) - (most := math.ceil(MAX_HELD_RECORDS * len(data.train))):
        train, held_out = data.train.split(share, limits[0], most)
    if not held_out:
        return plain
    max_lost = min(int(LOST_SHARE * data.train.tokens), MAX_LOST_TOKENS)
    kept, held = separate(train, held_out, max_lost, data.fingerprint, held_out.digest())
    if kept is plain.train and held is plain.held_out:
        return plain
    if not held or held.tokens < min(MIN_HELD_TOKENS, held_out.tokens // 2):
        return replace(data, fingerprint=f"{data.fingerprint} unsplit", old_split=plain)
    drawn = replace(data, train=train, held_out=held_out)
    return _deduplicated(drawn, kept, held, f"{data.fingerprint} {held.digest()}", plain)


def _with_holdout(data: TrainingData, holdout: Source, held: Corpus) -> TrainingData:
    if held.fingerprint == data.fingerprint:
        raise UzaleatError(ALL_HELD_OUT)
    plain = replace(data, held_out=held.documents, fingerprint=f"{data.fingerprint} whole", holdout=holdout)

    def apart(max_lost: int) -> TrainingData:
        kept, scored = separate(data.train, held.documents, max_lost, data.fingerprint, held.fingerprint)
        fingerprint = plain.fingerprint if kept is data.train else f"{data.fingerprint} less {held.fingerprint}"
        trimmed = f" {scored.digest()}" if scored and scored is not held.documents else ""
        return replace(_deduplicated(plain, kept, scored, fingerprint), holdout_fingerprint=held.fingerprint + trimmed)

    best = apart(int(HOLDOUT_LOST_SHARE * data.train.tokens))
    if not best.held_out:
        raise UzaleatError("all of --holdout is in the data too, and makes up most of it; hold out other records")
    return replace(best, old_split=apart(0)) if best.unlearned_tokens else best


def _deduplicated(
    plain: TrainingData, train: Documents, held: Documents | None, fingerprint: str, before: TrainingData | None = None
) -> TrainingData:
    assert plain.held_out
    return replace(
        plain,
        train=train,
        held_out=held,
        fingerprint=fingerprint,
        unlearned_tokens=plain.train.tokens - train.tokens,
        unscored_tokens=plain.held_out.tokens - (held.tokens if held else 0),
        old_split=before,
    )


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
