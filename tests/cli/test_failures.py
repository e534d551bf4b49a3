"""Bad input gets a short message, exit 1, and every file as it was."""

import shlex
from pathlib import Path

import pytest

from uzaleat.modelfile import CheckpointWriter

FAILURES = {
    "train --data absent.txt": "absent.txt: no such file",
    "train --data empty.txt --model new/folder/model.uleat": "empty.txt",
    "train --data nulls.jsonl": "nulls.jsonl",
    "train --data notes.txt --model cut.uleat": "cut off",
    "train --data notes.txt --model notes.txt": "not a uzaLEAT model",
    "train --data notes.txt --model notes.txt/model.uleat": "cannot write",
    "train --data notes.txt --model busy.uleat": "another run",
    "train --data notes.txt --model good.uleat --layers 3": "--layers is 3",
    "train --data notes.txt --vocab 300 --hidden 32 --set heads=5": "does not divide into 5 heads",
    "train --data notes.txt --vocab 300 --hidden 16384 --layers 200": "train with --hidden 768 --layers 12",
    "train --data notes.txt --vocab 10": "--vocab",
    "train --data notes.txt --vocab 300 --plugin nan.gutr": "not a finite number at step 1",
    "chat": "model.uleat does not exist",
    "generate --model newer.uleat": "format version 9",
    "eval --model good.uleat --data empty.txt": "empty.txt",
    "data nulls.jsonl --json": "nulls.jsonl",
    "bench --arch gtp": "did you mean gpt",
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(autouse=True)
def files(here, notes, trained):
    model = trained.read_bytes()
    for name, content in {
        "notes.txt": notes.read_bytes(),
        "empty.txt": b"",
        "nulls.jsonl": b'{"text": null}\n',
        "good.uleat": model,
        "cut.uleat": model[: len(model) // 2],
        "newer.uleat": model.replace(b'"uzaleat.format":"8"', b'"uzaleat.format":"9"'),
        "nan.gutr": b'fn forward(tokens) { return log(embedding(param("w", [V, V]), tokens)); }',
    }.items():
        Path(name).write_bytes(content)
    with CheckpointWriter(Path("busy.uleat")):
        yield


@pytest.mark.parametrize(("line", "cause"), FAILURES.items(), ids=FAILURES)
def test_a_failure_is_explained_and_changes_nothing(script, here, line, cause):
    before = contents(here)
    done = script(*shlex.split(line), status=1)
    message = done.stderr.partition("error: ")[2]
    assert cause in message
    assert len(message.splitlines()) <= 5
    assert "Traceback" not in done.stderr
    assert "fault in uzaLEAT" not in message
    assert not done.stdout
    assert contents(here) == before
