"""Every release must open, chat with and resume fixtures/format-1. Never make that file again to mend these tests.

Its data is generated, and it is this run, stopped after step 390. The figures below are from one that did not stop.

    uzaleat train --data sounds.jsonl --hidden 16 --layers 1 --vocab 280 --context 64 --set dropout=0.05 --batch 8
        --lr 0.02 --steps 400
"""

import math
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import uzaleat

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
SOUNDS = {"cat": "Meow", "dog": "Woof", "cow": "Moo", "owl": "Hoot", "bee": "Buzz"}


def test_it_opens():
    facts = uzaleat.load(FIXTURE / "model.uleat").info()
    assert (facts["arch"], facts["parameters"], facts["step"], facts["dialogue"]) == ("gpt", 12_032, 390, True)
    assert [run["finished"] for run in facts["runs"]] == [False]


def test_it_chats():
    model = uzaleat.load(FIXTURE / "model.uleat", threads=1)
    for animal, sound in SOUNDS.items():
        assert model.chat(temperature=0).reply(f"3: the {animal}?").finish().text == f"{sound}, says the {animal}."


def test_it_resumes_on_the_same_batches_and_makes_the_same_updates(here, heard):
    shutil.copytree(FIXTURE, here, dirs_exist_ok=True, copy_function=shutil.copyfile)
    result = uzaleat.train("sounds.jsonl", monitor=heard, threads=1)
    assert "Resuming model.uleat after step 390" in heard.notes
    assert (result.steps, result.tokens) == (400, 156_427)
    before, after = load_file(FIXTURE / "model.uleat"), load_file("model.uleat")
    squares = (((after[name] - before[name]) ** 2).sum() for name in after if name.startswith("weights."))
    assert math.sqrt(sum(squares)) == pytest.approx(0.32432, rel=0.005)  # instruction sets round differently
