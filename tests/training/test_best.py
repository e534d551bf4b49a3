"""A model that learns a short text by heart gets worse on another, and ends on its best weights."""

import shutil
import signal
import stat
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import uzaleat
from uzaleat.modelfile import CheckpointWriter
from uzaleat.training.callbacks.validation import BestWeights
from uzaleat.training.plan import datasets

MODEL, LAST = Path("model.uleat"), Path("model.last.uleat")


def lowest(run):
    return min(run["validations"], key=lambda point: point["loss"])


def held_out_loss(path=MODEL):
    return uzaleat.load(path).evaluate("held.txt").loss


def test_the_model_gets_the_best_weights_and_the_last_lie_beside_it(train, overfit, runs, heard, models):
    result = train(**overfit, monitor=heard)
    point, last = lowest(runs()[0]), runs()[0]["validations"][-1]
    assert point["loss"] < 0.9 * last["loss"]
    assert held_out_loss() == pytest.approx(point["loss"], 1e-6)
    assert held_out_loss(LAST) == pytest.approx(last["loss"], 1e-6)
    assert (result.best_step, result.val_loss, result.steps) == (point["step"], point["loss"], 100)
    assert runs()[0]["best"]["step"] == point["step"]
    assert uzaleat.load(LAST).info()["runs"][0]["best"] is None
    assert heard.warnings.count("validation loss has turned upward") == 1
    assert f"those of step {point['step']}. The weights of its last step are in {LAST}" in heard.notes
    assert list(models()) == [LAST.name, MODEL.name]
    assert {name.partition(".")[0] for path in models() for name in load_file(path)} == {"weights", "tokenizer"}
    assert train(**overfit | {"model": LAST, "steps": 1}).steps == 1


def test_a_run_that_only_improves_leaves_one_file(train, overfit, heard, models):
    assert train(**overfit | {"steps": 10, "lr": 0.003}, monitor=heard).best_step is None
    assert "upward" not in heard.warnings
    assert list(models()) == [MODEL.name]


def test_stops_on_both_sides_of_the_turn_change_neither_file(train, stop, overfit, weight_bits):
    step = train(**overfit, model="straight.uleat").best_step
    stop(step + 3, **overfit)
    MODEL.chmod(0o600)
    stop(95, [signal.SIGTERM], **overfit)
    train(**overfit)
    assert weight_bits() == weight_bits("straight.uleat")
    assert weight_bits(LAST) == weight_bits("straight.last.uleat")
    assert stat.S_IMODE(MODEL.stat().st_mode) == stat.S_IMODE(LAST.stat().st_mode) == 0o600


def test_a_run_that_is_stopped_after_the_turn_is_used_with_its_best_weights(stop, overfit, runs, weight_bits):
    stop(95, **overfit)
    assert held_out_loss() == pytest.approx(lowest(runs()[0])["loss"], 1e-6)
    uzaleat.import_model(MODEL, model="copy.uleat")
    assert held_out_loss("copy.uleat") == held_out_loss()


def test_more_of_the_same_data_never_leaves_worse_weights(train, overfit, weight_bits, heard):
    train(**overfit)
    before = weight_bits()
    assert train(**overfit | {"lr": 0.02}, monitor=heard).best_step == 0
    assert weight_bits() == before != weight_bits(LAST)
    assert "those that this run began with" in heard.notes
    assert "upward" not in heard.warnings


@pytest.mark.parametrize("lora", [None, 2])
def test_an_untouched_base_is_never_handed_back_as_tuned(train, overfit, trained, english, lora):
    Path("short.txt").write_text("zzz qqq " * 300)
    Path("held.txt").write_text(english[:2000])
    assert "lowest before the run" in train(**overfit, from_=trained, lora=lora).verdict
    base, tuned = uzaleat.load(trained), uzaleat.load()
    assert base.evaluate("held.txt").loss < tuned.evaluate("held.txt").loss
    assert tuned.evaluate("short.txt").loss < 0.8 * base.evaluate("short.txt").loss


