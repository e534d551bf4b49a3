"""Tokenizes a source in a child process, unless its tokens are in the cache already.

The parsers and the BPE trainer keep much of the memory that they take, and only a process that ends gives it back.
"""

import datetime
import hashlib
import json
import math
import pickle
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uzaleat.data.documents import Documents
from uzaleat.data.preparing.allowance import Allowance, least_bytes, share_out
from uzaleat.data.preparing.tally import template_warnings
from uzaleat.data.readers.formats import DataFile
from uzaleat.data.readers.pack_rows import code_key
from uzaleat.data.readers.rows import is_compressed
from uzaleat.data.reading import FileReport, RecordTooLargeError, Report
from uzaleat.data.source import Source
from uzaleat.data.store import TokenStore, read_index
from uzaleat.errors import UzaleatError
from uzaleat.packs import HOST
from uzaleat.system import cache
from uzaleat.system.processes import cause_of_death, has_aborted, start_module
from uzaleat.tokenizer.bpe import DEFAULT_VOCAB, check_vocab
from uzaleat.tokenizer.tokenizer import Tokenizer, as_stored

Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    documents: Documents
    report: Report
    fingerprint: str  # of the tokens, their loss mask and the documents' bounds
    is_lean: bool  # its tokenizer was trained on less text than more memory would allow
    copies: int  # records that repeat an earlier one
    starts: list[int]  # of each file's records in the store, up to the last file that has any
    warnings: list[str]  # of what the chat template refuses or leaves out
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
    day: str | None = None,
) -> Corpus:
    """Tokenizes the source. With no tokenizer, it first trains one of at most `vocab` tokens.

    `memory` is the bytes that the work may take, in a process of its own that has ended by the return.
    With `masked`, which is for an encoder, the tokenizer gains a mask token if it has none. `day` is the date for a
    chat template that writes one, by default today.
    """
    vocab = DEFAULT_VOCAB if vocab is None else vocab
    if tokenizer is None:
        check_vocab(vocab)
        vocab -= masked
    elif masked:
        tokenizer = tokenizer.with_mask()
    files, ignored = source.find()
    content = _content_hash(source, files)
    day = (day or today()) if tokenizer and tokenizer.writes_date else None
    allowance = share_out(memory, files, tokenizer.vocab_size if tokenizer else vocab, threads)
    most = allowance.word_bytes
    whole, trimmed = (cache.entry_path("tokenizer", content, vocab, size) for size in (None, most))
    trained: Any = None if tokenizer else cache.read_entry(whole)
    if not tokenizer and (not trained or trained["word_bytes"] > most):
        trained = cache.read_entry(trimmed)
    stored: Any = tokenizer.stored if tokenizer else trained and _in_use(trained, masked)

    def entry_for(facts: Any) -> Path:
        """Data that has none of the records to keep whole has one entry, whatever was asked for."""
        keeps = source.keeps if facts and set(source.keeps).intersection(facts["keepable"]) else ()
        return cache.entry_path("tokens", content, hashlib.sha256(stored or b"").hexdigest(), day, *keeps)

    excess = 0
    try:
        facts = cache.read_entry(entry := entry_for(None))
        if source.keeps and (facts is None or entry_for(facts) != entry):
            facts = cache.read_entry(entry := entry_for({"keepable": source.keeps}))
        if facts is None:
            least = least_bytes(files, tokenizer.vocab_size if tokenizer else 0)
            excess = 0 if memory is None else max(0, least - memory)
            with cache.draft_folder() as draft:
                facts = _run(Job(source, stored, vocab, draft, allowance, masked, day), memory, progress)
                if _content_hash(source, source.find()[0]) != content:
                    raise UzaleatError("The data changed while it was being read. Try again once it is written.")
                if _reader_failed(facts, files):  # filed where no later run looks
                    content += repr((facts["fingerprint"], facts["files"]))
                    whole = trimmed = cache.entry_path("tokenizer", content, vocab)
                if new := facts.pop("trained"):  # the tokens are filed under it, where a resumed run will look
                    trained, stored = new, _in_use(new, masked)
                    cache.publish(draft / "tokenizer", trimmed if new["word_bytes"] > most else whole, new)
                cache.publish(draft / "tokens", entry := entry_for(facts), facts)
            cache.evict([entry, whole, trimmed], cache.MAX_BYTES)
        tokenizer = tokenizer or Tokenizer.from_dict(json.loads(stored))
        documents = Documents(TokenStore(entry, tokenizer, facts["labels"]), read_index(entry))
    except OSError as error:
        raise cache.unusable(error) from error
    report = _report(facts, files, ignored)
    report.too_short = report.examples - report.refused - len(documents)
    is_lean = bool(trained) and trained["word_bytes"] > most and most < share_out(None, files, vocab, 1).word_bytes
    warnings = template_warnings(facts["refused"], facts["losses"], report)
    return Corpus(
        tokenizer, documents, report, facts["fingerprint"], is_lean, facts["copies"], facts["starts"], warnings, excess
    )


def today() -> str:
    return datetime.date.today().isoformat()


def read_through(source: Source, memory: int | None = None, progress: Progress | None = None) -> Report:
    """Reads every record, which needs no tokenizer. It raises what `prepare` would raise about the files."""
    return _report(_measured(source, math.inf, memory, progress), *source.find())


