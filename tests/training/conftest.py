import signal

import pytest

import uzaleat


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
def runs():
    return lambda: uzaleat.load().info()["runs"]
