"""The families beside GPT, and the examples, really learn, in 500 steps at their default rates."""

import pytest

import uzaleat
from tests.end_to_end.test_learning import ANSWERS, TOY, answer
from tests.models.roster import CHOICES

pytestmark = pytest.mark.full
WITH_A_LONG_MEMORY = ["lstm", "rwkv4", "rwkv7", "llama", "gutr/gated.gutr", "gutr/hybrid.gutr", "gutr/factored.gutr"]


@pytest.mark.parametrize("name", WITH_A_LONG_MEMORY)
def test_three_questions_that_differ_in_their_first_word(jsonl, name):
    rows = [{"prompt": question, "answer": text} for question, text in ANSWERS.items()]
    uzaleat.train(jsonl("door.jsonl", rows), steps=500, **CHOICES[name], **TOY)
    model = uzaleat.load()
    assert [answer(model.chat(temperature=0), question) for question in ANSWERS] == list(ANSWERS.values())


@pytest.mark.parametrize("name", ["rnn", *WITH_A_LONG_MEMORY])
def test_shakespeare_in_under_three_bits_per_byte(here, shakespeare, name):
    assert uzaleat.train(shakespeare, steps=500, **CHOICES[name], **TOY).val_bits_per_byte < 3
