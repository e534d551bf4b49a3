"""What a forward pass can ask of its training: the step, the mode, noise and the targets; and what it can log."""

import math

import numpy as np
import pytest
import torch

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, engine_of, loss_and_gradients, next_logits, random_batch, values_of
from uzaleat import ops
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Adapter, Additions, Engine
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult
from uzaleat.graph.tensor import nodes_behind
from uzaleat.gutr import parse

LENGTHS = [7, 41, 1, 33]
BATCH = random_batch(LENGTHS, unscored=0.2)
MODEL = """fn forward(tokens) {
    x = embedding(param("embed", [V, 64]), tokens);
    extra = 0;
    BODY
    return sect { logits = matmul(x, param("head", [64, V])); extra_loss = extra; };
}"""


def forward_with(body):
    return parse(MODEL.replace("BODY", body), "model.gutr").run({"V": VOCAB}, {}, print).forward


def with_body(body, backend=None, **settings):
    engine = engine_of(forward_with(body), backend or CpuBackend(1))
    vars(engine).update(settings)
    return engine


def test_the_step_counts_from_0_and_stays_with_the_weights_outside_training(backend):
    engine = with_body(
        'log_metric("n", training_step()); log_metric("odd", training_step() % 2 > 0); x *= training_step() + 1 < 3;',
        backend,
    )
    engine.weights()["weights.training:step"].write(np.float32(0))
    for step in range(3):
        assert next_logits(engine, BATCH.inputs[:5]).any() == (step < 2)
        engine.train_step(BATCH, 0.01)
        assert engine.metrics == pytest.approx({"n": step, "odd": step % 2})


def test_is_training_chooses_a_side_even_in_a_scan(backend):
    running = "x = scan(fn(s, u) { return [s + FACTOR * u, s]; }, zeros([64]), x * FACTOR);"
    asking = with_body(running.replace("FACTOR", "where(is_training(), 3, 1 - is_training())"), backend)
    training, scoring = (with_body(running.replace("FACTOR", factor), backend) for factor in "31")
    assert_same_to_rounding(asking.scorer.losses(BATCH), scoring.scorer.losses(BATCH))
    assert_same_to_rounding(next_logits(asking, BATCH.inputs[:5]), next_logits(scoring, BATCH.inputs[:5]))
    assert_same_to_rounding(loss_and_gradients(asking, BATCH), loss_and_gradients(training, BATCH))


def drawn(function, backend, step=0, seed=0, **settings):
    """The noise of each token, which is the gradient of its own row of a table."""

    def forward(tokens):
        x = ops.embedding(ops.param("table", [len(BATCH.inputs), 500]), tokens)
        logits = ops.zeros([ops.TOKENS, len(BATCH.inputs)])
        return ForwardResult(logits, extra_loss=ops.sum(x * function(x), None) / ops.sum(ops.ones([ops.TOKENS])))

    engine = engine_of(forward, backend, vocab=len(BATCH.inputs))
    vars(engine).update(step=step, seed=seed, **settings)
    batch = type(BATCH)(np.arange(len(BATCH.inputs), dtype=np.int32), BATCH.targets, BATCH.bounds)
    return loss_and_gradients(engine, batch)["table"] * len(BATCH.inputs)


@pytest.mark.parametrize(
    ("name", "cdf"), [("rand_like", lambda x: x), ("randn_like", lambda x: torch.special.ndtr(torch.tensor(x)).numpy())]
)
def test_noise_has_its_distribution_and_follows_the_seed_the_step_and_the_place_alone(name, cdf, backend):
    function = getattr(ops, name)
    noise = drawn(function, backend)
    ranks = np.linspace(0, 1, noise.size)
    assert abs(cdf(np.sort(noise.ravel())) - ranks).max() < 1.95 / math.sqrt(noise.size)  # Kolmogorov's test, at 0.001
    second = drawn(lambda x: 0 * function(x) + function(x), backend)
    for other in (drawn(function, backend, step=1), drawn(function, backend, seed=1), second, np.roll(noise, 1)):
        assert abs(np.corrcoef(noise.ravel(), other.ravel())[0, 1]) < 4 / math.sqrt(noise.size)
    np.testing.assert_array_equal(drawn(function, backend, recomputes=True), noise)
    np.testing.assert_allclose(drawn(function, backend, micro_batch=CONTEXT), noise, rtol=1e-6)
    np.testing.assert_allclose(drawn(function, CpuBackend(1)), noise, atol=1e-3)


def test_outside_training_noise_is_its_mean(backend):
    noisy, plain = with_body("x = x * rand_like(x) + randn_like(x);", backend), with_body("x *= 0.5;", backend)
    assert_same_to_rounding(noisy.scorer.losses(BATCH), plain.scorer.losses(BATCH))
    assert_same_to_rounding(next_logits(noisy, BATCH.inputs[:5]), next_logits(plain, BATCH.inputs[:5]))


SECOND_TOKEN = """
    later = training_targets(1);
    losses = cross_entropy(matmul(x, param("second", [64, V])), to_int(maximum(later, 0)));
    extra = 0.3 * mean(log_metric("second", losses * (later >= 0)));
"""


