"""A training step: what it moves, what it leaves alone, and what it costs once warm."""

import math

import numpy as np
import pytest

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import VOCAB, built_in, engine_of, loss_and_gradients, next_logits, random_batch, values_of
from tests.graph.cases import f
from uzaleat.engine import OptimizerSettings, device
from uzaleat.errors import UzaleatError
from uzaleat.optimizers import AdamW

BATCH = random_batch([30, 30, 7])


def state_of(engine):
    buffers = engine.weights() | engine.optimizer_state()
    return engine.step, {name: values.tobytes() for name, values in values_of(buffers).items()}


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_gradients_that_are_not_finite_move_nothing(backend, poison):
    engine, twin = built_in("gpt2", backend), built_in("gpt2", backend)
    for each in (engine, twin):
        each.train_step(BATCH, 0.01)
    bias = engine.weights()["weights.ln_f.bias"]
    healthy = bias.read().copy()
    bias.write(np.full_like(healthy, poison))
    before = state_of(engine)
    assert math.isnan(engine.train_step(BATCH, 0.01))
    assert state_of(engine) == before

    bias.write(healthy)
    assert engine.train_step(BATCH, 0.01) == twin.train_step(BATCH, 0.01)
    assert state_of(engine) == state_of(twin)


@pytest.mark.parametrize("field", ["inputs", "targets", "bounds"])
def test_a_batch_that_fails_half_way_leaves_no_trace(backend, field):
    engine, twin = built_in("gpt", backend), built_in("gpt", backend)
    engine.micro_batch = twin.micro_batch = 41
    bad = random_batch([30, 42 if field == "bounds" else 30])
    if field != "bounds":
        getattr(bad, field)[-1] = VOCAB
    with pytest.raises(UzaleatError, match="does not fit a micro-batch" if field == "bounds" else "outside its table"):
        engine.train_step(bad, 0.01)
    assert engine.train_step(BATCH, 0.01) == twin.train_step(BATCH, 0.01)
    assert state_of(engine) == state_of(twin)


def test_the_weights_and_the_optimisers_state_are_all_that_a_run_needs_to_resume(backend):
    engine, resumed = (built_in("gpt2", backend, dropout=0.2) for _ in range(2))
    engine.train_step(BATCH, 0.01)
    resumed.step, saved = engine.step, engine.weights() | engine.optimizer_state()
    for name, buffer in (resumed.weights() | resumed.optimizer_state()).items():
        buffer.write(saved[name].read())
    assert resumed.train_step(BATCH, 0.01) == engine.train_step(BATCH, 0.01)
    assert state_of(resumed) == state_of(engine)


def test_a_frozen_weight_and_one_that_no_gradient_reaches_stay(backend):
    def forward(tokens):
        tables = f.param("frozen", [VOCAB, VOCAB], lr=0) + f.stop_gradient(f.param("cut", [VOCAB, VOCAB]))
        return f.embedding(tables, tokens) + f.param("bias", [VOCAB])

    engine = engine_of(forward, backend)
    engine.optimizer_settings = OptimizerSettings(weight_decay=0.5)
    before = values_of(engine.weights())
    engine.train_step(BATCH, 0.01)
    assert [name for name, x in values_of(engine.weights()).items() if not np.array_equal(x, before[name])] == ["bias"]


@pytest.mark.parametrize("clip", [0, 0.1, 1000])
def test_clipping_scales_all_gradients_by_their_joint_norm(backend, clip):
    grads = loss_and_gradients(built_in("gpt", backend), BATCH)
    del grads["loss"]
    factor = 0.1 / math.hypot(*map(np.linalg.norm, grads.values())) if clip == 0.1 else 1
    engine = built_in("gpt", backend)
    engine.optimizer_settings = OptimizerSettings(AdamW(beta1=0), clip=clip)  # so the mean is the clipped gradient
    engine.train_step(BATCH, 0.01)
    state = values_of(engine.optimizer_state())
    assert_same_to_rounding(
        {name: state[f"optimizer.mean.{name}"] for name in grads}, {name: x * factor for name, x in grads.items()}
    )


def test_a_models_dropouts_have_masks_of_their_own(backend):
    def forward(tokens):
        x = f.embedding(f.param("table", [VOCAB, VOCAB]), tokens)
        return f.dropout(x, 0.5) - f.dropout(x, 0.5)

    assert loss_and_gradients(engine_of(forward, backend), BATCH)["table"].any()


def test_plans_are_made_once(backend, monkeypatch):
    plans, make_plan = [], device.make_plan
    monkeypatch.setattr(device, "make_plan", lambda *arguments: plans.append(make_plan(*arguments)) or plans[-1])
    engine = built_in("gpt", backend, dropout=0.1)
    assert not plans
    for step, lengths in enumerate([[41], [3, 1, 30], [41] * 30]):
        batch = random_batch(lengths, step, unscored=0.2 * step)
        engine.train_step(batch, 0.01 / (step + 1))
        engine.scorer.losses(batch)
        next_logits(engine, batch.inputs[: step + 1])
        assert len(plans) == 4 + backend.limits.pays_for_capacity  # gradients, update, scoring, decoding and its step
