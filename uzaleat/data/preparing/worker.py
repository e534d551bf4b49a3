"""The child process: trains the tokenizer if need be, and writes the tokens into the job's draft folder."""

import ctypes
import heapq
import json
import os
import pickle
import random
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from uzaleat.data.cache import unusable
from uzaleat.data.preparing.allowance import MemoryCap
from uzaleat.data.preparing.job import Job, Measuring
from uzaleat.data.preparing.tokenizing import write_store
from uzaleat.data.reading import Reading, RecordTooLargeError
from uzaleat.data.records import Record, texts_of
from uzaleat.data.report import Report
from uzaleat.data.source import Source
from uzaleat.data.store import count_copies
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.bpe import sample_bytes, train_tokenizer, trim_sample
from uzaleat.tokenizer.text import cut_text
from uzaleat.tokenizer.tokenizer import Tokenizer

PROGRESS_SECONDS = 0.1


def sample_text(records: Iterable[Record], vocab: int) -> list[str]:
    """Short pieces drawn evenly from all the records, in a random order."""
    room = sample_bytes(vocab)
    draw = random.Random(0).random
    kept: list[tuple[float, int, str]] = []  # a heap; the pieces that drew the highest numbers stay
    bar = 0.0
    for record in records:
        for text in [f"{m.role}\n{m.content}" for m in record] if isinstance(record, tuple) else texts_of(record):
            for piece in cut_text(text, 256, 512):  # short, as the trainer is quadratic in a word's length
                if (luck := draw()) < bar:
                    continue
                # The trainer's memory grows with distinct words, and in text without spaces all of them are.
                cost = (len(piece.encode()) + 8) * (1 if piece.count(" ") * 32 >= len(piece) else 4)
                heapq.heappush(kept, (luck, cost, piece))
                room -= cost
                while room < 0:
                    bar, cost, _ = heapq.heappop(kept)
                    room += cost
    return [piece for _, _, piece in sorted(kept, reverse=True)]


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for native code to return
    job: Job | Measuring = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, args=(job,), daemon=True).start()
    try:
        _send("result", _work(job) if isinstance(job, Job) else _measure(job))
    except UzaleatError as error:
        _send("too large" if isinstance(error, RecordTooLargeError) else "error", str(error))
    except BrokenPipeError:
        _end_with_parent(job)
    except OSError as error:
        _send("error", str(unusable(error)))


def _work(job: Job) -> dict[str, Any]:
    trained = {} if job.tokenizer else _train(job)
    if not job.tokenizes:
        return {"trained": trained}
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what the trainer's threads freed
        trim(0)
    tokenizer = Tokenizer.from_dict(job.tokenizer or trained["tokenizer"])
    tokenizer = tokenizer.with_mask() if job.masked else tokenizer
    tokenizer.forget_words()
    report, allowance = Report(), job.allowance
    records = _read(job.source, report, allowance.reader_bytes, "tokenizing")
    fingerprint = write_store(
        job.draft / "tokens", records, tokenizer, allowance.batch_bytes, allowance.known_words, allowance.processes
    )
    return {"trained": trained, "fingerprint": fingerprint, "copies": count_copies(job.draft / "tokens")} | asdict(
        report
    )


def _train(job: Job) -> dict[str, Any]:
    sample = sample_text(_read(job.source, Report(), job.allowance.reader_bytes, "reading"), job.vocab)
    word_bytes = trim_sample(sample, job.allowance.word_bytes)
    _send("progress", "training the tokenizer", 0.0)
    tokenizer = train_tokenizer(sample, job.vocab)
    _send("progress", "training the tokenizer", 1.0)
    return {"tokenizer": tokenizer.to_dict(), "word_bytes": word_bytes}


def _measure(job: Measuring) -> dict[str, Any]:
    size, report = 0, Report()
    for record in _read(job.source, report, job.memory, "reading"):
        size += sum(len(text) if text.isascii() else len(text.encode()) for text in texts_of(record))
        if size >= job.enough:
            break
    return {"bytes": size} | asdict(report)


def _read(source: Source, report: Report, memory: int | None, stage: str) -> Iterator[Record]:
    reading = Reading(source, report, None if memory is None else MemoryCap(memory, source.find()[0]))
    share = 0.0
    _send("progress", stage, share)
    last = time.monotonic()
    for record in reading:
        yield record
        if time.monotonic() - last > PROGRESS_SECONDS:
            share, last = max(share, min(reading.progress, 1.0)), time.monotonic()
            _send("progress", stage, share)
    _send("progress", stage, 1.0)


def _send(*event: Any) -> None:
    sys.stdout.write(json.dumps(event) + "\n")
    sys.stdout.flush()


def _end_with_parent(job: Job | Measuring) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes, however the parent ended
    shutil.rmtree(job.draft, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
