"""A forward pass alone gets the hooks that train, score, generate, save and load."""

import numpy as np
import pytest

from uzaleat.backends.cpu import CpuBackend
from uzaleat.batch import UNSCORED, Batch
from uzaleat.options import ModelOptions
from uzaleat.plugins.runtime import LiveModel
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

VOCAB = 11
COUNTING = np.arange(17, dtype=np.int32) % VOCAB


def started(seed=0):
    model = LiveModel(PluginSource.chosen_by(ModelOptions(arch="gpt2")), CpuBackend(1), print)
    model.start(Sizes(hidden=16, layers=1, vocab=VOCAB, context=16), {}, seed)
    model.engine.initialize()
    return model


def step(model, length=16):
    return model.hooks.call(
        "model_train_step",
        input=COUNTING[:-1],
        target=COUNTING[1:],
        seq_len=length,
        learning_rate=0.02,
        metrics=model.metrics,
    )


def losses(model, length=16):
    return model.losses(Batch(COUNTING[:length], COUNTING[1 : length + 1], np.int32([0, length])))


def generate(model, prompt, prompt_len, count, temperature=0.0):
    output = np.full(count + 1, -1, np.int32)
    made = model.hooks.call(
        "model_generate",
        prompt=np.int32(prompt),
        prompt_len=prompt_len,
        output=output,
        max_tokens=count,
        temperature=temperature,
        top_p=1,
    )
    assert (made, output[-1]) == (count, -1)
    return output[:count].tolist()


@pytest.fixture(scope="module")
def counter():
    model = started()
    for _ in range(60):
        step(model)
    return model


@pytest.mark.parametrize("length", [16, 5])
def test_a_step_returns_the_loss_before_it_and_lowers_it(length):
    model = started()
    before = losses(model, length).mean()
    assert step(model, length) == pytest.approx(before, rel=1e-5)
    assert (model.metrics.step, model.metrics.loss) == pytest.approx((1, before), rel=1e-5)
    assert losses(model, length).mean() < before


def test_scores_are_those_of_the_logits_and_skip_what_is_unscored(counter):
    logits = np.empty(VOCAB, np.float32)
    counter.hooks.call("model_logits", tokens=np.int32([0, 1]), count=2, position=0, logits=logits)
    scores = counter.losses(Batch(np.int32([0, 1]), np.int32([UNSCORED, 7]), np.int32([0, 2])))
    assert scores == pytest.approx([0, np.log(np.exp(logits).sum()) - logits[7]], rel=1e-4)


def test_generation_continues_as_much_of_the_prompt_as_it_is_told(counter):
    assert generate(counter, [0, 1, 2, 9, 9], 3, 5) == [3, 4, 5, 6, 7]


def test_the_seed_decides_what_is_generated_also_past_the_context():
    model, texts = started(), []
    for seed in (1, 1, 2):
        model.hooks.call("model_seed", seed=seed)
        texts.append(generate(model, [0], 1, 40, temperature=1))
    assert texts[0] == texts[1] != texts[2]


def test_what_is_saved_loads_into_another_model(counter, tmp_path):
    other, path = started(seed=1), str(tmp_path / "state")
    counter.hooks.call("model_save", path=path)
    other.hooks.call("model_load", path=path)
    assert losses(other).tolist() == losses(counter).tolist()
