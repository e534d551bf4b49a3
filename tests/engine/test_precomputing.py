"""Outside training, an expression of weights is computed once. The oracle is a plain model that is given its values."""

from pathlib import Path

import numpy as np
import pytest

import uzaleat
from tests.backends.vulkan.devices import open_vulkan
from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, engine_of, next_logits, random_batch, values_of
from tests.models.roster import EXAMPLES
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Adapter, Additions, Engine, Workspace
from uzaleat.engine.memory import footprint, slot_bytes
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.quantized import QuantizedMatmul
from uzaleat.graph.tensor import nodes_behind
from uzaleat.gutr import parse
from uzaleat.modelfile.filling import fill

BATCH = random_batch([7, 41, 1, 33], unscored=0.2)
TERNARY = EXAMPLES / "gutr/ternary.gutr"
MODEL = """fn forward(tokens) {
    x = embedding(param("embed", [V, 64]), tokens);
    w = param("w", [64, 128]);
    return matmul(tanh(PRODUCT), param("head", [128, V]));
}"""
ROUNDED = "matmul(x, round(w / mean(abs(w), nil)) * mean(abs(w), nil))"


def forward_with(product):
    return parse(MODEL.replace("PRODUCT", product), "model.gutr").run({"V": VOCAB}, {}, print).forward


def outside_training(engine):
    hidden = engine.readout("hidden", BATCH).of(BATCH)
    return {"next": next_logits(engine, BATCH.inputs[:9]), "losses": engine.scorer.losses(BATCH), "hidden": hidden}


def test_it_follows_the_weights_however_they_change(backend):
    engine, plain = (engine_of(forward_with(product), backend) for product in (ROUNDED, "matmul(x, w)"))
    (weight,), w = (one for one in engine.trace.weights if one.name == "w"), param("w", [64, 128])
    other, workspace = np.random.default_rng(1).standard_normal((3, 64, 128), np.float32), Workspace(engine.device)
    changes = [
        lambda: None,
        lambda: engine.updater.update(0.1, 1),
        lambda: engine.train_step(BATCH, 0.1),
        lambda: engine.set_weight(weight, other[0]),
        lambda: engine.weights()["weights.w"].write(other[1]),
        lambda: engine.device.adopt("weights.w", other[2]),
        *[lambda: workspace.assign([w], [w * 0.5])] * 2,  # the second finds its plan made
    ]
    engine.accumulator.accumulate(BATCH, 0, 0)
    for change in changes:
        outside_training(engine)
        change()
        found, values = outside_training(engine), values_of(engine.weights())
        scale = abs(values["w"]).mean()
        values["w"] = np.round(values["w"] / scale) * scale
        for one in plain.trace.weights:
            plain.set_weight(one, values[one.name])
        assert_same_to_rounding(found, outside_training(plain))


def test_a_token_costs_the_kernels_of_plain_weights():
    calls = []
    for product in (ROUNDED, "matmul(x, w)"):
        next_logits(engine := engine_of(forward_with(product), backend := open_vulkan()), BATCH.inputs[:9])
        before = backend.gpu_calls
        next_logits(engine, BATCH.inputs[:1], 9)
        calls.append(backend.gpu_calls - before)
    assert calls[0] == calls[1] > 0


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (ROUNDED, [(64, 128)]),
        ("matmul(x, transpose(exp(transpose(w))))", [(128, 64)]),
        ("matmul(x, exp(w)) + matmul(square(x), exp(w))", [(64, 128)]),
        ("matmul(x, w) * mean(abs(w), nil)", [()]),
        ("matmul(x, where(is_training(), w + randn_like(w), dropout(w, 0.5)))", []),
        ('matmul(x, transpose(param("t", [3, 128, 64])[1]))', []),
        ('matmul(x, matmul(param("a", [64, 4]), param("b", [4, 128])))', []),
        ('sum(reshape(x, [-1, 64, 1]) * exp(sin(param("c", [64, 1])) * param("r", [128])), 1)', [(64, 1)]),
        ("scan(fn(s, u) { s = tanh(matmul(u, sin(w)) + s); return [s, s]; }, zeros([128]), x)", [(64, 128)]),
    ],
)
def test_what_is_held_and_that_it_gives_the_losses_of_training(product, shapes, backend):
    engine = engine_of(forward_with(product), backend)
    assert [one.value.shape for one in engine.trace.expressions] == shapes
    if "is_training" not in product:
        assert engine.scorer.losses(BATCH).mean() == pytest.approx(engine.accumulator.accumulate(BATCH, 0, 0), rel=1e-5)


def test_the_side_path_of_a_lora_is_not_multiplied_out():
    engine = Engine(forward_with("matmul(x, w)"), VOCAB, CONTEXT, CpuBackend(1), additions=Additions(Adapter(2)))
    assert not engine.trace.expressions


