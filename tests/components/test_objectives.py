"""Objectives from packs."""

import importlib
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import uzaleat
from tests.backends.roster import backend_fixture
from tests.engine.samples import VOCAB, engine_of, random_batch
from tests.packs.conftest import ROOT
from uzaleat import UzaleatError, ops
from uzaleat.engine import Loss, feeding

backend = backend_fixture(slow=["vulkan at the floor"])
pytestmark = pytest.mark.usefixtures("examples")
NGRAM = ROOT / "examples/plugins/ngram/uzaleat_ngram/__init__.py"


def test_label_smoothing_has_torchs_loss_and_gradient_over_several_chunks(backend, monkeypatch):
    monkeypatch.setattr(feeding, "CHUNK_ROWS", 16)
    monkeypatch.setattr(feeding, "CHUNK_LOGITS", 0)
    engine = engine_of(
        lambda x: ops.embedding(ops.param("embed", [VOCAB, 8]), x) @ ops.param("head", [8, VOCAB]), backend
    )
    objective = importlib.import_module("uzaleat_label_smoothing").LabelSmoothing(smoothing=0.3)
    engine.loss, engine.micro_batch, batch = Loss(objective.checked_loss), 64, random_batch([41, 20, 33], unscored=0.2)
    embed, head = (torch.tensor(x.read(), requires_grad=True) for x in engine.weights().values())
    logits, targets = embed[batch.inputs.tolist()] @ head, torch.tensor(batch.targets).long()
    (loss := torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, label_smoothing=0.3)).backward()
    assert engine.accumulator.accumulate(batch, 0, 0) == pytest.approx(loss.item(), rel=1e-5)
    for ours, theirs in zip(engine.accumulator.gradients, (embed, head), strict=True):
        np.testing.assert_allclose(ours.read(), theirs.grad, atol=1e-6)


def test_validation_and_eval_stay_plain_and_need_no_pack(train, other_notes, examples):
    options = {"steps": 60, "holdout": other_notes, "precision": "fp32"}
    smooth = train(objective="label-smoothing", settings={"smoothing": 0.5}, **options)
    assert smooth.loss > train(model="plain.uleat", **options).loss + 0.3
    assert smooth.objective == "next" and "--objective label-smoothing" in smooth.command
    examples()
    assert uzaleat.load().evaluate(other_notes).loss == pytest.approx(smooth.val_loss, rel=1e-5)


def test_a_transform_changes_the_batches_and_resumes_to_the_bit(train, stop, odd, weight_bits, heard):
    targets = "np.where(random.random(len(batch.targets)) < 0.5, -1, batch.targets)"
    odd(
        "objectives",
        f"class Odd(NextToken):\n def transform(self, batch, random): return replace(batch, targets={targets})",
    )
    train(model="whole.uleat", objective="odd")
    train(model="plain.uleat")
    stop(2, objective="odd")
    train(monitor=heard)
    assert "Resuming" in heard.notes and weight_bits() == weight_bits("whole.uleat") != weight_bits("plain.uleat")


def test_a_blow_up_is_judged_on_plain_cross_entropy(train, stop, odd, heard):
    odd("objectives", "class Odd(NextToken):\n k: float = 1\n def loss(s, x, y): return s.k * super().loss(x, y)")
    stop(5, objective="odd", steps=60)
    assert stop(40, steps=60, settings={"k": 5}).saved
    assert "blew up" not in train(steps=60, monitor=heard).verdict and "blind guessing" not in heard.warnings
    assert "blew up" in train(objective="odd", lr=3, steps=40, model="ruined.uleat").verdict
    with pytest.raises(UzaleatError, match="do not recover"):
        train(model="ruined.uleat")


def test_check_finds_a_misnamed_method(odd):
    odd("objectives", "class Odd(NextToken):\n def compute_loss(self, logits, targets): pass")
    assert "has `compute_loss`, but uzaLEAT calls only loss and transform" in uzaleat.check("odd").findings[0].detail


def test_naming_one_on_resuming_starts_a_new_run_unless_it_is_the_same(train, stop, heard):
    stop(2)
    stop(3, objective="next")
    train(objective="label-smoothing", monitor=heard)
    assert [run["step"] for run in uzaleat.load().info()["runs"]] == [3, 5]
    assert "was being trained without --objective" in heard.notes


