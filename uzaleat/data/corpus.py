"""A source, tokenized: found in the cache, or prepared into it."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uzaleat.data import cache
from uzaleat.data.allowance import share_out
from uzaleat.data.bpe import DEFAULT_VOCAB, check_vocab
from uzaleat.data.documents import Documents
from uzaleat.data.job import Job, Progress, run_in_child
from uzaleat.data.report import FileReport, Report
from uzaleat.data.source import DataFile, Source
from uzaleat.data.store import TokenStore, read_index
from uzaleat.data.tokenizer import Tokenizer
from uzaleat.errors import UzaleatError


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    documents: Documents
    report: Report
    fingerprint: str  # of the tokens, their loss mask and the documents' bounds
    is_lean: bool  # its tokenizer was trained on less text than more memory would allow


def prepare(
    source: Source,
    *,
    tokenizer: Tokenizer | None,
    vocab: int | None = None,
    threads: int | None = None,
    memory: int | None = None,
    progress: Progress | None = None,
) -> Corpus:
    """Tokenizes the source. With no tokenizer, it first trains one of at most `vocab` tokens.

    `memory` is the bytes that the work may take, in a process of its own that has ended by the return.
    """
    vocab = DEFAULT_VOCAB if vocab is None else vocab
    if tokenizer is None:
        check_vocab(vocab)
    files, ignored = source.find()
    stamps = _stamps(files)
    content = _content_hash(source, files)
    allowance = share_out(memory, files, vocab, threads)
    most = allowance.word_bytes
    whole, trimmed = (cache.entry_path("tokenizer", content, vocab, size) for size in (None, most))
    trained: Any = None if tokenizer else cache.read_entry(whole)
    if not tokenizer and (not trained or trained["word_bytes"] > most):
        trained = cache.read_entry(trimmed)
    stored: Any = tokenizer.to_dict() if tokenizer else trained and trained["tokenizer"]
    entry = cache.entry_path("tokens", content, stored)
    try:
        facts = cache.read_entry(entry)
        if facts is None:
            with cache.draft_folder() as draft:
                facts = run_in_child(Job(source, stored, vocab, draft, allowance), progress)
                if _stamps(source.find()[0]) != stamps:
                    raise UzaleatError("The data changed while it was being read. Try again once it is written.")
                if new := facts.pop("trained"):  # the tokens are filed under it, where a resumed run will look
                    trained, stored = new, new["tokenizer"]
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
    return Corpus(tokenizer, documents, report, facts["fingerprint"], is_lean)


def _content_hash(source: Source, files: list[DataFile]) -> str:
    """Covers all that decides the records, and not where the files lie."""
    digest = hashlib.sha256(repr(replace(source, paths=())).encode())
    for file in files:
        digest.update(repr((file.format, file.path.suffix, file.named, _file_hash(file.path))).encode())
    return digest.hexdigest()


def _file_hash(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None  # the reader will say what is wrong


def _stamps(files: list[DataFile]) -> list[tuple[Path, int, int]]:
    return [(file.path, (status := file.path.stat()).st_size, status.st_mtime_ns) for file in files]


def _accounts(stored: list[dict[str, Any]], files: list[DataFile]) -> list[FileReport]:
    """The cached reports, under the paths that the files have now."""
    return [
        replace(FileReport(**account), path=str(file.path), reasons=[(n, why) for n, why in account["reasons"]])
        for account, file in zip(stored, files, strict=True)
    ]
