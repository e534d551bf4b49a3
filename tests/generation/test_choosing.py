"""`choose` with a decoder, and the samplers with a plugin that only gives logits."""

import json

import numpy as np
import pytest

import uzaleat

# The next token is likelier the nearer it is to the sum of all that were read.
SUMS = """
import numpy as np
state = {}
def model_init(vocab_size): state["vocab"] = vocab_size
def model_train_step(): return 1.0
def model_generate(): return 0
def model_save(path): open(path, "w").write("x")
def model_load(): pass
def model_logits(tokens, position, logits):
    state["sum"] = (state["sum"] if position else 0) + int(tokens.sum())
    logits[:] = -abs(np.arange(state["vocab"]) - state["sum"] % 200) / 10
"""


def sums_logits(tokens, vocab=300):
    logits = -abs(np.arange(vocab) - sum(tokens) % 200) / 10
    return logits - np.logaddexp.reduce(logits)


def softmax(scores):
    return np.exp(scores - np.logaddexp.reduce(scores))


def likelihood(model, before, own):
    logits = model.logits(before + own)[len(before) - 1 : -1].astype(float)
    return (logits - np.logaddexp.reduce(logits, 1, keepdims=True))[range(len(own)), own].sum()


@pytest.fixture(scope="module")
def model(trained):
    return uzaleat.load(trained, threads=1)


@pytest.fixture
def sums(train, here):
    (here / "sums.py").write_text(SUMS)
    train(plugin="sums.py", steps=1)
    return uzaleat.load(plugin="sums.py")


@pytest.mark.parametrize(("prompt", "gap"), [("This is", ""), ("This is ", ""), ("This is", " ")])
def test_an_option_is_as_likely_as_its_tokens_together(model, prompt, gap):
    encode, options = model._header.tokenizer.encode, ["a", "the", "in"]
    expected = softmax([likelihood(model, encode("This is"), encode(f" {option}")) for option in options])
    assert model.choose(prompt, [gap + option for option in options]) == pytest.approx(expected, rel=1e-4)


def test_packed_questions_are_answered_as_each_alone(model):
    questions = [("", ["a", "b"]), ("The class", ["of", "is", "the"]), ("x = ", ["1", "y"])]
    for packed, question in zip(model.choose_all(questions), questions, strict=True):
        assert packed == pytest.approx(model.choose(*question), rel=1e-4)
    assert model.choose_all([]) == []


def test_of_a_long_prompt_the_end_is_read(trained, english, heard):
    model = uzaleat.load(trained, monitor=heard)
    assert model.choose("One " + english[:500], ["a", "the"]) == model.choose("Two " + english[:500], ["a", "the"])
    assert "only its end is read" in heard.warnings


@pytest.mark.parametrize(
    ("options", "words"),
    [(["a"], "two options"), ("ab", "two options"), (["a", " "], "not blank"), (["a", "é" * 99], "longer than")],
)
def test_options_that_cannot_be_chosen_among_are_refused(model, options, words):
    with pytest.raises(uzaleat.UzaleatError, match=words):
        model.choose("The", options)


def test_a_decoder_learns_from_questions_with_options(train, jsonl, script):
    sounds = {"cat": "miaow", "dog": "woof", "cow": "moo"}
    options = list(sounds.values())
    rows = [{"prompt": animal, "options": options, "answer": answer} for answer, animal in enumerate(sounds)]
    train(jsonl("sounds.jsonl", rows * 8), steps=120, hidden=64, layers=2)
    printed = script("choose", "--prompt", "dog", *(f"--option={option}" for option in options), "--json").stdout
    assert json.loads(printed)["probabilities"][1] > 0.9
    assert [np.argmax(one) for one in uzaleat.load().choose_all((animal, options) for animal in sounds)] == [0, 1, 2]


def test_a_plugin_that_only_gives_logits_can_choose(sums):
    encode = sums._header.tokenizer.encode
    ids = [encode("It") + encode(f" {option}") for option in ("is", "was")]
    scores = [sum(sums_logits(one[:at])[one[at]] for at in range(len(encode("It")), len(one))) for one in ids]
    assert sums.choose("It", ["is", "was"]) == pytest.approx(softmax(scores), rel=1e-3)


def test_a_plugin_that_keeps_one_text_is_guided_by_a_second_instance(sums):
    encode, written = sums._header.tokenizer.encode, []
    for _ in range(6):
        wanted, unwanted = (sums_logits(encode(start) + written) for start in ("It", "No"))
        written.append(int(np.argmax(unwanted + 0.3 * (wanted - unwanted))))
    assert sums.generate("It", temperature=0, max_tokens=6, cfg_scale=0.3, negative_prompt="No").token_ids == written


@pytest.mark.parametrize("option", ["min_p", "mirostat_tau", "frequency_penalty", "cfg_scale"])
def test_a_plugin_without_logits_refuses_a_sampler_by_name(train, here, option):
    (here / "plain.py").write_text(SUMS.partition("def model_logits")[0])
    train(plugin="plain.py", steps=1)
    with pytest.raises(uzaleat.UzaleatError, match=f"--{option.replace('_', '-')} needs the function model_logits"):
        uzaleat.load(plugin="plain.py").generate(**{option: 0.5})