@pytest.mark.parametrize("base", ["MaskedToken", "Choice"])
def test_an_encoder_takes_one_of_its_own_kind(train, odd, notes, logged, base):
    data = notes if base == "MaskedToken" else ROOT / "tests/fixtures/format-1/private/quiz.jsonl"
    odd("objectives", f"class Odd({base}):\n def loss(self, logits, targets): return 2 * super().loss(logits, targets)")
    train(data, arch="modernbert", steps=1, log="log.jsonl")
    train(data, arch="modernbert", steps=1, log="log.jsonl", objective="odd", model="odd.uleat")
    plain, doubled = logged("loss")
    assert doubled == pytest.approx(2 * plain) and math.isfinite(plain)


def test_it_is_refused_where_it_cannot_apply(train):
    with pytest.raises(UzaleatError, match="is a kind of `next`, and this model and data call for `masked`"):
        train(arch="modernbert", objective="label-smoothing")
    for option in ({"objective": "label-smoothing"}, {"optimizer": "sgd"}, {"clip": 2}):
        with pytest.raises(UzaleatError, match="would do nothing, since it is for the host's optimiser"):
            train(plugin=NGRAM, hidden=None, layers=None, **option)
    with pytest.raises(UzaleatError, match="smoothing must be at least 0 and below 1"):
        train(objective="label-smoothing", settings={"smoothing": 2})


LOSS = "class Odd(NextToken):\n def loss(self, logits, targets): return "
TRANSFORM = "class Odd(NextToken):\n def transform(self, batch, random): return "
MISTAKES = {
    LOSS + "ops.mean(super().loss(logits, targets))": "expected a loss for each row",
    LOSS + "super().loss(logits, targets) - ops.mean(logits, None)": "no weight, dropout or other row",
    LOSS + "super().loss(logits, targets) * ops.param('w', [])": "no weight, dropout or other row",
    LOSS + "targets * 1.0": "does not depend on the logits",
    TRANSFORM + "replace(batch, inputs=batch.inputs + 999)": "expected ids from 0 to",
    TRANSFORM + "replace(batch, targets=batch.targets[1:])": "a target for each input",
    TRANSFORM + "None": "expected a Batch",
}


@pytest.mark.parametrize(("code", "message"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_named(train, odd, code, message):
    odd("objectives", code)
    with pytest.raises(UzaleatError, match=f"the objective odd of the pack odd, .*{message}"):
        train(objective="odd")
    assert not Path("model.uleat").exists()


PAIR_LOSS = "class Odd(PairObjective):\n def pair_loss(self, chosen, rejected): return "


@pytest.mark.parametrize(
    ("loss", "message"), [("ops.mean(chosen.log_prob)", "a loss for each record"), ("chosen.tokens", "not depend on")]
)
def test_so_is_one_in_a_loss_over_pairs(train, odd, jsonl, loss, message):
    odd("objectives", PAIR_LOSS + loss)
    with pytest.raises(UzaleatError, match=f"the objective odd of the pack odd, in `pair_loss`.*{message}"):
        train(jsonl("pairs.jsonl", [{"prompt": "Say", "chosen": "Yes", "rejected": "No"}]), objective="odd")


@pytest.mark.full
@pytest.mark.parametrize("name", ["orpo", "dpo", "kto", "odd"])
def test_check_passes_a_loss_over_sequences_unless_it_points_the_wrong_way(odd, name):
    odd("objectives", PAIR_LOSS + "ops.softplus(chosen.log_prob - rejected.log_prob)")
    assert uzaleat.check(name).ok == (name != "odd")


@pytest.mark.full
def test_so_it_does_ipo_which_aims_at_a_margin(odd):
    loss = "(miss := chosen.log_ratio - rejected.log_ratio - 5) * miss\n uses_reference = True"
    odd("objectives", PAIR_LOSS + loss)
    assert uzaleat.check("odd").ok


@pytest.mark.full
@pytest.mark.parametrize("sign", [1, -1])
def test_so_it_does_one_over_embeddings(odd, sign):
    odd("objectives", f"class Odd(Embed):\n def loss(self, x, targets): return {sign} * super().loss(x, targets)")
    assert uzaleat.check("odd").ok == (sign > 0)
