"""What every built-in model must do."""

import math
from importlib.metadata import entry_points

import numpy as np
import pytest

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, built_in, loss_and_gradients, module_of, random_batch, values_of
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Engine
from uzaleat.errors import UzaleatError

pytestmark = pytest.mark.parametrize(
    "name", [model.name for model in entry_points(group="uzaleat.models") if model.module == "uzaleat.models"]
)
LENGTHS = [7, 41, 1, 33, 2]


def test_it_starts_by_guessing_evenly_and_learns_a_batch(name):
    module, batch = module_of(name), random_batch(LENGTHS)
    engine = Engine(module.forward, VOCAB, CONTEXT, CpuBackend(1))
    engine.initialize()
    losses = [engine.train_step(batch, module.defaults["lr"]) for _ in range(150)]
    assert losses[0] == pytest.approx(math.log(VOCAB), abs=0.05)
    assert losses[-1] < 0.5


def test_packed_documents_score_as_each_does_alone(backend, name):
    scorer, batch = built_in(name, backend).scorer, random_batch(LENGTHS)
    assert_same_to_rounding(scorer.losses(batch), np.concatenate([scorer.losses(alone) for alone in batch.split(1)]))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_any_split_into_micro_batches_gives_the_same_gradients(backend, name, dropout):
    whole, split = (built_in(name, backend, dropout=dropout) for _ in range(2))
    split.micro_batch = CONTEXT
    batch = random_batch(LENGTHS, unscored=0.3)
    assert_same_to_rounding(loss_and_gradients(split, batch), loss_and_gradients(whole, batch))


def test_dropout_acts_only_in_training(backend, name):
    plain, dropping = (built_in(name, backend, dropout=rate) for rate in (0.0, 0.3))
    batch = random_batch(LENGTHS)
    assert np.array_equal(dropping.scorer.losses(batch), plain.scorer.losses(batch))
    assert len({plain.train_step(batch, 0), dropping.train_step(batch, 0), dropping.train_step(batch, 0)}) == 3


def test_any_number_of_threads_trains_to_the_same_bits(name):
    def trained(threads):
        engine = built_in(name, CpuBackend(threads), vocab=301, hidden=96, dropout=0.1)
        losses = [engine.train_step(random_batch(LENGTHS * 14, step, 0.1, vocab=301), 0.01) for step in range(2)]
        return losses, [values.tobytes() for values in values_of(engine.weights()).values()]

    assert trained(1) == trained(2) == trained(3) == trained(7)


def test_heads_that_do_not_fit_the_width_are_refused(name):
    with pytest.raises(UzaleatError, match="--hidden 24 does not divide into 5 heads"):
        built_in(name, CpuBackend(1), heads=5)
