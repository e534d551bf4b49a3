"""Optimisers from packs, beside PyTorch's."""

import importlib
import itertools
import json
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import uzaleat
from tests.backends.roster import backend_fixture
from tests.cluster.test_cluster import MPIEXEC
from tests.engine.samples import VOCAB, engine_of, random_batch
from uzaleat import UzaleatError, ops
from uzaleat.engine import OptimizerSettings
from uzaleat.optimizers import Optimizer

backend = backend_fixture(slow=["vulkan at the floor"])
pytestmark = pytest.mark.usefixtures("examples")
SHAPES = {"embed": (VOCAB, 12), "wide": (12, 20), "tall": (20, 12), "gain": (12,), "head": (12, VOCAB)}
RATE, DECAY, CLIP = 0.05, 0.3, 0.005


def forward(tokens):
    w = {name: ops.param(name, shape) for name, shape in SHAPES.items()}
    return ops.tanh(ops.embedding(w["embed"], tokens) @ w["wide"]) @ w["tall"] * w["gain"] @ w["head"]


def beside_torch(backend, optimizer, make_step):
    """The change of each weight in four steps, here and in PyTorch. `make_step` gives a step on the gradients."""
    engine = engine_of(forward, backend)
    engine.optimizer_settings = OptimizerSettings(optimizer, DECAY, CLIP)
    first = {name: engine.weights()[f"weights.{name}"].read().copy() for name in SHAPES}
    w = {name: torch.tensor(values, dtype=torch.float64, requires_grad=True) for name, values in first.items()}
    step, fallbacks = make_step(w), backend.cpu_fallbacks  # other tests share the backend
    for seed in range(4):
        batch = random_batch([30, 17], seed)
        engine.train_step(batch, RATE)
        logits = torch.tanh(w["embed"][batch.inputs.tolist()] @ w["wide"]) @ w["tall"] * w["gain"] @ w["head"]
        torch.nn.functional.cross_entropy(logits, torch.tensor(batch.targets).long()).backward()
        norm = torch.nn.utils.clip_grad_norm_(w.values(), CLIP)
        assert engine.grad_norm == pytest.approx(float(norm), rel=1e-3) and norm > CLIP
        with torch.no_grad():
            step()
        for tensor in w.values():
            tensor.grad = None
    for name in SHAPES:
        ours, theirs = engine.weights()[f"weights.{name}"].read() - first[name], w[name].detach().numpy() - first[name]
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max(), err_msg=name)
    assert backend.cpu_fallbacks == fallbacks


def test_sgd_is_torchs(backend):
    def make_step(w):
        sgd = torch.optim.SGD(w.values(), RATE, momentum=0.8)
        return lambda: ([x.mul_(1 - RATE * DECAY) for x in w.values() if x.ndim > 1], sgd.step())

    beside_torch(backend, importlib.import_module("uzaleat_sgd").Sgd(momentum=0.8), make_step)


def test_muon_is_its_polynomial_on_the_singular_values_and_adamw_for_the_rest(backend):
    def make_step(w):
        groups = [
            {"params": [w["embed"], w["head"]], "weight_decay": DECAY},
            {"params": [w["gain"]], "weight_decay": 0},
        ]
        adamw, momenta = torch.optim.AdamW(groups, RATE, (0.9, 0.95)), {"wide": 0, "tall": 0}

        def step():
            adamw.step()
            for name, before in momenta.items():
                momenta[name] = 0.95 * before + w[name].grad
                u, s, v = torch.linalg.svd(w[name].grad + 0.95 * momenta[name], full_matrices=False)
                s /= s.norm()
                for _ in range(5):
                    s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
                w[name].mul_(1 - RATE * DECAY).sub_(RATE * 0.2 * math.sqrt(20) * (u * s) @ v)

        return step

    beside_torch(backend, importlib.import_module("uzaleat_muon").Muon(), make_step)


class Mixed(Optimizer):
    """Its weight reads the old state, and its states read the old weight and each other."""

    def state(self, weight):
        return {"a": weight.shape, "b": weight.shape}

    def update(self, weight, state):
        a, b = state["b"] + weight.grad, 0.5 * state["a"] + 0.01 * weight.value / weight.step
        return weight.value - weight.lr * (state["a"] + 2 * a), {"a": a, "b": b}


def test_each_new_value_is_of_the_old_ones_whatever_it_reads(backend):
    def make_step(w):
        state, steps = dict.fromkeys(w, (0, 0)), itertools.count(1)

        def step():
            number = next(steps)
            for name, (a, b) in state.items():
                state[name] = b + w[name].grad, 0.5 * a + 0.01 * w[name] / number
                w[name].sub_(RATE * (a + 2 * state[name][0]))

        return step

    beside_torch(backend, Mixed(), make_step)


