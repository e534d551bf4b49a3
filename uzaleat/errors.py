"""The exceptions that uzaLEAT raises on purpose."""


class UzaleatError(Exception):
    """A failure that the user can mend. Its text names the cause and, where there is one, the next thing to do."""


class OptionError(UzaleatError):
    """An option with a value that it cannot have, or options that exclude each other."""


class TextTooLongError(UzaleatError):
    """The model could read this text, but there is not the memory for it."""


class Dismissed(UzaleatError):
    """On a rank of a cluster other than 0: the run has failed or was stopped, and rank 0 says why."""


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the work. If it stopped a training run, `saved` is the file that holds its state."""

    def __init__(self, signal: int, saved: str | None = None) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal, self.saved = signal, saved
