"""The child process: trains the tokenizer if need be, and writes the tokens into the job's draft folder."""

import heapq
import json
import pickle
import random
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from uzaleat.data.preparing.allowance import memory_cap
from uzaleat.data.preparing.corpus import Job, Measuring
from uzaleat.data.preparing.tally import Tally, template_warnings
from uzaleat.data.preparing.tokenizing import write_store
from uzaleat.data.reading import Reading, RecordTooLargeError, Report
from uzaleat.data.records import Example, texts_of
from uzaleat.data.source import Source
from uzaleat.data.store import count_copies, read_index
from uzaleat.errors import UzaleatError
from uzaleat.system.cache import key_of, unusable
from uzaleat.system.files import take_stdout
from uzaleat.system.memory import trim_heap
from uzaleat.system.processes import end_with_parent
from uzaleat.tokenizer.bpe import sample_bytes, train_tokenizer, trim_sample
from uzaleat.tokenizer.dialogue import Dialogue
from uzaleat.tokenizer.text import cut_text
from uzaleat.tokenizer.tokenizer import Tokenizer

PROGRESS_SECONDS = 0.1

_events = sys.stdout  # the pipe to the parent


def sample_text(records: Iterable[Example], vocab: int) -> list[str]:
    """Short pieces drawn evenly from all the records, in a random order."""
    room = sample_bytes(vocab)
    draw = random.Random(0).random
    kept: list[tuple[float, int, str]] = []  # a heap; the pieces that drew the highest numbers stay
    bar = 0.0
    for record in records:
        for text in (
            [f"{m.role}\n{m.content}" for m in record.messages] if isinstance(record, Dialogue) else texts_of(record)
        ):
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
    global _events
    _events = take_stdout()  # so that a reader may print
    job: Job | Measuring = pickle.load(sys.stdin.buffer)
    watcher = end_with_parent(lambda: shutil.rmtree(job.draft, ignore_errors=True))
    try:
        _send("result", _work(job) if isinstance(job, Job) else _measure(job))
    except UzaleatError as error:
        _send("too large" if isinstance(error, RecordTooLargeError) else "error", str(error))
    except BrokenPipeError:
        watcher.join()
    except OSError as error:
        _send("error", str(unusable(error)))


def _work(job: Job) -> dict[str, Any]:
    trained = {} if job.tokenizer else _train(job)
    if not job.tokenizes:
        return {"trained": trained}
    trim_heap()  # of what the trainer freed
    tokenizer = Tokenizer.from_dict(json.loads(job.tokenizer) if job.tokenizer else trained["tokenizer"])
    tokenizer = tokenizer.with_mask() if job.masked else tokenizer
    tokenizer.forget_words()
    report, share, folder = Report(), job.allowance, job.draft / "tokens"
    reading = _reading(job.source, report, share.reader_bytes)
    tally = Tally(reading, report, job.source.strict)
    limits = share.batch_bytes, share.known_words, share.processes
    fingerprint = write_store(
        folder, tally.follow(_read(reading, "tokenizing")), tokenizer, *limits, job.day, tally.add
    )
    if not len(read_index(folder)):
        why = template_warnings(tally.refused, {}, report) or [
            "Each is a single token, which leaves nothing to predict."
        ]
        raise UzaleatError(f"No usable record. {why[0]}")
    if report.labels:  # the tokens have only their numbers
        fingerprint = key_of(fingerprint, [*report.labels])
    found = {"fingerprint": fingerprint, "copies": count_copies(folder), "starts": tally.starts}
    return {"trained": trained, "refused": tally.refused, "losses": tally.losses} | found | asdict(report)


def _train(job: Job) -> dict[str, Any]:
    sample = sample_text(_read(_reading(job.source, Report(), job.allowance.reader_bytes), "reading"), job.vocab)
    word_bytes = trim_sample(sample, job.allowance.word_bytes)
    _send("progress", "training the tokenizer", 0.0)
    tokenizer = train_tokenizer(sample, job.vocab)
    _send("progress", "training the tokenizer", 1.0)
    return {"tokenizer": tokenizer.to_dict(), "word_bytes": word_bytes}


def _measure(job: Measuring) -> dict[str, Any]:
    size, report = 0, Report()
    for record in _read(_reading(job.source, report, job.memory), "reading"):
        size += sum(len(text) if text.isascii() else len(text.encode()) for text in texts_of(record))
        if size >= job.enough:
            break
    return {"bytes": size} | asdict(report)


def _reading(source: Source, report: Report, memory: int | None) -> Reading:
    return Reading(source, report, None if memory is None else memory_cap(memory, source.find()[0]))


def _read(reading: Reading, stage: str) -> Iterator[Example]:
    reading.on_file = lambda file: _send("library", file.reader and str(file.path))
    share = 0.0
    _send("progress", stage, share)
    last = time.monotonic()
    for record in reading.examples():
        yield record
        if time.monotonic() - last > PROGRESS_SECONDS:
            share, last = max(share, min(reading.progress, 1.0)), time.monotonic()
            _send("progress", stage, share)
    _send("progress", stage, 1.0)


def _send(*event: Any) -> None:
    print(json.dumps(event) + "\n", end="", file=_events, flush=True)


if __name__ == "__main__":
    main()
