"""Programs with their own learning rule, beside NumPy, and the scaffold of `uzaleat new` through the host."""

from pathlib import Path

import numpy as np
import pytest

import uzaleat
from tests.backends.roster import backend as backend
from tests.end_to_end.test_learning import ANSWERS, TOY, answer
from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, engine_of, loss_and_gradients, random_batch, values_of
from tests.gutr.suite import SIZES
from tests.models.roster import BUILT_IN, ENCODERS
from tests.training.conftest import stop as stop
from tests.training.conftest import stopper as stopper
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.vulkan import VulkanBackend
from uzaleat.engine import Device, Workspace
from uzaleat.gutr import GutrError, parse
from uzaleat.options import ModelOptions
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

SCAFFOLD = (Path(__file__).parents[2] / "template/models/five_functions.gutr").read_text()
FORMS = {"with forward": SCAFFOLD, "five alone": SCAFFOLD.replace("forward(", "network(")}
IDS = np.int32([3, 1, 4, 1, 5, 9, 2, 6])


@pytest.fixture
def start(backend):
    """Runs a source in which each array is a weight. Gives its five functions, and a reader of its globals."""

    def start(source, **arrays):
        declared = "".join(
            f'{name} = param("{name}", {list(x.shape)}, init = tensor({x.tolist()}));' for name, x in arrays.items()
        )
        workspace = Workspace(Device(backend))
        module = parse(declared + source, "test.gutr").run(SIZES, {}, print, workspace)
        return module.functions, lambda name: workspace.read(module.globals.names[name])

    return start


def noise(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32).astype(np.float64) for shape in shapes]


def test_descent_with_momentum_follows_gradients_worked_out_by_hand(start):
    table, head = noise((16, 5), (5, 16))
    source = """
    moments = [param("m0", shape(table), fill = 0), param("m1", shape(head), fill = 0)];
    fn train_step(input, target, lr) {
        loss = mean(cross_entropy(matmul(tanh(embedding(table, input)), head), target));
        [a, b] = grad(loss, [table, head]);
        assign(moments, [0.9 * moments[0] + a, 0.9 * moments[1] + b]);
        assign(table, table - lr * moments[0]);
        assign(head, head - lr * moments[1]);
        return loss;
    }"""
    functions, read = start(source, table=table, head=head)
    inputs, targets = np.eye(16)[IDS[:-1]], np.eye(16)[IDS[1:]]
    table_moment = head_moment = 0
    for _ in range(5):
        hidden = np.tanh(inputs @ table)
        odds = np.exp(hidden @ head)
        chances = odds / odds.sum(1, keepdims=True)
        loss = -np.log((chances * targets).sum(1)).mean()
        assert functions.train_step(IDS[:-1], IDS[1:], 0.3) == pytest.approx(loss, rel=1e-5)
        errors = (chances - targets) / len(targets)
        table_moment = 0.9 * table_moment + inputs.T @ (errors @ head.T * (1 - hidden**2))
        head_moment = 0.9 * head_moment + hidden.T @ errors
        table, head = table - 0.3 * table_moment, head - 0.3 * head_moment
    assert_same_to_rounding({"table": read("table"), "head": read("head")}, {"table": table, "head": head})


@pytest.mark.parametrize("sides", [(7,), (7, 3)])
def test_solve_sees_an_assignment_and_its_result_solves_the_system(start, sides):
    a, b, x = noise((7, 7), sides, sides)
    functions, read = start("fn init(c) { assign(a, transpose(a) + 1); assign(x, solve(a, b)); }", a=a, b=b, x=x)
    functions.init({})
    assert_same_to_rounding((a.T + 1) @ read("x"), b)


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_svd_gives_orthonormal_factors_with_the_largest_value_first(start, shape):
    (a,) = noise(shape)
    source = 'fn init(c) { [u, s, vt] = svd(a); set_global("u", u); set_global("s", s); set_global("vt", vt); }'
    functions, read = start(source, a=a)
    functions.init({})
    u, s, vt = map(read, ["u", "s", "vt"])
    assert_same_to_rounding(s**2, np.linalg.eigvalsh(a.T @ a)[::-1][:4])
    assert_same_to_rounding(u * s @ vt, a)
    assert_same_to_rounding([u.T @ u, vt @ vt.T], [np.eye(4)] * 2)


def test_a_call_that_fails_assigns_nothing(start):
    source = 'fn train_step(input, target, lr) { assign(w, w + 1); keep(w); require(lr > 0, "no"); return 0; }'
    functions, read = start(source, w=np.zeros(1))
    with pytest.raises(GutrError, match="no"):
        functions.train_step(IDS, IDS, 0)
    functions.train_step(IDS, IDS, 1)
    assert read("w") == 1


@pytest.mark.parametrize("form", FORMS)
def test_the_scaffold_resumes_and_generates_as_if_never_stopped(here, train, stop, heard, form):
    def ending(model):
        return uzaleat.load(model, threads=1).generate("The", max_tokens=6, seed=1).text

    (here / "five.gutr").write_text(FORMS[form])
    options = {"plugin": "five.gutr", "steps": 6, "batch": 2}
    straight = train(model="straight.uleat", monitor=heard, **options)
    stop(3, **options)
    (here / "five.gutr").unlink()
    assert train(steps=6, batch=2).loss == straight.loss < heard.steps[0].loss
    assert ending("model.uleat") == ending("straight.uleat") != ""
    assert (straight.val_loss is None) == (form == "five alone")


@pytest.mark.full
def test_the_scaffold_learns_three_questions_with_no_forward(here, jsonl):
    (here / "five.gutr").write_text(FORMS["five alone"])
    rows = [{"prompt": question, "answer": text} for question, text in ANSWERS.items()]
    uzaleat.train(jsonl("door.jsonl", rows), plugin="five.gutr", steps=100, **TOY)
    model = uzaleat.load(threads=1)
    assert [answer(model.chat(temperature=0, max_tokens=12), question) for question in ANSWERS] == [*ANSWERS.values()]


def test_solve_and_svd_count_as_fallbacks_only_on_a_gpu(backend):
    workspace = Workspace(Device(backend))
    source = "fn init(config) { a = tensor([[2.0]]); svd(a); solve(a, a); keep(a + a); }"
    parse(source, "test.gutr").run(SIZES, {}, print, workspace).functions.init({})
    assert workspace.cpu_fallbacks == 2 * isinstance(backend, VulkanBackend)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in ENCODERS])
def test_grad_through_an_imported_model_is_the_engines_gradient(here, name):
    (here / "mine.gutr").write_text(f"""import "{name}" as net;
    forward = net.forward;
    fn train_step(input, target, lr) {{
        loss = mean(cross_entropy(forward(input), target));
        assign(weights(loss), grad(loss, weights(loss)));
        return loss;
    }}""")
    model = open_runtime(PluginSource.chosen_by(ModelOptions(plugin="mine.gutr")), CpuBackend(1), print)
    batch = random_batch([19])
    model.start(Sizes(32, 1, VOCAB, CONTEXT), {}, seed=0)
    engine = engine_of(model.plugin.forward, CpuBackend(1))
    for key, weight in engine.weights().items():
        model.engine.weights()[key].write(weight.read())
    results = {"loss": model.step(batch, 1), **values_of(model.engine.weights())}
    for weight in engine.trace.weights:
        if not weight.initial.lr:  # the engine takes no gradient for one that does not learn
            del results[weight.name]
    assert_same_to_rounding(results, loss_and_gradients(engine, batch))