def unpacked_size(source: Source, enough: int, memory: int | None = None) -> int:
    """About how many bytes the data has with no compression. Counting may stop at `enough`."""
    files = source.find()[0]
    if not any(file.format == "parquet" or file.reader or is_compressed(file.path) for file in files):
        return sum(file.path.stat().st_size for file in files)
    return int(_measured(source, enough, memory, None)["bytes"])


def _measured(source: Source, enough: float, memory: int | None, progress: Progress | None) -> Any:
    def measure(folder: Path) -> dict[str, Any]:
        with cache.draft_folder() as draft:
            return run_in_child(Measuring(source, enough, memory, draft), progress)

    files = source.find()[0]
    entry = cache.entry_path("size", _content_hash(source, files), enough, *source.keeps)
    facts = cache.remembered(entry, measure)
    if _reader_failed(facts, files):
        shutil.rmtree(entry, ignore_errors=True)
    return facts


def _reader_failed(facts: dict[str, Any], files: list[DataFile]) -> bool:
    """Whether a pack's reader gave up a file. The cause, such as a missing library, may go while the key stays."""
    failed = (file.reader for account, file in zip(facts["files"], files, strict=False) if account["problem"])
    return any(reader and reader.pack != HOST for reader in failed)  # the key has the libraries of our own


@dataclass(frozen=True)
class Job:
    source: Source
    tokenizer: bytes | None  # as it is stored; None: train one
    vocab: int
    draft: Path
    allowance: Allowance
    masked: bool  # the tokenizer gains a mask token
    day: str | None
    tokenizes: bool = True  # else it only trains


@dataclass(frozen=True)
class Measuring:
    source: Source
    enough: float  # bytes of text, after which it stops reading
    memory: int | None
    draft: Path


def run_in_child(job: Job | Measuring, progress: Progress | None) -> dict[str, Any]:
    """Sends the job to the worker's input, and follows the events on its output, a JSON line each, to the result."""
    variables = {
        "TOKENIZERS_PARALLELISM": "true",
        "RAYON_NUM_THREADS": str(job.allowance.threads if isinstance(job, Job) else 1),
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # its own keeps 20 MB more
        "OPENBLAS_NUM_THREADS": "1",
    }
    child = start_module("uzaleat.data.preparing.worker", variables, log := job.draft / "log")
    assert child.stdin and child.stdout
    in_library = None  # the file that a reader has in hand
    with suppress(BrokenPipeError), child:  # a child that died early is explained below
        try:
            pickle.dump(job, child.stdin)
            child.stdin.flush()  # and left open: the worker ends when it closes
            for line in child.stdout:
                match json.loads(line) if line.endswith(b"\n") else None:
                    case ["progress", stage, share] if progress:
                        progress(stage, share)
                    case ["library", path]:
                        in_library = path
                    case ["too large", text]:
                        raise RecordTooLargeError(text)
                    case ["error", text]:
                        raise UzaleatError(text)
                    case ["result", dict(result)]:
                        return result
            child.wait()
        finally:
            child.kill()
    if in_library and has_aborted(child.returncode):  # as native libraries do when they reach the cap
        raise RecordTooLargeError(
            f"{in_library}: its reader aborted, most likely for lack of memory. Split it up, or give a larger --memory."
        )
    raise UzaleatError(f"Preparing the data failed: {cause_of_death(child.returncode, log)}.")


def _in_use(trained: dict[str, Any], masked: bool) -> bytes:
    stored = trained["tokenizer"]
    return Tokenizer.from_dict(stored).with_mask().stored if masked else as_stored(stored)


def _run(job: Job, memory: int | None, progress: Progress | None) -> dict[str, Any]:
    alone = replace(job, allowance=replace(job.allowance, processes=1, reader_bytes=memory))
    if job.allowance.processes == 1:
        return run_in_child(alone, progress)
    # Each fork of a process that has trained the tokenizer would carry what the trainer left behind.
    first = {} if job.tokenizer else run_in_child(replace(alone, tokenizes=False), progress)
    tokenizer = job.tokenizer or _in_use(first["trained"], job.masked)
    try:
        return run_in_child(replace(job, tokenizer=tokenizer), progress) | first
    except RecordTooLargeError:  # it may fit in the memory that the forks took
        shutil.rmtree(job.draft / "tokens")
        return run_in_child(replace(alone, tokenizer=tokenizer), progress) | first


def _content_hash(source: Source, files: list[DataFile]) -> str:
    """The cache key of the data. It covers all that decides the records, and not where the files lie."""
    digest = hashlib.sha256(repr(replace(source, paths=(), keeps=())).encode())
    for file in files:
        digest.update(
            repr((file.format, file.path.suffix, file.named, file.is_code, cache.file_hash(file.path))).encode()
        )
    for reader in sorted({file.reader for file in files if file.reader}):
        digest.update(repr(code_key(reader)).encode())
    return digest.hexdigest()


def _report(facts: dict[str, Any], files: list[DataFile], ignored: dict[str, str]) -> Report:
    """The cached report, under the paths that the files have now."""
    accounts = [FileReport.of(account, str(file.path)) for account, file in zip(facts["files"], files, strict=True)]
    return Report(accounts, ignored, first=facts["first"], keepable=facts["keepable"], examples=facts["examples"])