def test_the_memory_plan_counts_it_once():
    engine, plain = (engine_of(forward_with(product), CpuBackend(1)) for product in (ROUNDED, "matmul(x, w)"))
    planned = footprint(engine, engine.memory_config, decodes=True).bytes
    _ = engine.optimizer_state(), engine.updater
    before = engine.device.bytes
    next_logits(engine, BATCH.inputs[:9]), engine.scorer.losses(BATCH)
    assert engine.device.bytes - before == 4 * 64 * 128
    assert engine.device.bytes < planned
    assert slot_bytes(engine, CONTEXT) == slot_bytes(plain, CONTEXT)


@pytest.mark.parametrize(
    "product", ["matmul(x, w / sqrt(sum(square(w), 0)))", 'matmul(x, param("s", [64, 256])[:, :128])']
)
def test_bf16_rounds_no_expression_of_weights_that_it_holds(product):
    whole, engine = (Engine(forward_with(product), VOCAB, CONTEXT, CpuBackend(1)) for _ in range(2))
    rng, engine.frozen_bits = np.random.default_rng(0), 16
    values = {w.name: rng.integers(-99, 99, w.shape).astype(np.float32) / 512 for w in whole.trace.weights}
    for one in whole, engine:
        fill(one, values.get, from_bf16=True)
    assert not engine.trace.left_whole
    assert_same_to_rounding(outside_training(engine), outside_training(whole))


def in_8_bits(product, backend, adapter=None):
    whole = engine_of(forward_with(product), backend)
    engine = Engine(forward_with(product), VOCAB, CONTEXT, backend, additions=Additions(adapter))
    engine.frozen_bits = 8
    fill(engine, values_of(whole.weights()).get)
    return whole, engine


@pytest.mark.parametrize(
    ("product", "left"),
    [
        (ROUNDED, []),
        ("matmul(x, w / sqrt(sum(square(w), 0)))", []),
        ('matmul(x, transpose(sin(param("t", [128, 64]))))', []),
        ('matmul(x, param("stack", [3, 64, 128])[1])', ["stack"]),
        ("matmul(x, 0.01 * log(abs(w)))", ["w"]),  # some would round to 0
    ],
)
def test_int8_covers_a_matrix_that_is_an_expression(product, left, backend):
    whole, engine = in_8_bits(product, backend)
    assert engine.trace.left_whole == left
    ops = [node.op for node in nodes_behind([engine.trace.for_inference().node])]
    assert [op.layout.rows for op in ops if isinstance(op, QuantizedMatmul) and op.rounds] == [128, VOCAB]
    expected = next_logits(whole, BATCH.inputs[:9])
    assert np.linalg.norm(next_logits(engine, BATCH.inputs[:9]) - expected) < 0.1 * np.linalg.norm(expected)


def test_a_lora_learns_through_an_expression_of_int8_weights(backend):
    _, engine = in_8_bits("matmul(x, sin(w))", backend, Adapter(2))
    before = engine.scorer.losses(BATCH).mean()
    losses = [engine.train_step(BATCH, 0.02) for _ in range(11)]
    assert "w" in engine.trace.quantized
    assert losses[0] == pytest.approx(before, abs=0.01)
    assert losses[-1] < losses[0] - 0.1
    assert engine.scorer.losses(BATCH).mean() == pytest.approx(engine.train_step(BATCH, 0), abs=0.01)


def test_the_ternary_example_has_three_levels_and_a_third_of_the_size_in_int8(train, notes, heard):
    train(plugin=TERNARY, hidden=128, steps=30)
    uzaleat.import_model("model.uleat", model="int8.uleat", quantize="int8", monitor=heard)
    assert "fp32" not in heard.notes + heard.warnings
    assert Path("int8.uleat").stat().st_size < Path("model.uleat").stat().st_size / 3
    whole = uzaleat.load()
    assert uzaleat.load("int8.uleat").evaluate(notes).loss == pytest.approx(whole.evaluate(notes).loss, rel=0.005)
    engine = whole._runtime.engine
    assert [len(np.unique(engine.device.read(one.value))) for one in engine.trace.expressions] == [3] * 4


def test_import_names_what_it_leaves_in_fp32_and_the_file_opens_so(train, notes, heard):
    Path("own.gutr").write_text(MODEL.replace("PRODUCT", "matmul(x, 0.01 * log(abs(w)))"))
    train(plugin="own.gutr", hidden=None, layers=None, steps=2)
    uzaleat.import_model("model.uleat", model="int8.uleat", quantize="int8", monitor=heard)
    assert "Matrices left in fp32: w" in heard.notes
    assert uzaleat.load("int8.uleat").evaluate(notes).loss == pytest.approx(
        uzaleat.load().evaluate(notes).loss, rel=0.005
    )