def test_a_gradient_that_is_not_finite_moves_nothing_and_is_cleared(backend):
    engine = engine_of(forward, backend)
    engine.optimizer_settings = OptimizerSettings(importlib.import_module("uzaleat_muon").Muon())
    engine.train_step(batch := random_batch([30]), RATE)
    before = {name: x.read().copy() for name, x in (engine.weights() | engine.optimizer_state()).items()}
    engine.accumulator.gradients[1].write(np.array(np.inf))
    assert math.isnan(engine.train_step(batch, RATE))
    np.testing.assert_equal(
        {name: x.read() for name, x in (engine.weights() | engine.optimizer_state()).items()}, before
    )
    assert math.isfinite(engine.train_step(batch, RATE))


@pytest.mark.parametrize("name", ["muon", "sgd"])
def test_it_learns_at_its_default_rate_and_resumes_to_the_bit(train, stop, weight_bits, heard, name):
    options = {"optimizer": name, "steps": 60, "settings": {"momentum": "0.85"}}
    whole = train(model="whole.uleat", **options)
    assert whole.val_loss < 0.8 * math.log(300)
    assert f"--set {name}.momentum=0.85 --optimizer {name}" in whole.command
    stop(25, **options)
    assert uzaleat.load().info()["needs"] == [f"uzaleat-{name} 0.1.0"]
    train(steps=60, monitor=heard)  # which names no optimiser
    assert "Resuming" in heard.notes and weight_bits() == weight_bits("whole.uleat")
    train(model="other.uleat", **options | {"settings": {}})
    assert weight_bits("other.uleat") != weight_bits()


@pytest.mark.full
def test_muon_resumes_to_the_bit_on_vulkan_with_no_fallback(train, stop, weight_bits, device):
    whole = train(model="whole.uleat", optimizer="muon", device=device)
    assert whole.gpu_calls and not whole.cpu_fallbacks
    stop(2, optimizer="muon", device=device)
    train(optimizer="muon", device=device)
    assert weight_bits() == weight_bits("whole.uleat")


def test_lora_learns_by_it(train, trained, stop):
    stop(3, from_=trained, lora=2, optimizer="muon", hidden=None, layers=None, vocab=None)
    state = [name for name in load_file("model.uleat") if name.startswith("optimizer.momentum.")]
    assert state and all(name.endswith((":left", ":right")) for name in state)


@pytest.mark.full
def test_the_dry_run_counts_its_state(notes, script, odd):
    def peak(copies):
        state = f"{{f's{{n}}': weight.shape for n in range({copies})}}"
        code = f"def state(self, weight): return {state}\n def update(self, weight, state): return weight.value, state"
        odd("optimizers", f"class Odd(Optimizer):\n {code}")
        sizes = "--hidden", 512, "--layers", 2, "--context", 16, "--batch", 1, "--vocab", 300, "--steps", 1
        return json.loads(script("train", "--data", notes, *sizes, "--optimizer", "odd", "--dry-run", "--json").stdout)

    none, four = peak(0), peak(4)
    assert four["peak_mb"] - none["peak_mb"] == pytest.approx(16 * four["parameters"] / 2**20, rel=0.2)


def test_two_ranks_learn_what_one_process_does(train, notes, script_path, tiny_flags):
    flags = ["--optimizer=sgd", "--objective=label-smoothing", "--precision=fp32", "--steps=20", "--json"]
    command = [MPIEXEC, "-n", "2", script_path, "train", "--cluster", f"--data={notes}", *tiny_flags, *flags]
    shared = json.loads(subprocess.check_output(command, timeout=200))
    alone = train(model="alone.uleat", optimizer="sgd", objective="label-smoothing", precision="fp32", steps=20)
    assert (shared["loss"], shared["val_loss"]) == pytest.approx((alone.loss, alone.val_loss), abs=1e-3)


@pytest.mark.parametrize("named", [None, "muon"])
@pytest.mark.full
def test_without_its_pack_a_model_chats_and_resuming_says_what_to_install(train, stop, examples, named, heard):
    stop(2, optimizer="muon")
    examples()
    assert uzaleat.load().generate("The", max_tokens=2).token_ids
    with pytest.raises(UzaleatError, match=r"needs the optimizer muon; install its pack, uzaleat-muon 0\.1\.0"):
        train(optimizer=named)
    assert train(optimizer="adamw", monitor=heard).steps == 5
    assert "was being trained with --optimizer muon, so a new run" in heard.notes


