"""fp16 matmuls, which need a device with cooperative matrices, and loss scaling, which needs none."""

import math

import numpy as np
import pytest

from tests.backends.pretender import Pretender
from tests.backends.vulkan.devices import chosen_device
from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import built_in, random_batch, values_of
from tests.graph.cases import CASES
from tests.graph.jobs import largest_error
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.vulkan import VulkanBackend
from uzaleat.backends.vulkan.precision import has_half
from uzaleat.engine import OptimizerSettings
from uzaleat.engine import engine as engine_module
from uzaleat.engine.self_test import check_against

BATCH = random_batch([30, 30, 7])


@pytest.fixture(scope="module")
def half():
    """With no validation layer, since the one in Debian 12 is older than cooperative matrices."""
    if not has_half(chosen_device()):
        pytest.skip("this device has no cooperative matrices; docs/gpu.md says how to get one that has")
    return VulkanBackend(chosen_device().index, "half")


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("matmul")])
def test_products_of_what_fp16_holds_are_as_exact_as_in_fp32(half, name):
    job = CASES[name].job()
    job.values |= {key: x.astype(np.float16).astype(x.dtype) for key, x in job.values.items() if x.dtype.kind == "f"}
    assert largest_error(job.run(half), job.interpret()) < 1e-5


@pytest.mark.full
def test_training_in_half_follows_fp32_through_overflows(half):
    engine, cpu = built_in("gpt2", half), built_in("gpt2", CpuBackend(1))
    check_against(engine.device.backend, cpu.device.backend)
    engine.micro_batch, engine.loss_scale, losses = 67, 2.0**26, {}
    for _ in range(25):
        step = engine.step
        losses[step] = engine.train_step(BATCH, 0.003)
    assert 5 < engine.step < 25 and engine.loss_scale == 2.0 ** (1 + engine.step)
    np.testing.assert_allclose(list(losses.values()), [cpu.train_step(BATCH, 0.003) for _ in losses], atol=0.01)


def scaling_engine():
    """The engine scales the loss for any backend that says that it computes in half."""
    return built_in("gpt2", Pretender(1, precision="half"))


@pytest.mark.parametrize("clip", [0, 0.1, 1000])
def test_the_scale_comes_off_before_the_update(clip):
    scaled, plain = scaling_engine(), built_in("gpt2", CpuBackend(1))
    for engine in (scaled, plain):
        engine.optimizer_settings = OptimizerSettings(clip=clip)
    assert scaled.train_step(BATCH, 0.01) == plain.train_step(BATCH, 0.01)
    assert_same_to_rounding(values_of(scaled.optimizer_state()), values_of(plain.optimizer_state()))


def test_an_overflow_skips_the_step_and_lowers_the_scale():
    engine = scaling_engine()
    engine.loss_scale, before = 2.0**100, values_of(engine.weights())
    assert math.isfinite(engine.train_step(BATCH, 0.01))
    assert (engine.step, engine.loss_scale) == (0, 2.0**99)
    np.testing.assert_equal(values_of(engine.weights()), before)


def test_a_loss_that_is_not_finite_is_no_overflow():
    engine = scaling_engine()
    engine.weights()["weights.ln_f.bias"].write(np.array(np.nan))
    assert math.isnan(engine.train_step(BATCH, 0.01))
    assert (engine.step, engine.loss_scale) == (0, engine_module.FIRST_LOSS_SCALE)


def test_the_scale_rises_again(monkeypatch):
    monkeypatch.setattr(engine_module, "LOSS_SCALE_STEPS", 2)
    engine = scaling_engine()
    engine.loss_scale = 4.0
    assert [(engine.train_step(BATCH, 0.01), engine.loss_scale)[1] for _ in range(4)] == [4, 8, 8, 16]
