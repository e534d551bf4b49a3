"""fp16 matmuls, which need a device with cooperative matrices, and loss scaling, which needs none."""

import math
from functools import partial

import numpy as np
import pytest

from tests.backends.pretender import Pretender
from tests.backends.vulkan.devices import chosen_device, take_sizes
from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import built_in, loss_and_gradients, random_batch, values_of
from tests.graph.cases import CASES, Case, f, real, variable
from tests.graph.cases.attention import EVERY_OPTION, attention_of
from tests.graph.jobs import largest_error, new_job
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.vulkan import VulkanBackend, tuning
from uzaleat.backends.vulkan.program import launches_of
from uzaleat.backends.vulkan.tuning import has_matrices
from uzaleat.engine import OptimizerSettings
from uzaleat.engine import engine as engine_module
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.leaves import Constant
from uzaleat.graph.ops.quantized import QuantizedLayout, quantized_matmul

BATCH = random_batch([30, 30, 7])


@pytest.fixture(scope="module")
def half():
    """With no validation layer, since the one in Debian 12 is older than cooperative matrices."""
    if not has_matrices(chosen_device()):
        pytest.skip("this device has no cooperative matrices; docs/gpu.md says how to get one that has")
    return VulkanBackend(chosen_device().index, "half")


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("matmul")])
def test_products_of_what_fp16_holds_are_as_exact_as_in_fp32(half, name):
    job = in_fp16(CASES[name].job())
    assert largest_error(job.run(half), job.interpret()) < 1e-5


def in_fp16(job):
    job.values |= {key: x.astype(np.float16).astype(x.dtype) for key, x in job.values.items() if x.dtype.kind == "f"}
    return job


def launches_in(job, backend):
    return launches_of(job.plan(backend.limits), backend.info, True)[0]


@pytest.mark.full
@pytest.mark.parametrize("tile", dict.fromkeys([*tuning.ROOMY.half_tiles, *tuning.LEAN.half_tiles]))
@pytest.mark.parametrize("copies", [False, True])
def test_each_tile_of_the_matmul(half, monkeypatch, tile, copies):
    if not tile.fits(half.info):
        pytest.skip("this device has too little shared memory")
    take_sizes(monkeypatch, half_tiles=(tile,))
    monkeypatch.setattr(tuning, "HALF_COPY_PRODUCTS", 0 if copies else math.inf)
    monkeypatch.setattr(tuning, "HALF_COPY_LINES", 0)
    job = in_fp16(Case(f.matmul, (real(TOKENS, 136), variable(136, 264)), segments=(263,)).job())
    assert {one.half_slots & 0b11 for one in launches_in(job, half) if one.on_matrices} == {0b11 * copies}
    assert largest_error(job.run(half), job.interpret()) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize(("rows", "copies", "longest"), [(149, False, 128), (264, True, tuning.LONGEST_DEPTH)])
def test_a_matrix_in_bf16_is_multiplied_on_matrices_both_ways(half, monkeypatch, rows, copies, longest):
    monkeypatch.setattr(tuning, "HALF_COPY_PRODUCTS", 0 if copies else math.inf)
    monkeypatch.setattr(tuning, "HALF_COPY_LINES", 0)
    monkeypatch.setattr(tuning, "LONGEST_DEPTH", longest)
    job, layout = new_job([37]), QuantizedLayout("bf16", rows, 136)
    parts = [Constant(part)() for part in layout.pack(job.rng.integers(-99, 99, (rows, 136)) / 64).values()]
    job.outputs = [quantized_matmul(x := job.noise((TOKENS, 136)), layout, parts, False)]
    job.outputs += job.differentiate([x])[1]
    products = [one for one in launches_in(in_fp16(job), half) if "matmul" in one.shader]
    assert all(one.on_matrices for one in products) and any(one.half_slots & 1 for one in products) == copies
    assert largest_error(job.run(half), job.interpret()) < 1e-5


attention_case = partial(attention_of, width=16)
ATTENTION = {
    "long and short": attention_case((3, 301, 1, 64)),
    "in a window": attention_case((149, 5), window=40),
    "both ways": attention_case((1, 201, 1, 65), causal=False),
    "both ways in a window": attention_case((149, 5), causal=False, window=3),
    "in groups": attention_case((137, 1, 9), heads=6),
    "with sharp scores": attention_case((101,), scale=2.0),
    **{f"of width {width}": attention_case((135, 2), width=width) for width in (4, 40, 64, 128)},
    **{f"of widths {k} and {v}": attention_case((135, 2), width=k, value_width=v) for k, v in [(192, 128), (8, 40)]},
    "under a cap": attention_case((101, 3), scale=2.0, softcap=5),
    "with sinks": attention_case((3, 131, 1), heads=4, learned=["sinks"]),
    "with slopes": attention_case((3, 131, 1), heads=4, learned=["slopes"]),
    "with every option": attention_case((3, 131, 1), heads=4, value_width=8, window=40, **EVERY_OPTION),
    "both ways with every option": attention_case((3, 131, 1), heads=4, value_width=8, causal=False, **EVERY_OPTION),
}


@pytest.mark.full
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("sizes", [tuning.ROOMY, tuning.LEAN], ids=["roomy", "lean"])
def test_attention_on_matrices(half, monkeypatch, name, sizes):
    """The weights of the softmax, and their slopes, are each rounded to 11 bits."""
    take_sizes(monkeypatch, half_attention=sizes.half_attention, half_widths=(192, 128))
    job = in_fp16(ATTENTION[name].job())
    if not half.info.rounds_sums:
        pytest.skip("this device has no matrices of sums in fp16")
    assert sum(one.on_matrices for one in launches_in(job, half)) == 3
    assert largest_error(job.run(half), job.interpret()) < 2**-10


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt", "gpt2", "llama"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_gradients_through_tensors_in_fp16(half, monkeypatch, name, recomputes):
    monkeypatch.setattr(tuning, "HALF_COPY_PRODUCTS", 0)
    monkeypatch.setattr(tuning, "HALF_COPY_LINES", 0)
    engine, cpu = built_in(name, half), built_in(name, CpuBackend(1))
    engine.micro_batch, engine.recomputes = 70, recomputes
    found, expected = loss_and_gradients(engine, BATCH), loss_and_gradients(cpu, BATCH)
    for key, values in expected.items():
        assert np.abs(found[key] - values).max() < 0.01 * np.abs(values).max(), key


@pytest.mark.full
def test_training_in_half_follows_fp32_through_overflows(half):
    engine, cpu = built_in("gpt2", half), built_in("gpt2", CpuBackend(1))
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
