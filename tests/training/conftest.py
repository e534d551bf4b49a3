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
def stop(train):
    """Trains, and sends the signals after step `when`, or after the first whose progress passes that test."""

    def stop(when, signals=(signal.SIGINT,), **options):
        test = when if callable(when) else lambda progress: progress.step == when
        with pytest.raises(KeyboardInterrupt) as caught:
            train(monitor=Stopper(test, signals), **options)
        return caught.value

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    yield stop
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def runs():
    return lambda: uzaleat.load().info()["runs"]
