import math
import shlex
import signal
from dataclasses import replace
from pathlib import Path

import pytest

import uzaleat
from uzaleat.engine import streaming
from uzaleat.engine.memory import EVERYTHING
from uzaleat.training.callbacks import validation
from uzaleat.training.plan import memory


class Stopper(uzaleat.Monitor):
    def __init__(self, when, signals):
        self._when, self._signals = when, signals

    def progress(self, progress):
        if self._when(progress):
            for number in self._signals:
                signal.raise_signal(number)


@pytest.fixture
def stopper():
    """A monitor that sends the signals after step `when`, or after the first whose progress passes that test."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    yield lambda when, signals=(signal.SIGINT,): Stopper(when if callable(when) else lambda p: p.step == when, signals)
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def stop(train, stopper):
    def stop(when, signals=(signal.SIGINT,), **options):
        with pytest.raises(KeyboardInterrupt) as caught:
            train(monitor=stopper(when, signals), **options)
        return caught.value

    return stop


@pytest.fixture
def pause(tune, stopper):
    """Stops a run of the test file's own `tune` after two steps."""

    def pause(*arguments, **options):
        with pytest.raises(KeyboardInterrupt):
            tune(*arguments, monitor=stopper(2), **options)

    return pause


@pytest.fixture
def runs():
    return lambda: uzaleat.load().info()["runs"]


@pytest.fixture
def overfit(here, english, monkeypatch):
    """The options of a run that learns a short text by heart, and validates on another after each tenth of it."""
    monkeypatch.setattr(validation, "MAX_VALIDATION_SHARE", math.inf)
    Path("short.txt").write_text(english[:700])
    Path("held.txt").write_text(english[700:2000])
    return {"data": "short.txt", "holdout": "held.txt", "steps": 100, "lr": 0.01, "precision": "fp32"}


@pytest.fixture
def models():
    """The contents of the model files in the working folder, by name."""
    return lambda: {path.name: path.read_bytes() for path in sorted(Path().glob("*.uleat"))}


@pytest.fixture
def typed(script):
    """Runs a command that was shown."""
    return lambda command: script(*shlex.split(command.removeprefix("uzaleat ")))


@pytest.fixture
def short_of_memory(monkeypatch):
    """From when it is called, only a run that streams all its weights fits."""

    def start():
        monkeypatch.setattr(memory, "first_fitting", lambda first, *_: replace(first, streamed_bytes=EVERYTHING))
        monkeypatch.setattr(memory, "RESIDENT_SHARE", 0)
        monkeypatch.setattr(streaming, "PIECE_BYTES", 2**19)

    return start
