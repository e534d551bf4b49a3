"""The JSONL file of `generate --out`: a dialogue for each record, which ends with the model's answer."""

import json
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from uzaleat.data import Source
from uzaleat.data.readers.formats import format_of
from uzaleat.data.readers.rows import is_compressed
from uzaleat.errors import UzaleatError
from uzaleat.evaluation.answers import Answer
from uzaleat.evaluation.reply_format import ReplyFormat
from uzaleat.monitor import Monitor
from uzaleat.system.files import new_parents, replacing, sync
from uzaleat.tokenizer import Dialogue, Message, Tokenizer


@dataclass(frozen=True)
class Answered:
    answers: int  # in the file
    written: int  # of those, by this run
    cut_off: int  # of those, by the limit on tokens
    tokens: int
    seconds: float
    seed: int
    out: str


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UzaleatError(f"cannot write {out}: {error.strerror}; name another --out") from error


def check_new(out: Path, endings: Collection[str]) -> None:
    if out.suffix.lower() not in endings:
        *others, last = endings
        raise UzaleatError(f"--out must end in {', '.join(others)} or {last}, and is {out}")
    if os.path.lexists(out):
        raise UzaleatError(f"{out} exists, and is left as it is; name another --out")


@contextmanager
def new_file(out: Path, endings: Collection[str]) -> Iterator[Path]:
    """A path to write at. The file appears whole, or not at all, and replaces none."""
    check_new(out, endings)
    with _writing(out), new_parents(out), replacing(out) as draft:
        yield draft
        sync(draft)


def apart_from(source: Source, out: Path, resumes: bool, monitor: Monitor) -> Source:
    """Refuses an `out` that would cost the user a file. One that is resumed may lie in a folder of the data."""
    with _writing(out):
        exists = out.exists()
    if exists:
        if any(out.samefile(file.path) and (file.named or not resumes) for file in source.find()[0]):
            raise UzaleatError(f"--out {out} is a part of --data; name a new file")
        if not out.is_file():
            raise UzaleatError(f"--out {out} is not a plain file; name a new one, such as answers.jsonl")
        if out.stat().st_size and not resumes:
            raise UzaleatError(f"{out} exists, and is left as it is; name another --out, or add --resume to finish it")
    if is_compressed(out) or format_of(out)[0] != "json":
        monitor.warning(f"{out} will hold plain JSONL, which --data reads back only under a name that ends in .jsonl")
    return replace(source, excluded=source.excluded | {out.resolve()})


class AnswerFile:
    """Each answer is added as soon as it ends, so that none is lost. Closing puts them in the order of the records."""

    def __init__(self, out: Path, dialogues: Sequence[Dialogue], tokenizer: Tokenizer, monitor: Monitor) -> None:
        self._out, self._dialogues, self._tokenizer, self._format = out, dialogues, tokenizer, ReplyFormat(tokenizer)
        self._path = Path(os.path.realpath(out))  # through a link, so that the link stays one
        self._is_new = not out.exists()
        self._monitor, self._began = monitor, time.perf_counter()
        self._lines: dict[int, bytes] = {}  # by the record's number, from 0

    def __enter__(self) -> Self:
        with _writing(self._out), ExitStack() as stack:
            stack.enter_context(new_parents(self._path))
            self._file = stack.enter_context(self._path.open("a+b"))
            self._take_earlier()
            stack.callback(self._tidy)
            self._stack = stack.pop_all()
        if kept := len(self._lines):
            self._monitor.note(f"{self._out} has {kept:,} answers, and {len(self.unanswered):,} are left to write.")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stack.close()
        if isinstance(error, KeyboardInterrupt) and (kept := len(self._lines)):
            error.add_note(f"{self._out} has {kept:,} of {len(self._dialogues):,} answers; --resume goes on.")

    @property
    def unanswered(self) -> dict[int, Dialogue]:
        return {number: dialogue for number, dialogue in enumerate(self._dialogues) if number not in self._lines}

    def summary(self, written: Sequence[Answer], seed: int) -> Answered:
        cut_off, tokens = sum(not one.stopped for one in written), sum(len(one.token_ids) for one in written)
        seconds = time.perf_counter() - self._began
        return Answered(len(self._lines), len(written), cut_off, tokens, seconds, seed, str(self._out))

    def _number_of(self, line: bytes) -> int | None:
        """Of the record that this line answers."""
        try:
            row = json.loads(line)
            number, asked = row["record"] - 1, row["messages"][:-1]
            is_same = number >= 0 and asked == self._dialogues[number].to_json()["messages"]
        except (ValueError, LookupError, TypeError):
            return None
        return number if is_same and number not in self._lines else None

    def _take_earlier(self) -> None:
        self._file.seek(0)
        for place, line in enumerate(self._file.readlines(), 1):
            if (number := self._number_of(line)) is not None:
                self._lines[number] = line.rstrip() + b"\n"
                self._file.write(b"" if line.endswith(b"\n") else b"\n")
            elif line.startswith(b'{"record": ') and not line.endswith((b"\n", b"true}", b"false}")):  # by a crash
                self._file.truncate(self._file.tell() - len(line))
            elif line.strip():
                raise UzaleatError(
                    f"{self._out}:{place} is no answer to this data, so --resume cannot go on; name another --out"
                )

    def _message(self, answer: Answer, dialogue: Dialogue) -> Message:
        """A call is written as structure, which any template can read."""
        before, calls = self._format.calls_in(self._format.final(answer.text)) if dialogue.tools else ("", [])
        if calls:
            return Message("assistant", before, tool_calls=tuple(calls))
        is_plain = set(answer.token_ids).isdisjoint(self._tokenizer.control_ids)
        return Message("assistant", answer.text if is_plain else self._tokenizer.decode(answer.token_ids))

    def add(self, answer: Answer) -> None:
        dialogue = self._dialogues[number := answer.question.number]
        whole = replace(dialogue, messages=(*dialogue.messages, self._message(answer, dialogue)))
        row = {"record": number + 1} | whole.to_json() | {"stopped": answer.stopped}
        self._lines[number] = json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        self._file.write(self._lines[number])
        self._file.flush()

    def _tidy(self) -> None:
        if self._lines:
            with replacing(self._path) as draft:
                draft.write_bytes(b"".join(line for _, line in sorted(self._lines.items())))
                sync(draft)
        elif self._is_new:
            self._path.unlink(missing_ok=True)
