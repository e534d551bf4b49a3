"""The example that learns with no gradient."""

import math

import numpy as np
import pytest

import uzaleat
from tests.engine.samples import VOCAB, random_batch, values_of
from tests.gpu.conftest import device as device
from tests.gpu.conftest import trusted as trusted
from tests.models.roster import CHOICES
from tests.training.conftest import stop as stop
from tests.training.conftest import stopper as stopper
from uzaleat.backends.cpu import CpuBackend
from uzaleat.options import ModelOptions
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

RESERVOIR = CHOICES["gutr/reservoir.gutr"]
SHORT = {"steps": 7, "update_interval": 3, "batch": 2, **RESERVOIR}


def test_the_read_out_is_the_ridge_regression_of_all_steps_before_the_last_interval():
    model = open_runtime(PluginSource.chosen_by(ModelOptions(**RESERVOIR)), CpuBackend(1), print)
    model.start(Sizes(24, 1, VOCAB, 20, update_interval=3), {"ridge": 0.5}, seed=0)
    model.engine.initialize()
    batches = [random_batch([20, 13], seed) for seed in range(5)]
    for batch in batches:
        model.step(batch, 0.1)

    weights, features = values_of(model.engine.weights()), []
    seen = [one for batch in batches[:3] for one in batch.split(1)]
    for sequence in seen:
        state = np.zeros(24)
        for token in sequence.inputs:
            features.append(state := np.maximum(weights["drive"][token] + state @ weights["feedback"] - 0.25, 0))
    inputs, targets = (
        np.eye(VOCAB)[np.concatenate(ids)] for ids in ([s.inputs for s in seen], [s.targets for s in seen])
    )
    frequencies = (targets.sum(0) + 1) / (len(targets) + VOCAB)
    guesses = inputs @ (inputs.T @ targets + 10 * frequencies)
    wanted = targets - guesses / guesses.sum(1, keepdims=True)
    penalised = np.vstack([features, math.sqrt(0.5) * np.eye(24)]), np.vstack([wanted, np.zeros((24, VOCAB))])
    np.testing.assert_allclose(weights["readout"], np.linalg.lstsq(*penalised)[0], rtol=0, atol=1e-5)


def test_a_run_stopped_between_two_solves_ends_on_the_same_bits(train, stop, weight_bits):
    straight = train(model="straight.uleat", **SHORT)
    stop(4, **SHORT)
    assert train(**SHORT).val_loss == straight.val_loss
    assert weight_bits() == weight_bits("straight.uleat")


@pytest.mark.full
def test_vulkan_equals_the_cpu_and_only_solve_falls_back(train, trusted):
    expected = train(model="cpu.uleat", **SHORT)
    result = train(device=trusted, precision="fp32", **SHORT)
    assert (result.loss, result.val_loss) == pytest.approx((expected.loss, expected.val_loss), abs=1e-3)
    assert (result.cpu_fallbacks, expected.cpu_fallbacks) == (3, 0)  # at the steps 0, 3 and 6
    assert result.gpu_calls > 0


@pytest.mark.full
def test_shakespeare_in_under_three_bits_per_byte_and_fewer_than_with_no_memory(here, shakespeare):
    def score(echo):
        options = {"hidden": 256, "steps": 41, "threads": 1, "sample_every": 0, "settings": {"echo": echo}}
        return uzaleat.train(shakespeare, model=f"{echo}.uleat", **RESERVOIR, **options).val_bits_per_byte

    assert score(0.5) < min(3, score(0.0) - 0.05)
