"""A model that reads its step, draws noise and logs metrics, as `train` and `report` see it."""

import json
from pathlib import Path

import pytest

import uzaleat
from tests.native.building import library_of
from uzaleat.engine import NotFiniteError

ODD_NAME = '<script>"[bold]{0}%s'
MODELS = {
    "gutr": """fn forward(tokens) {
    step = training_step();
    x = embedding(param("embed", [V, H], std = 1), tokens);
    x = x * rand_like(x) + randn_like(x) * is_training() / (1 + step);
    log_metric("self", step);
    log_metric(NAME, training_targets(1) >= 0);
    return matmul(x, param("head", [H, V]));
}""",
    "py": """from uzaleat import ops

def model_init(hidden_size, vocab_size):
    global H, V
    H, V = hidden_size, vocab_size

def model_forward(tokens):
    step = ops.training_step()
    x = ops.embedding(ops.param("embed", [V, H], std=1), tokens)
    x = x * ops.rand_like(x) + ops.randn_like(x) * ops.is_training() / (1 + step)
    ops.log_metric("self", step)
    ops.log_metric(NAME, ops.training_targets(1) >= 0)
    return x @ ops.param("head", [H, V])
""",
}


def written(suffix, old="", new=""):
    (path := Path(f"noisy.{suffix}")).write_text(MODELS[suffix].replace("NAME", json.dumps(ODD_NAME)).replace(old, new))
    return {"plugin": str(path), "layers": None}


def logged(name):
    return [json.loads(line)[name] for line in Path("log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("suffix", MODELS)
def test_the_step_goes_on_through_resuming_and_later_runs_and_the_bits_are_the_same(suffix, train, stop, weight_bits):
    model = written(suffix)
    train(model="unbroken.uleat", steps=6, **model)
    stop(3, steps=6, log="log.jsonl", **model)
    train(steps=6, log="log.jsonl", **model)
    assert weight_bits() == weight_bits("unbroken.uleat")
    train(steps=2, log="log.jsonl", **model)
    assert logged("self") == pytest.approx(range(8))
    assert all(0.9 < share < 1 for share in logged(ODD_NAME))


def test_an_imported_copy_keeps_the_step(train, notes):
    train(steps=6, **written("gutr", "return matmul(x,", "return step * matmul(x,"))
    uzaleat.import_model("model.uleat", model="copy.uleat")
    assert uzaleat.load("copy.uleat").evaluate(notes).loss == uzaleat.load().evaluate(notes).loss


def test_a_name_reaches_the_terminal_and_the_report_as_text(script, notes):
    flags = "--hidden=16", "--context=16", "--vocab=300", "--steps=4"
    shown = script("train", f"--data={notes}", f"--plugin={written('gutr')['plugin']}", *flags).stderr
    assert f"self 3  {ODD_NAME} 0.9" in shown
    page = uzaleat.report().read_text()
    assert "<figcaption>self</figcaption>" in page
    assert "<figcaption>&lt;script&gt;&#34;[bold]{0}%s</figcaption>" in page
    assert "<script>" not in page
    assert [point["metrics"]["self"] for point in uzaleat.load().info()["runs"][0]["losses"]] == [0, 1, 2, 3]


def test_a_metric_that_is_not_finite_stops_nothing(train):
    train(steps=2, log="log.jsonl", **written("gutr", '"self", step', '"self", log(step)'))
    assert logged("self") == [None, 0]
    assert uzaleat.report().exists()


OWN_RULE = """
fn train_step(input, target, lr) {
    if is_training() { print(training_step(), mean(abs(randn_like(zeros([1000])))) > 0.7); }
    return mean(cross_entropy(forward(input), target));
}
fn init(config) { print(is_training(), rand_like(zeros([1])), randn_like(zeros([1]))); }
"""


def test_a_learning_rule_of_its_own_has_the_step_the_mode_and_noise(train, heard):
    model = written("gutr", "log_metric", "// ")
    Path("noisy.gutr").write_text(Path("noisy.gutr").read_text() + OWN_RULE)
    train(steps=2, batch=1, monitor=heard, **model)
    for line in ("tensor(0.0) tensor([0.5]) tensor([0.0])", "tensor(0.0) tensor(1.0)", "tensor(1.0) tensor(1.0)"):
        assert line in heard.notes


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ('log_metric("self"', "noisy.gutr:6:.*use its argument `target`"),
        ('log_metric("<', "noisy.gutr:5:5: log_metric needs"),
    ],
)
def test_and_is_refused_the_targets_and_metrics(train, dropped, message):
    model = written("gutr", dropped, "// ")
    Path("noisy.gutr").write_text(Path("noisy.gutr").read_text() + OWN_RULE)
    with pytest.raises(uzaleat.UzaleatError, match=message):
        train(steps=2, **model)


def test_a_metric_sees_the_dropout_of_a_model_whose_init_assigns(train):
    Path("own.gutr").write_text("""table = param("table", [V, V]);
        fn init(config) { assign(table, ones([V, V])); }
        fn forward(tokens) {
            x = dropout(embedding(table, tokens), 0.5);
            log_metric("own", cross_entropy(x, to_int(maximum(training_targets(), 0))));
            return x;
        }""")
    train(plugin="own.gutr", hidden=None, layers=None, steps=2, log="log.jsonl")
    assert logged("own") == pytest.approx(logged("loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("suffix", "call", "place"), [("gutr", "log", "noisy.gutr:4:16"), ("py", "ops.log", "noisy.py:10")]
)
def test_train_names_the_op_and_the_line_at_the_step_that_fails(train, suffix, call, place):
    with pytest.raises(NotFiniteError, match=f"(?s)at step 4,.*{place}: `log` gave NaN, in the forward") as error:
        train(steps=9, **written(suffix, "x = x *", f"x = x + 0 *{call}(2.5 - step) *"))
    assert error.value.diagnosis.op == "log"
    assert error.value.diagnosis.place.endswith(place)


def test_the_same_model_in_cpp_learns_the_same_weights(train, weight_bits):
    train(steps=3, model="theirs.uleat", **written("gutr"))
    train(steps=3, model_so=library_of("noisy.cpp"), layers=None, log="log.jsonl")
    assert weight_bits() == weight_bits("theirs.uleat")
    assert logged("self") == pytest.approx(range(3))
