"""One run of training: what was chosen for it, how far it has come, and what it has seen."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from uzaleat.options import duration_text

MAX_POINTS = 512
MAX_SAMPLES = 32
DIVERGED = 1.5  # times a run's first loss
STEADY_SHARE = 0.4  # of a run, at the full rate; from there it falls straight to zero


@dataclass(frozen=True)
class Length:
    unit: Literal["steps", "epochs", "time"]
    amount: float

    @property
    def flags(self) -> list[str]:
        return [f"--{self.unit}", duration_text(self.amount) if self.unit == "time" else f"{self.amount:.12g}"]


@dataclass(frozen=True)
class Recipe:
    """Every choice that decides a run's result, besides the model and the data."""

    length: Length
    batch: int
    lr: float
    weight_decay: float
    seed: int
    shuffle_buffer: int
    beta1: float
    beta2: float
    clip: float
    warmup: float  # a share of the run
    micro_batch: int  # tokens; 0 for a plugin with no forward pass
    falls: bool  # else the rate stays as it is to the end
    precision: str = "fp32"
    recomputes: bool = False
    optimizer_bits: int = 32  # or 8
    memory: str | None = None  # the --memory that leads to this micro-batch and these bits
    frozen_bits: int = 32  # or, beside an adapter, 16 or 8
    even_rates: bool = False
    context: int | None = None  # of a pretrained model's rows

    def rate_at(self, step: int, done: float) -> float:
        """For the step after `step`, with the share `done` of the run behind it."""
        rising = done * (step + 1) / step / self.warmup if step and self.warmup else (0.01 if self.warmup else 1)
        return self.lr * max(0, min(rising, 1, (1 - done) / (1 - STEADY_SHARE) if self.falls else 1))


@dataclass(frozen=True)
class Best:
    """The validation with a run's lowest loss. Step 0 stands for the weights that the run began with."""

    step: int
    loss: float
    bits_per_byte: float | None = None
    accuracy: float | None = None
    chosen: bool = False  # later weights did clearly worse, so these are the model's


@dataclass
class Run:
    recipe: Recipe
    flags: list[str]  # those that name the data and the model
    fingerprint: str  # of the tokens
    holdout_fingerprint: str | None = None  # of those held out, if they have files of their own
    step: int = 0
    tokens: int = 0
    epochs: float = 0.0
    seconds: float = 0.0  # all that its commands took
    setup_seconds: float = 0.0  # of those, before their first steps
    step_seconds: float = 0.0  # of those, inside steps
    finished: bool = False
    position: dict[str, Any] | None = None  # in the data
    loss: float | None = None  # smoothed
    first_loss: float | None = None
    best: Best | None = None
    device: str = ""
    compute: list[str] = field(default_factory=list)  # the flags that chose that device, its precision and a cluster
    ranks: int = 1
    updates: int = 0  # steps, less those that half precision skipped
    loss_scale: float | None = None
    masked: bool = False  # the loss is that of masked tokens, with the text on both sides in view
    sampled_targets: int = 0  # in the batches at which the loss was recorded
    sampled_bytes: int = 0  # that those spell
    losses: list[dict[str, float]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.step_seconds if self.step_seconds else 0.0

    @property
    def chosen(self) -> Best | None:
        """Set where the model's weights are not the last."""
        return self.best if self.best and self.best.chosen else None

    @property
    def validation(self) -> dict[str, Any]:
        """That of the model's weights; empty if there is none."""
        return asdict(self.chosen) if self.chosen else self.validations[-1] if self.validations else {}

    def has_diverged(self, vocab: int, loss: float | None = None) -> bool:
        """Whether the host's optimiser has ruined weights that have this loss, by default the last.

        A loss that was once far worse than at first, and than blind guessing, must come back well below guessing.
        """
        guessing, loss = math.log(vocab), self.loss if loss is None else loss
        if loss is None or not self.recipe.micro_batch or loss < 0.9 * guessing:
            return False
        worst = max([loss, *(point["loss"] for point in self.losses)])
        return worst > max(guessing, DIVERGED * (self.first_loss or guessing))

    @property
    def choices(self) -> list[str]:
        """The flags of this run. One that has finished under a time gives its steps, so that it can be repeated."""
        recipe = self.recipe
        length = Length("steps", self.step) if self.finished and recipe.length.unit == "time" else recipe.length
        rates = ["--lr", f"{recipe.lr:.12g}"]
        if recipe.micro_batch:  # the optimiser is the host's
            rates += ["--weight-decay", f"{recipe.weight_decay:.12g}"]
        return [
            *self.flags,
            "--batch",
            str(recipe.batch),
            *rates,
            "--seed",
            str(recipe.seed),
            *length.flags,
            *(["--memory", recipe.memory] if recipe.memory else []),
            *self.compute,
        ]

    def thin_history(self) -> None:
        """Drops every other entry of a list that has grown too long."""
        for entries, most in (
            (self.losses, MAX_POINTS),
            (self.validations, MAX_POINTS),
            (self.samples, MAX_SAMPLES),
        ):
            if len(entries) > most:
                del entries[-2::-2]
