"""The engine trains, scores and decodes a forward pass."""

import numpy as np
import pytest

from uzaleat.backends.cpu import CpuBackend
from uzaleat.batch import UNSCORED, Batch
from uzaleat.options import ModelOptions
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

VOCAB = 11
COUNTING = np.arange(17, dtype=np.int32) % VOCAB


def started(seed=0):
    model = open_runtime(PluginSource.chosen_by(ModelOptions(arch="gpt2")), CpuBackend(1), print)
    model.start(Sizes(hidden=16, layers=1, vocab=VOCAB, context=16), {}, seed)
    model.engine.initialize()
    return model


def step(model, length=16):
    return model.step(Batch(COUNTING[:length], COUNTING[1 : length + 1], np.int32([0, length])), 0.02)


def losses(model, length=16):
    return model.losses(Batch(COUNTING[:length], COUNTING[1 : length + 1], np.int32([0, length])))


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
    assert losses(model, length).mean() < before


def test_scores_are_those_of_the_logits_and_skip_what_is_unscored(counter):
    logits = counter.reader.logits_after([0, 1])
    scores = counter.losses(Batch(np.int32([0, 1]), np.int32([UNSCORED, 7]), np.int32([0, 2])))
    assert scores == pytest.approx([0, np.log(np.exp(logits).sum()) - logits[7]], rel=1e-4)


def test_decoding_continues_what_was_learned(counter):
    tokens = [0, 1, 2]
    for _ in range(13):
        tokens.append(int(counter.reader.logits_after(tokens).argmax()))
    assert tokens == COUNTING[:16].tolist()


def test_a_step_passes_through_no_hook():
    model, called = started(), []
    model.plugin.call = lambda hook, **arguments: called.append(hook)
    assert step(model) > 0 and model.grad_norm > 0
    assert called == []