def test_a_setting_can_change_on_resuming(train, stop, heard):
    stop(2, optimizer="sgd")
    assert "sgd.momentum=0.5" in train(settings={"momentum": 0.5}, monitor=heard).command
    assert "sgd.momentum changes from 0.9 to 0.5" in heard.notes and Path("model.1.uleat").exists()


def test_a_subclass_changes_a_default_with_or_without_an_annotation(train, odd):
    odd("optimizers", "class Odd(AdamW):\n momentum: float = 0\nclass Odd(Odd):\n momentum = 0.5")
    train(optimizer="odd", write_config="run.toml")
    assert '"odd.momentum" = 0.5' in Path("run.toml").read_text()


@pytest.mark.parametrize(("own", "beta1"), [("pass", 0.8), ("beta1 = 0.5", 0.5)])
def test_a_models_betas_replace_only_adamws(train, odd, own, beta1):
    odd("optimizers", f"class Odd(AdamW):\n {own}")
    train(optimizer="odd", plugin=Path(__file__).parents[2] / "examples/gutr/experts.gutr", write_config="run.toml")
    assert f'"odd.beta1" = {beta1}' in Path("run.toml").read_text()


def test_a_rate_far_from_its_own_is_pointed_out(train, heard):
    train(optimizer="sgd", lr=0.006, monitor=heard)
    assert "--lr is 0.006, and the default of sgd here is 0.36" in heard.warnings


def test_a_setting_that_the_user_must_give(train, odd):
    needs = "size: float = -1\n def __post_init__(self): assert self.size > 0, 'give --set size'"
    odd("optimizers", f"class Odd(Optimizer):\n {needs}\n def update(self, weight, state): return weight.value, state")
    with pytest.raises(UzaleatError, match="give --set size"):
        train(optimizer="odd")
    assert train(optimizer="odd", settings={"size": 2}).steps == 5


def test_another_version_is_announced_and_another_state_is_refused(train, stop, odd, heard):
    code = (
        "class Odd(Optimizer):\n def state(s, w): return {%r: w.shape}\n def update(s, w, state): return w.value, state"
    )
    odd("optimizers", code % "first")
    stop(2, optimizer="odd")
    odd("optimizers", code % "second", "2.0")
    with pytest.raises(UzaleatError, match=r"asks for `second`, which model\.uleat lacks"):
        train(monitor=heard)
    assert "began with odd 1.0, and goes on with 2.0" in heard.warnings


UPDATE = "class Odd(Optimizer):\n def update(self, weight, state): return "
MISTAKES = {
    "raise ImportError('no such library')": r"as it was imported, failed: ImportError: no such library\n.*odd.py:6",
    "class Odd: pass": "no subclass of uzaLEAT's Optimizer",
    "class Odd(Optimizer): pass": "needs the method `update`",
    "class Odd(Optimizer):\n betas: tuple = (1, 2)": "must give its setting `betas` a number, truth or text",
    UPDATE + "weight.value": "expected the next weight and a dict",
    UPDATE + "weight.value, {'extra': weight.grad}": r"a dict with the keys \[\]",
    UPDATE + "ops.sum(weight.value), {}": "the weight has shape",
    UPDATE + "weight.value + ops.param('more', weight.shape), {}": "reads another weight",
    UPDATE + "weight.gradient, {}": r"in `update`, failed: AttributeError.*\n.*odd.py:7",
    UPDATE + "0\n def state(self, weight): return {'a.b': weight.shape}": "must be one word",
}


@pytest.mark.full
@pytest.mark.parametrize(("code", "message"), MISTAKES.items(), ids=MISTAKES.values())
def test_a_mistake_is_named_and_harms_only_those_who_name_the_pack(train, odd, code, message):
    odd("optimizers", code)
    with pytest.raises(UzaleatError, match=f"the optimizer odd of the pack odd, .*{message}"):
        train(optimizer="odd")
    assert not Path("model.uleat").exists()
    assert train().steps == 5


def test_a_pack_that_claims_a_built_in_name_or_has_damaged_metadata_harms_no_default(train, odd):
    info = odd("optimizers", "raise SystemExit")
    (info / "entry_points.txt").write_text("[uzaleat.optimizers]\nadamw = odd:Odd\n[uzaleat.models]\ngpt = odd:Odd\n")
    assert train().steps == 5
    (odd("optimizers", "") / "entry_points.txt").write_bytes(b"[uzaleat.optimizers]\nno equals sign \xff")
    assert train(model="second.uleat").steps == 5


def test_a_pack_for_a_later_host_says_so(train, odd):
    odd("optimizers", "raise SystemExit", metadata='Requires-Dist: uzaleat>=99; extra == "host"\n')
    with pytest.raises(UzaleatError, match="needs uzaLEAT >=99"):
        train(optimizer="odd")
