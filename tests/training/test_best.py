"""A model that learns a short text by heart gets worse on another, and its best weights are kept."""

import math
import shutil
import signal
import stat
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import uzaleat
from uzaleat.checkpoint import CheckpointWriter
from uzaleat.training import best, datasets, reporting

BEST = Path("model.best.uleat")


@pytest.fixture
def overfit(here, english, monkeypatch):
    """The options of such a run, which validates after every tenth step however slow the machine is."""
    monkeypatch.setattr(reporting, "MOST_VALIDATION_SHARE", math.inf)
    Path("short.txt").write_text(english[:700])
    Path("held.txt").write_text(english[700:2000])
    return {"data": "short.txt", "holdout": "held.txt", "steps": 100, "lr": 0.01}


def lowest(run):
    return min(run["validations"], key=lambda point: point["loss"])


def models():
    return sorted(path.name for path in Path().iterdir() if path.suffix != ".txt")


def test_the_turn_is_told_and_the_best_weights_are_kept(train, overfit, runs, heard):
    last = train(**overfit, monitor=heard)
    point, kept = lowest(runs()[0]), uzaleat.load(BEST)
    assert kept.evaluate("held.txt").loss == pytest.approx(point["loss"], 1e-6)
    assert kept.info()["step"] == point["step"]
    assert point["loss"] < 0.9 * last.val_loss
    assert heard.warnings.count("validation loss has turned upward") == 1
    assert f"from {point['loss']:.3f} at step {point['step']}" in heard.warnings
    assert f"kept in {BEST}" in heard.warnings
    assert f"{BEST} has the best weights" in heard.notes
    assert models() == [BEST.name, "model.uleat"]
    assert {name.partition(".")[0] for path in models() for name in load_file(path)} == {"weights", "tokenizer"}
    assert train(**overfit | {"model": BEST, "steps": 1}).steps == 1


def test_a_run_that_only_improves_leaves_one_file(train, overfit, heard):
    train(**overfit | {"steps": 10, "lr": 0.003}, monitor=heard)
    assert "upward" not in heard.warnings
    assert models() == ["model.uleat"]


def test_stops_on_both_sides_of_the_turn_change_neither_file(train, stop, overfit, weight_bits):
    train(**overfit, model="straight.uleat")
    step = uzaleat.load("straight.best.uleat").info()["step"]
    stop(step + 3, **overfit)
    assert not BEST.exists()
    Path("model.uleat").chmod(0o600)
    stop(95, [signal.SIGTERM], **overfit)
    train(**overfit)
    assert weight_bits() == weight_bits("straight.uleat")
    assert weight_bits(BEST) == weight_bits("straight.best.uleat")
    assert stat.S_IMODE(BEST.stat().st_mode) == 0o600


def test_a_second_run_does_not_replace_them_with_worse(train, overfit, heard):
    train(**overfit)
    before = BEST.read_bytes()
    train(**overfit | {"steps": 20}, monitor=heard)
    assert BEST.read_bytes() == before
    assert f"{BEST} has the best weights" in heard.notes


def test_the_weights_that_a_run_starts_from_count(train, overfit, weight_bits):
    train(**overfit | {"steps": 30, "lr": 0.005})
    BEST.unlink(missing_ok=True)
    before = weight_bits()
    train(**overfit | {"steps": 200, "lr": 0.02})
    assert weight_bits(BEST) == before


def test_the_file_of_an_earlier_model_is_no_standard_for_a_new_one(train, stop, overfit, heard):
    train(**overfit)
    Path("model.uleat").unlink()
    before, slow = BEST.read_bytes(), overfit | {"steps": 10, "lr": 0.0001}
    stop(5, **slow)
    train(**slow, monitor=heard)
    assert "upward" not in heard.warnings
    assert BEST.read_bytes() == before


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


def test_when_the_loss_recovers_the_file_goes(train, overfit, heard, monkeypatch):
    losses, consider = iter([3, 4, 2.5, 4, 4, 4, 4, 4, 4, 2]), best.BestWeights.consider
    steps = []

    def scripted(self, loss):
        consider(self, next(losses))
        steps.append(BEST.exists() and uzaleat.load(BEST).info()["step"])

    monkeypatch.setattr(best.BestWeights, "consider", scripted)
    train(**overfit | {"steps": 10}, monitor=heard)
    assert steps[:4] == [False, 1, 3, 3]
    assert f"{BEST} is removed" in heard.notes
    assert models() == ["model.uleat"]


def test_a_file_that_cannot_be_written_does_not_end_the_run(train, overfit, heard):
    with CheckpointWriter(BEST):
        assert train(**overfit, monitor=heard).steps == 100
    assert "not kept: another run" in heard.warnings
    assert "turned upward" in heard.warnings and f"kept in {BEST}" not in heard.warnings


def test_the_file_is_never_data(here, trained, notes):
    shutil.copy(trained, BEST)
    shutil.copy(notes, "notes.txt")
    model = uzaleat.load(trained)
    assert model.evaluate(here) == model.evaluate("*") == model.evaluate(notes)
    with pytest.raises(uzaleat.UzaleatError, match="not data"):
        model.evaluate(BEST)
