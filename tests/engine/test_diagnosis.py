"""A loss or a gradient that is not finite is traced to the op and the line that were planted."""

import math
import weakref

import numpy as np
import pytest

from tests.engine.samples import CONTEXT, VOCAB, built_in, engine_of, random_batch, values_of
from tests.models.roster import CHOICES, started
from uzaleat.backends.cpu import CpuBackend
from uzaleat.gutr import parse
from uzaleat.plugins.sizes import Sizes

BATCH = random_batch([7, 41, 1, 33], unscored=0.2)
MODEL = """fn forward(tokens) {
    x = embedding(param("embed", [V, 8]), tokens);
    mask = log(arange(8) > 0);
    x += softmax(x + mask) + where(x > 9, sqrt(stop_gradient(x) - 9), 0);
    extra = 0;
    BODY
    x = matmul(rms_norm(x), param("up", [8, 8]));
    return sect { logits = matmul(x, param("head", [8, V])); extra_loss = extra; };
}"""
# A body, and the op, the text at its place, whether its gradient is at fault, and the value.
PLANTED = {
    "amid a fused chain": ("x = tanh(2 * log(x + 0.1) + 1) * x;", "log", "log(", False, "NaN"),
    "an overflow that a later op makes NaN": ("x = exp(x * 1000) * 2;", "exp", "exp(", False, "inf"),
    "an overflow beside a mask": ("x = exp(x * 1000 + mask);", "exp", "exp(", False, "inf"),
    "a NaN that meets a mask": ("x = softmax(mask + sqrt(x));", "sqrt", "sqrt(", False, "NaN"),
    "the side that where takes": ("x = where(x > 0, log(x), sqrt(x));", "sqrt", "sqrt(", False, "NaN"),
    "a gradient alone": ("x += sqrt(relu(x) * x * x);", "sqrt", "sqrt(", True, "inf"),
    "the side that where drops": ("x = where(x > 0, sqrt(x), 0);", "sqrt", "sqrt(", False, "NaN"),
    "the extra loss": ("extra = mean(sqrt(x), nil);", "sqrt", "sqrt(", False, "NaN"),
    "a late turn of a scan": (
        "x = scan(fn(s, u) { s = s + 1 + 0 * u; s += 0 * log(30.5 - s); return [s, s]; }, zeros([8]), x);",
        *("log", "log(", False, "NaN"),
    ),
    "a scan with a large state, which starts at -inf": (
        "x = scan(fn(s, u) { s = maximum(s, 0) + 1 + 0 * u[0]; s += 0 * sqrt(30.5 - s); return [s, s[:8]]; },"
        " log(zeros([4096])), x);",
        *("sqrt", "sqrt(", False, "NaN"),
    ),
    "the gradient of a scan": (
        'x = scan(fn(s, u) { s = sqrt(s * s) + u; return [s, s]; }, zeros([8]) * param("first", [8]), x);',
        *("sqrt", "sqrt(", True, "inf"),
    ),
}


def planted(body, backend):
    module = parse(MODEL.replace("BODY", body), "model.gutr").run({"V": VOCAB}, {}, print)
    engine = engine_of(module.forward, backend)
    engine.micro_batch = 48
    return engine


@pytest.mark.parametrize("name", PLANTED)
def test_the_planted_op_is_named_with_its_place(name, backend):
    body, op, text, backward, value = PLANTED[name]
    engine = planted(body, backend)
    before = values_of(engine.weights())
    assert math.isnan(engine.train_step(BATCH, 0.01))
    found = engine.diagnose(BATCH)
    assert (found.op, found.place, found.backward) == (op, f"model.gutr:6:{5 + body.index(text)}", backward)
    assert found.value == value or (backward and found.value in ("-inf", "NaN"))
    assert f"`{op}` gave" in str(found)
    np.testing.assert_equal(values_of(engine.weights()), before)


def test_infinities_that_do_no_harm_are_no_fault_and_the_search_leaves_no_trace(backend):
    searched, plain = planted("", backend), planted("", backend)
    assert searched.diagnose(BATCH) is None
    assert searched.train_step(BATCH, 0.01) == plain.train_step(BATCH, 0.01)
    np.testing.assert_equal(values_of(searched.weights()), values_of(plain.weights()))


def test_an_infinite_loss_with_finite_gradients_moves_nothing():
    source = 'fn forward(tokens) { return embedding(param("table", [V, V]), tokens) + log(arange(V) > 20); }'
    engine = engine_of(parse(source, "model.gutr").run({"V": VOCAB}, {}, print).forward, CpuBackend(1))
    before = values_of(engine.weights())
    assert math.isnan(engine.train_step(BATCH, 0.01))
    np.testing.assert_equal(values_of(engine.weights()), before)
    assert (engine.diagnose(BATCH).op, engine.diagnose(BATCH).value) == ("log", "-inf")


def test_a_weight_and_a_norm_that_overflows_are_named():
    engine = planted('extra = 1e25 * mean(param("steep", [8]));', CpuBackend(1))
    assert math.isnan(engine.train_step(BATCH, 0.01))
    assert "'steep' is so large" in str(engine.diagnose(BATCH))
    engine.weights()["weights.up"].write(np.float32("nan"))
    assert str(engine.diagnose(BATCH)) == "the weight 'up' holds NaN"


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt", "lstm", "rwkv7"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_search_works_within_the_scratch_of_training(name, recomputes):
    taken = []

    class Counting(CpuBackend):
        def allocate(self, shape, dtype):
            taken.append(4 * math.prod(shape))
            return super().allocate(shape, dtype)

    engine = built_in(name, Counting(1), layers=6)
    engine.recomputes = recomputes
    engine.train_step(BATCH, 0.01)
    of_training, held = sum(taken), engine.device.bytes
    assert engine.diagnose(BATCH) is None
    assert sum(taken) < 1.25 * of_training
    assert engine.device.bytes == held


def test_an_overflow_that_the_loss_scale_handles_is_no_fault():
    backend = CpuBackend(1)
    backend.precision = "half"
    engine = planted('extra = 1e15 * mean(param("steep", [8]));', backend)
    engine.loss_scale = 2.0**24
    assert math.isfinite(engine.train_step(BATCH, 0.01))
    assert (engine.step, engine.loss_scale) == (0, 2.0**23)
    assert engine.diagnose(BATCH) is None


def test_the_optimizers_state_gives_way_to_the_search():
    engine = planted("", CpuBackend(1))
    engine.train_step(BATCH, 0.01)
    held, state = engine.device.bytes, [weakref.ref(buffer) for buffer in engine.optimizer_state().values()]
    engine.drop_optimizer_state()
    assert held - engine.device.bytes == 2 * 4 * engine.parameters
    assert not any(buffer() for buffer in state)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in CHOICES if "/" not in name or name.startswith("gutr/")])
def test_no_model_of_the_repository_has_a_false_fault_and_a_spoilt_weight_is_found(name):
    plugin = started(name, Sizes(64, 2, VOCAB, CONTEXT, num_experts=3)).plugin
    engine = engine_of(plugin.forward, CpuBackend(1), masked=bool(plugin.masked))
    assert (engine.diagnose(BATCH) is None) == np.isfinite(engine.scorer.losses(BATCH)).all()
    engine.set_weight(spoilt := engine.trace.weights[2], np.full(spoilt.shape, np.nan))
    assert str(engine.diagnose(BATCH)) == f"the weight {spoilt.name!r} holds NaN"
