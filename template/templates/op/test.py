"""Tests of the installed pack."""

import subprocess
import sys
from pathlib import Path

import uzaleat

NAME = "{{ pack.entry }}"
EXAMPLE = Path(__file__).parents[1] / "example.gutr"


def test_it_conforms() -> None:
    assert subprocess.call([sys.executable, "-m", "uzaleat", "check", NAME]) == 0


def test_a_model_learns_through_it(tmp_path: Path) -> None:
    data, path = tmp_path / "counting.txt", tmp_path / "counting.uleat"
    data.write_text("one two three four five " * 200)
    uzaleat.train(data, plugin=EXAMPLE, model=path, hidden=32, context=32, vocab=300, steps=100, lr=0.01)

    with uzaleat.load(path) as model:
        assert model.generate("one two", temperature=0, max_tokens=20).text.startswith(" three four")
        assert abs(model.logits("one two")).max() <= 15
