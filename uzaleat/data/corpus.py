"""A source, tokenized: found in the cache, or prepared into it."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from uzaleat.data import cache
from uzaleat.data.allowance import least_bytes, share_out
from uzaleat.data.bpe import DEFAULT_VOCAB, check_vocab
from uzaleat.data.documents import Documents
from uzaleat.data.job import Job, Measuring, Progress, run_in_child
from uzaleat.data.report import FileReport, Report
from uzaleat.data.source import DataFile, Source
from uzaleat.data.store import TokenStore, read_index
from uzaleat.data.tokenizer import Tokenizer
from uzaleat.data.unpacking import is_compressed
from uzaleat.errors import UzaleatError


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    documents: Documents
    report: Report
    fingerprint: str  # of the tokens, their loss mask and the documents' bounds
    is_lean: bool  # its tokenizer was trained on less text than more memory would allow
    excess: int = 0  # bytes by which preparing it, just now, may have gone over its memory


def prepare(
    source: Source,
    *,
    tokenizer: Tokenizer | None,
    vocab: int | None = None,
    threads: int | None = None,
    memory: int | None = None,
    progress: Progress | None = None,
    masked: bool = False,
) -> Corpus:
    """Tokenizes the source. With no tokenizer, it first trains one of at most `vocab` tokens.

    `memory` is the bytes that the work may take, in a process of its own that has ended by the return.
    With `masked`, which is for an encoder, the tokenizer gains a mask token if it has none.
    """
    vocab = DEFAULT_VOCAB if vocab is None else vocab
    if tokenizer is None:
        check_vocab(vocab)
        vocab -= masked
    elif masked:
        tokenizer = tokenizer.with_mask()
    files, ignored = source.find()
    content = _content_hash(source, files)
    allowance = share_out(memory, files, tokenizer.vocab_size if tokenizer else vocab, threads)
    most = allowance.word_bytes
    whole, trimmed = (cache.entry_path("tokenizer", content, vocab, size) for size in (None, most))
    trained: Any = None if tokenizer else cache.read_entry(whole)
    if not tokenizer and (not trained or trained["word_bytes"] > most):
        trained = cache.read_entry(trimmed)
    stored: Any = tokenizer.to_dict() if tokenizer else trained and _in_use(trained, masked)
    entry = cache.entry_path("tokens", content, stored)
    excess = 0
    try:
        facts = cache.read_entry(entry)
        if facts is None:
            excess = 0 if memory is None else max(0, least_bytes(files) - memory)
            with cache.draft_folder() as draft:
                facts = _run(Job(source, stored, vocab, draft, allowance, masked), progress)
                if _content_hash(source, source.find()[0]) != content:
                    raise UzaleatError("The data changed while it was being read. Try again once it is written.")
                if new := facts.pop("trained"):  # the tokens are filed under it, where a resumed run will look
                    trained, stored = new, _in_use(new, masked)
                    entry = cache.entry_path("tokens", content, stored)
                    cache.publish(draft / "tokenizer", trimmed if new["word_bytes"] > most else whole, new)
                cache.publish(draft / "tokens", entry, facts)
            cache.evict(keep=[entry, whole, trimmed])
        tokenizer = tokenizer or Tokenizer.from_dict(stored)
        documents = Documents(TokenStore(entry, tokenizer), read_index(entry))
    except OSError as error:
        raise cache.unusable(error) from error
    report = Report(_accounts(facts["files"], files), ignored)
    report.too_short = report.records - len(documents)
    is_lean = bool(trained) and trained["word_bytes"] > most and most < share_out(None, files, vocab, 1).word_bytes
    return Corpus(tokenizer, documents, report, facts["fingerprint"], is_lean, excess)


def unpacked_size(source: Source, enough: int) -> int:
    """About how many bytes the data has with no compression. Counting may stop at `enough`."""
    files = source.find()[0]
    if not any(file.format == "parquet" or is_compressed(file.path) for file in files):
        return sum(file.path.stat().st_size for file in files)
    entry = cache.entry_path("size", _content_hash(source, files), enough)
    try:
        if (facts := cache.read_entry(entry)) is None:
            with cache.draft_folder() as draft:
                facts = run_in_child(Measuring(source, enough, draft), None)
                cache.publish(draft / "size", entry, facts)
    except OSError as error:
        raise cache.unusable(error) from error
    return int(facts["bytes"])


def _in_use(trained: dict[str, Any], masked: bool) -> Any:
    return Tokenizer.from_dict(trained["tokenizer"]).with_mask().to_dict() if masked else trained["tokenizer"]


def _run(job: Job, progress: Progress | None) -> dict[str, Any]:
    if job.tokenizer or job.allowance.processes == 1:
        return run_in_child(job, progress)
    # Each fork of a process that has trained the tokenizer would carry what the trainer left behind.
    first = run_in_child(replace(job, tokenizes=False), progress)
    return run_in_child(replace(job, tokenizer=first["trained"]["tokenizer"]), progress) | first


def _content_hash(source: Source, files: list[DataFile]) -> str:
    """Covers all that decides the records, and not where the files lie."""
    digest = hashlib.sha256(repr(replace(source, paths=())).encode())
    for file in files:
        digest.update(repr((file.format, file.path.suffix, file.named, cache.file_hash(file.path))).encode())
    return digest.hexdigest()


def _accounts(stored: list[dict[str, Any]], files: list[DataFile]) -> list[FileReport]:
    """The cached reports, under the paths that the files have now."""
    return [
        replace(FileReport(**account), path=str(file.path), reasons=[(n, why) for n, why in account["reasons"]])
        for account, file in zip(stored, files, strict=True)
    ]