@pytest.mark.parametrize("is_finished", [True, False])
def test_edited_data_inherits_no_best(train, stop, overfit, is_finished):
    train(**overfit) if is_finished else stop(95, **overfit)
    Path("short.txt").write_text("zzz qqq " * 300)
    before = uzaleat.load().evaluate("short.txt").loss
    assert train(**overfit, model=MODEL).best_step != 0
    assert uzaleat.load().evaluate("short.txt").loss < 0.5 * before


def test_a_held_out_set_that_is_too_small_to_tell_leaves_the_last_weights(train, overfit, runs, english, models):
    Path("held.txt").write_text(english[700:800])
    assert train(**overfit).best_step is None
    assert lowest(runs()[0])["loss"] < 0.9 * held_out_loss()
    assert list(models()) == [MODEL.name]


def test_so_does_data_that_is_meant_to_be_learned_by_heart(train, overfit, runs, english, models, heard):
    Path("short.txt").write_text(english[:7000])
    result = train("short.txt", steps=1500, lr=0.01, batch=8, monitor=heard)
    assert lowest(runs()[0])["loss"] < 0.9 * result.val_loss
    assert list(models()) == [MODEL.name]
    assert "upward" not in heard.warnings


def test_the_last_weights_of_a_deleted_model_are_not_saved_over(train, overfit, models):
    train(**overfit)
    MODEL.unlink()
    before = LAST.read_bytes()
    train(**overfit, seed=1)
    assert before != LAST.read_bytes()
    assert before in models().values()


def test_losses_on_other_held_out_data_are_not_compared(train, stop, overfit, heard):
    gentle = overfit | {"steps": 10, "lr": 0.003}
    stop(5, **gentle)
    Path("harder.txt").write_text("Мой дядя самых честных правил")
    train(**gentle | {"holdout": "harder.txt", "steps": 6}, monitor=heard)
    assert "upward" not in heard.warnings


def test_the_last_validation_is_compared_on_the_same_tokens(train, overfit, english, heard, monkeypatch):
    monkeypatch.setattr(datasets, "HELD_TOKENS", 100)
    Path("held.txt").write_text(english[:9000] + "\n" + "ЖЩЮ" * 3000)
    result = train(**overfit | {"steps": 10, "lr": 0.003}, monitor=heard)
    assert result.val_loss > 1.05 * heard.steps[-1].val_loss
    assert "upward" not in heard.warnings


@pytest.mark.parametrize(("last", "chosen"), [(2, None), (2.55, None), (4, 3)], ids=["lower", "noise", "higher"])
def test_the_last_weights_stay_unless_they_are_clearly_worse(train, overfit, monkeypatch, last, chosen):
    losses, consider = iter([3, 4, 2.5, 4, 4, 4, 4, 4, 4, last]), BestWeights.consider
    monkeypatch.setattr(BestWeights, "consider", lambda self, one: consider(self, replace(one, loss=next(losses))))
    assert train(**overfit | {"steps": 10}).best_step == chosen
    assert LAST.exists() == bool(chosen)


def test_the_last_weights_take_another_name_if_a_run_has_theirs(train, overfit, heard):
    with CheckpointWriter(LAST):
        result = train(**overfit, monitor=heard)
    assert "are in model.last.1.uleat" in heard.notes
    assert held_out_loss("model.last.1.uleat") > held_out_loss() == pytest.approx(result.val_loss, 1e-6)


def test_a_model_file_is_never_data(here, trained, notes):
    shutil.copy(trained, LAST)
    shutil.copy(notes, "notes.txt")
    model = uzaleat.load(trained)
    assert model.evaluate(here) == model.evaluate("*") == model.evaluate(notes)
    with pytest.raises(uzaleat.UzaleatError, match="not data"):
        model.evaluate(LAST)


def test_a_loss_that_blows_up_is_not_called_learning_by_heart(train, overfit, heard):
    train(**overfit | {"lr": 0.3}, monitor=heard)
    assert "by heart" not in heard.warnings