@pytest.mark.parametrize("micro_batch", [CONTEXT, 1024])
def test_multi_token_prediction_agrees_with_pytorch(micro_batch, backend):
    engine = with_body(SECOND_TOKEN, backend, micro_batch=micro_batch)
    w = {name: torch.tensor(values, requires_grad=True) for name, values in values_of(engine.weights()).items()}
    x, targets = w["embed"][BATCH.inputs], torch.tensor(BATCH.targets).long()
    later = torch.cat([torch.cat([part[1:], torch.tensor([-1])]) for part in targets.split(LENGTHS)])
    loss = torch.nn.functional.cross_entropy(x @ w["head"], targets, ignore_index=-1)
    second = torch.nn.functional.cross_entropy(x @ w["second"], later, ignore_index=-1, reduction="none").mean()
    (loss + 0.3 * second).backward()
    expected = {"loss": loss.detach().numpy()} | {name: weight.grad.numpy() for name, weight in w.items()}
    assert_same_to_rounding(loss_and_gradients(engine, BATCH), expected)
    assert engine.accumulator.metrics.tolist() == pytest.approx([second.item()], rel=1e-5)


def test_a_metric_is_the_mean_over_the_whole_batch_and_over_the_calls_that_share_its_name(backend):
    body = (
        'log_metric("ids", tokens); log_metric("both", x); log_metric("both", mean(abs(x), nil)); log_metric("k", 3);'
    )
    engine = with_body(body, backend, micro_batch=CONTEXT)
    x = values_of(engine.weights())["embed"][BATCH.inputs]
    engine.train_step(BATCH, 0.01)
    expected = {"ids": BATCH.inputs.mean(), "both": (x.mean() + abs(x).mean()) / 2, "k": 3}
    assert engine.metrics == pytest.approx(expected, rel=1e-5)


WATCHED = """
    for l = 0, 3 {
        w = param(string(l), [64, 64]);
        LOG(abs(w)); LOG(rand_like(x)); LOG(dropout(x, 0.5));
        normed = SEE(SEE(rms_norm(x)) * param(string(l) + ".gain", [64], fill = 1));
        x = SEE(x + SEE(SEE(matmul(normed, w)) + param(string(l) + ".bias", [64])));
        x = dropout(SEE(SEE(SEE(tanh(x)) * x) + 0.1 * randn_like(x)), 0.1);
    }
"""


@pytest.mark.parametrize(
    "settings", [{}, {"recomputes": True}, {"adapter": Adapter(2)}, {"adapter": Adapter(2), "frozen_bits": 8}], ids=str
)
def test_logging_changes_no_bit_of_the_weights_and_nothing_outside_training(settings, backend):
    def trained(log, see):
        forward = forward_with(WATCHED.replace("LOG(", log).replace("SEE(", see))
        engine = Engine(forward, VOCAB, CONTEXT, backend, additions=Additions(settings.get("adapter")))
        engine.recomputes, engine.frozen_bits = settings.get("recomputes", False), settings.get("frozen_bits", 32)
        engine.initialize()
        for _ in range(2):
            engine.train_step(BATCH, 0.01)
        return engine

    logging, plain = trained('log_metric("a", ', 'log_metric("b", '), trained("(", "(")
    assert logging.metrics["a"] > 0.1
    np.testing.assert_equal(values_of(logging.weights()), values_of(plain.weights()))
    ops_of = [
        [node.op for node in nodes_behind([one.trace.for_inference().node]) if node.inputs] for one in (logging, plain)
    ]
    assert ops_of[0] == ops_of[1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x *= reshape(training_targets() > 0, [-1, 1]);", "4:18: these targets reach the logits"),
        ("t = training_targets(-1);", "4:9: training_targets: `ahead` must be from 0"),
        ('log_metric("loss", x);', "4:5: log_metric: the host keeps the name 'loss'"),
        ('log_metric("a\\nb", x);', "4:5: log_metric: a name has 1 to 64 printable"),
        ("for i = 0, 65 { log_metric(string(i), x); }", "4:21: log_metric: a model can log 64 names"),
        ('log_metric("w", param("idle", [3]));', "4:5: log_metric: this uses the weight 'idle'"),
        ('x = scan(fn(s, u) { log_metric("s", s); return [u, s]; }, zeros([64]), x);', "4:25: .*scan cannot log"),
        ("x = scan(fn(s, u) { return [u, s + rand_like(s)]; }, zeros([64]), x);", "4:40: .*cannot use noise"),
        ("if is_training() { x *= 2; }", "4:8: a program cannot branch"),
    ],
)
def test_a_mistake_is_refused_with_its_line(body, message):
    with pytest.raises(UzaleatError, match=f"^model.gutr:{message}"):
        with_body(body)


def test_an_imported_python_model_logs_its_own_weights_and_the_importer_its():
    def foreign(tokens):
        table = ops.log_metric("theirs", ops.param("table", [VOCAB, VOCAB], fill=2))
        return ForwardResult(ops.embedding(table, tokens))

    source = """import "net";
        fn forward(tokens) { return log_metric("ours", param("table", [V], fill = 1)) + net.forward(tokens); }"""
    program = parse(source, "model.gutr", lambda key: lambda sizes, settings, workspace: foreign)
    engine = Engine(program.run({"V": VOCAB}, {}, print).forward, VOCAB, CONTEXT, CpuBackend(1))
    engine.initialize()
    engine.train_step(BATCH, 0.01)
    assert engine.metrics == pytest.approx({"ours": 1, "theirs": 2})
