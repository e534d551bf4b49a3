"""A source, tokenized: found in the cache, or prepared into it."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uzaleat.data import cache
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


def prepare(
    source: Source,
    *,
    tokenizer: Tokenizer | None,
    vocab: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Corpus:
    """Tokenizes the source. With no tokenizer, it first trains one of at most `vocab` tokens."""
    vocab = DEFAULT_VOCAB if vocab is None else vocab
    files, ignored = source.find()
    stamps = _stamps(files)
    content = _content_hash(source, files)
    trained = cache.entry_path("tokenizer", content, vocab)
    if tokenizer is None:
        check_vocab(vocab)
    stored = tokenizer.to_dict() if tokenizer else cache.read_entry(trained)
    entry = cache.entry_path("tokens", content, stored)
    try:
        facts = cache.read_entry(entry)
        if facts is None:
            with cache.draft_folder() as draft:
                facts = run_in_child(Job(source, stored, vocab, draft), threads, progress)
                if _stamps(source.find()[0]) != stamps:
                    raise UzaleatError("The data changed while it was being read. Try again once it is written.")
                if stored is None:  # the tokens are filed under this tokenizer, where a resumed run will look
                    stored = facts.pop("tokenizer")
                    entry = cache.entry_path("tokens", content, stored)
                    cache.publish(draft / "tokenizer", trained, stored)
                cache.publish(draft / "tokens", entry, facts)
            cache.evict(keep=[entry, trained])
        tokenizer = tokenizer or Tokenizer.from_dict(stored)
        documents = Documents(TokenStore(entry, tokenizer), read_index(entry))
    except OSError as error:
        raise cache.unusable(error) from error
    report = Report(_accounts(facts["files"], files), ignored)
    report.too_short = report.records - len(documents)
    return Corpus(tokenizer, documents, report, facts["fingerprint"])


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
