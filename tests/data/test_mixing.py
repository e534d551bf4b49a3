"""`--data PATH:WEIGHT`."""

from collections import Counter

import pytest

import uzaleat
from uzaleat import UzaleatError
from uzaleat.data.mixing import split_weight


@pytest.fixture
def sources(jsonl):
    """Each has a letter of its own, and a tokenizer of bytes has a token for each."""
    jsonl("big.jsonl", [{"prompt": f"{n}?", "answer": "a" * 19} for n in range(400)])
    jsonl("small.jsonl", [{"prompt": f"{n}!", "answer": "b" * 19} for n in range(30)])
    jsonl("text.jsonl", [{"text": "c" * 3000}])


class Counting(uzaleat.Callback):
    def __init__(self):
        self.targets = Counter()

    def on_train_begin(self, trainer):
        batches = trainer.plan.batches(from_start=True)
        while batches.epoch < 1:
            self.targets.update(next(batches).targets.tolist())


@pytest.mark.parametrize(
    ("data", "shares"),
    [
        (["big.jsonl:1", "small.jsonl:1"], [0.5, 0.5, 0]),
        (["big.jsonl", "small.jsonl:25%"], [0.75, 0.25, 0]),
        (["big.jsonl:3", "small.jsonl"], [0.75, 0.25, 0]),
        (["big.jsonl:0.2", "small.jsonl:0.3", "text.jsonl:0.5"], [0.2, 0.3, 0.5]),
        ([".:0.6", "small.jsonl:0.4"], [0.43, 0.4, 0.17]),
    ],
)
def test_an_epoch_has_each_source_by_its_share_and_loses_nothing(sources, train, heard, data, shares):
    train(data, vocab=259, callback=(counting := Counting()), monitor=heard)
    counts = [counting.targets[ord(letter)] for letter in "abc"]
    assert [count / sum(counts) for count in counts] == pytest.approx(shares, abs=0.02)
    assert counts[0] >= 380 * 19 and "comes once in an epoch" in heard.notes


def test_a_mixed_run_repeats_its_weights_and_other_weights_are_another_run(sources, train, heard):
    train(["big.jsonl:1", "small.jsonl:1"], model="m.uleat")
    assert "--data big.jsonl:1 --data small.jsonl:1" in uzaleat.load("m.uleat").info()["runs"][0]["command"]
    model = uzaleat.load("m.uleat", monitor=heard)
    assert model.evaluate("small.jsonl:3") == model.evaluate("small.jsonl") and "for training" in heard.warnings


def test_a_name_with_a_colon_is_a_file(here):
    (here / "at 10:30").write_text("a")
    assert split_weight("at 10:30") == ("at 10:30", None)
    assert [split_weight(text) for text in ("a:b", r"C:\a.txt:.5", "hf://datasets/a/b:2")] == [
        ("a:b", None),
        (r"C:\a.txt", 0.5),
        ("hf://datasets/a/b", 2),
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["big.jsonl:0", "small.jsonl"], "must be a number above 0"),
        (["big.jsonl:0,5", "small.jsonl"], "must be a number above 0"),
        (["big.jsonl:1", "small.jsonl:1000"], "over 100 times as long as the data; give big.jsonl a larger"),
        (["big.jsonl:1", "./big.jsonl:1"], "has nothing of its own"),
    ],
)
def test_weights_that_cannot_be_meant(sources, train, data, message):
    with pytest.raises(UzaleatError, match=message):
        train(data)
