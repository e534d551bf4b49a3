"""How the library tells its caller what is going on. It never prints."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    step: int
    done: float  # of the run, from 0 to 1
    loss: float  # smoothed
    val_loss: float | None
    tokens_per_s: float
    seconds_left: float
    info: str  # what the plugin reports


class Monitor:
    """Hears nothing. Override what you want to hear of."""

    def note(self, text: str) -> None:
        """A choice that was made, or a line that the model printed."""

    def warning(self, text: str) -> None:
        """Something that the user may want to mend."""

    def preparing(self, stage: str, done: float) -> None:
        """Reading and tokenizing, with the share of that stage that is done."""

    def progress(self, progress: Progress) -> None:
        """After each training step."""

    def sample(self, step: int, prompt: str, text: str) -> None:
        """What the model writes at this point of its training."""
