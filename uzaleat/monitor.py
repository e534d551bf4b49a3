"""How the library tells its caller what is going on. It never prints."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MAX_METRICS, MAX_METRIC_NAME = 64, 64  # of those that a model logs
_RECORDED = "run", "step", "loss", "lr", "grad_norm", "tokens", "epoch", "seconds", "tokens_per_s"
_VALIDATED = "val_loss", "val_bits_per_byte", "val_accuracy"


def is_recorded_by_host(name: str) -> bool:
    """Whether a step's record has a figure of the host's own under this name."""
    return name in (*_RECORDED, *_VALIDATED)


@dataclass(frozen=True)
class Progress:
    step: int
    done: float  # of the run, from 0 to 1
    loss: float  # smoothed
    val_loss: float | None
    tokens_per_s: float
    seconds_left: float
    info: str  # what the plugin reports
    metrics: Mapping[str, float] = field(default_factory=dict)  # of this step, from the model's `log_metric`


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
