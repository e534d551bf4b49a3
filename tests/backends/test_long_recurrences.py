"""Recurrences over more tokens than a shader takes in one launch, where rounding also has time to gather."""

import numpy as np
import pytest

from tests.graph.cases import Case, Operand, f, variable
from tests.graph.cases.sequences import GOING_ON, linear_case, with_kept_state, wkv7_operands
from tests.graph.jobs import largest_error
from uzaleat.backends.vulkan import tuning
from uzaleat.graph import TOKENS as T

KEPT = Case(with_kept_state(f.wkv7), (*wkv7_operands(T, 2, 19), variable(5, 2, 19, 19)), **GOING_ON)


@pytest.mark.parametrize("case", [Case(f.wkv7, wkv7_operands(T, 2, 5), (11, 3, 23, 10, 12)), KEPT], ids=["new", "kept"])
def test_segments_of_several_laps(backend, case, monkeypatch):
    monkeypatch.setattr(tuning, "WKV_LAP", 10)
    job = case.job()
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


@pytest.mark.full
def test_a_whole_lap_of_the_widest_head(backend):
    """The decay's gradient is a running sum, whose error grows with the root of the length."""
    job = Case(f.wkv7, wkv7_operands(T, 1, 128), (tuning.WKV_LAP + 5,)).job()
    errors = [largest_error([x], [y]) for x, y in zip(job.run(backend), job.interpret(), strict=True)]
    assert errors.pop(2) < 1e-4
    assert max(errors) < 1e-5


@pytest.mark.parametrize("kept", [False, True])
def test_linear_attention_over_several_laps_and_a_few_heads_at_a_time(backend, kept, monkeypatch):
    monkeypatch.setattr(tuning, "LINEAR_LAP", 2 * tuning.LINEAR_CHUNK)
    monkeypatch.setattr(tuning, "LINEAR_SHARE", 0)
    job = linear_case(heads=(1, 2, 4, 4, 2), strength=0.01, kept=kept, segments=(33, 97, 32, 64)).job()
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


def gates(rng, size):
    """Mostly weak, with some that wipe the state."""
    return rng.choice([-1e-3, -0.1, -30, -1e4, -np.inf], size, p=[0.7, 0.2, 0.04, 0.03, 0.03])


@pytest.mark.parametrize("decay", ["head", "channel"])
def test_linear_attention_with_decays_of_every_strength(backend, decay):
    case = linear_case(decay)
    q, k, v, log_decay, beta = case.operands
    job = Case(case.function, (q, k, v, Operand(log_decay.shape, gates), beta), (70, 131)).job()
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


def test_the_gradient_of_a_strong_decay_is_not_lost_in_rounding(backend):
    """It is thousands of times smaller than the other gradients, and a model multiplies it by the decay's own size."""
    case = linear_case()
    q, k, v, log_decay, beta = case.operands
    job = Case(
        case.function, (q, k, v, Operand(log_decay.shape, lambda rng, size: np.full(size, -9.0)), beta), (99,)
    ).job()
    got, expected = job.run(backend)[4], job.interpret()[4]
    assert abs(got - expected).max() < 1e-5 * abs(expected).max() < 1e-7


@pytest.mark.full
@pytest.mark.parametrize(("widths", "length"), [((256, 256), 300), ((256, 8), tuning.LINEAR_LAP + 5)])
def test_long_linear_attention_of_the_widest_keys(backend, widths, length):
    job = linear_case("channel", heads=(1,) * 5, widths=widths, strength=0.01, segments=(length,)).job()
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


@pytest.mark.parametrize("op", ["head", "channel", "wkv7"])
def test_a_vast_log_decay_does_not_magnify_rounding(backend, op):
    """Models learn the logarithm of the log decay, whose gradient is that of the log decay times the log decay."""
    case = Case(f.wkv7, wkv7_operands(T, 2, 5)) if op == "wkv7" else linear_case(op)
    operands, place = list(case.operands), 1 if op == "wkv7" else 3
    operands[place] = Operand(operands[place].shape, lambda rng, size: rng.choice([-4.0, -2, 0, 2, 3, 6, 12, 18], size))

    def through_exp(*tensors):
        return case.function(*tensors[:place], -f.exp(tensors[place]), *tensors[place + 1 :])

    job = Case(through_exp, tuple(operands), (70, 31)).job()
    assert largest_error(job.run(backend), job.interpret()) < 1e-4
