"""Tests of the installed pack."""

import subprocess
import sys
from pathlib import Path

import uzaleat

NAME = "{{ pack.entry }}"
PROGRAM = [sys.executable, "-m", "uzaleat"]


def test_it_conforms() -> None:
    assert subprocess.call([*PROGRAM, "check", NAME]) == 0


def test_it_prints_the_likeliest_token_first(tmp_path: Path) -> None:
    data, path = tmp_path / "counting.txt", tmp_path / "counting.uleat"
    data.write_text("one two three four five " * 200)
    uzaleat.train(data, model=path, hidden=32, layers=1, context=32, vocab=300, steps=60)

    lines = subprocess.check_output([*PROGRAM, NAME, "one two", "--model", path, "--top", "3"], text=True).splitlines()
    assert len(lines) == 3
    assert lines[0].endswith("' three'")
