"""How long a run is, and its rate along the way."""

import itertools
import time
from pathlib import Path

import pytest

from uzaleat.config import Length, TrainConfig
from uzaleat.modelfile.run import MAX_SAMPLES
from uzaleat.system.stopwatch import Stopwatch


def rates(warmup):
    config = TrainConfig(length=Length("steps", 10), batch=1, lr=6.0, warmup=warmup)
    return [config.rate_at(step, step / 10) for step in range(10)]


def test_the_rate_holds_and_then_falls_straight_to_zero():
    assert rates(warmup=0) == pytest.approx([6, 6, 6, 6, 6, 5, 4, 3, 2, 1])


def test_a_warm_up_comes_first():
    assert rates(warmup=0.3)[:4] == pytest.approx([0.06, 4, 6, 6])


def test_an_epoch_is_every_token_once(train, heard):
    result = train(epochs=2, batch=16, monitor=heard)
    assert f"Data: {result.tokens // 2:,} tokens" in heard.notes
    assert [progress.step for progress in heard.steps] == list(range(1, result.steps + 1))
    assert (heard.steps[-1].done, heard.steps[-1].seconds_left) == (1, 0)


def test_a_time_covers_the_start_up_and_repeats_as_steps(train, monkeypatch, heard):
    ticks = itertools.count(40, 1e-6)  # start-up took 40 seconds, and the report of each step takes one
    monkeypatch.setattr(Stopwatch, "seconds", lambda _: next(ticks) + len(heard.steps))
    result = train(time="100s", monitor=heard)
    assert result.steps == 61
    assert f" --steps {result.steps}" in result.command and "--time" not in result.command


def test_a_time_that_is_over_before_training_still_gives_a_model(train):
    assert train(time="1s", began=time.monotonic() - 5).steps == 1


def test_a_plugin_with_its_own_learning_rule_takes_a_time(train):
    plugin = Path(__file__).parents[2] / "examples/plugins/ngram/uzaleat_ngram/__init__.py"
    assert train(plugin=plugin, hidden=None, layers=None, time="1s", began=time.monotonic() - 5).steps == 1


@pytest.mark.parametrize(("every", "steps"), [(None, [3, 6, 9]), (5, [5, 10]), (0, [])])
def test_samples_come_when_they_are_due(train, heard, every, steps):
    train(steps=12, sample_every=every, monitor=heard)
    assert heard.samples == steps


def test_the_stored_history_is_bounded_and_keeps_its_end(train, runs):
    train(steps=70, sample_every=1, keep_samples=True)
    assert len(runs()[0]["samples"]) <= MAX_SAMPLES
    assert runs()[0]["samples"][-1]["step"] == runs()[0]["losses"][-1]["step"] == 70
