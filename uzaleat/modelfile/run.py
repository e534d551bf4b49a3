"""One run of training as a model file records it: its config, how far it has come, and what it has seen.

The annotations are the checks on a file, which may be a stranger's.
"""

import math
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from uzaleat.batch import MAX_LABEL_CHARS
from uzaleat.config import Length, TrainConfig
from uzaleat.engine.engine import MAX_LOSS_SCALE
from uzaleat.monitor import MAX_METRIC_NAME
from uzaleat.options import TrainOptions

STATE = "run."  # begins the names of the tensors that an unfinished run keeps for its callbacks
MAX_POINTS = 512
MAX_SAMPLES = 32
DIVERGED = 1.5  # times a run's first loss

Count = Annotated[int, Meta(ge=0, le=2**53)]
Amount = Annotated[float, Meta(ge=0, le=2**53)]
Finite = Annotated[float, Meta(ge=-1e308, le=1e308)]
Single = Annotated[float, Meta(ge=-1e39, le=1e39)]  # from fp32
Label = Annotated[str, Meta(max_length=MAX_LABEL_CHARS)]
Metrics = dict[Annotated[str, Meta(max_length=MAX_METRIC_NAME)], Single]


class Position(TypedDict):
    at: Annotated[list[Count], Meta(min_length=4, max_length=4)]
    order: list[int]


class Point(TypedDict):
    step: Count
    tokens: Count
    seconds: Amount
    loss: Finite
    tokens_per_s: Finite
    peak_mb: Amount
    metrics: NotRequired[Metrics]


class Confusion(TypedDict):
    label: Label
    predicted: Label
    count: Count
    texts: Annotated[int, Meta(ge=1, le=2**53)]


Confusions = Annotated[list[Confusion], Meta(max_length=MAX_POINTS)]


class Validation(TypedDict):
    step: Count
    loss: Finite
    bits_per_byte: Finite | None
    accuracy: NotRequired[Amount]
    judged_loss: NotRequired[Finite]
    metrics: NotRequired[Metrics]  # the objective's others
    confusions: NotRequired[Confusions]


class Sample(TypedDict):
    step: Count
    prompt: str
    text: str


class Best(Struct, frozen=True, forbid_unknown_fields=True):
    """The validation with a run's lowest loss. Step 0 stands for the weights that the run began with."""

    step: Count
    loss: Finite
    bits_per_byte: Finite | None = None
    accuracy: Amount | None = None
    metrics: Metrics = {}
    confusions: Confusions = []
    chosen: bool = False  # later weights did worse, so these are the model's


Asked = Literal["held_out", "trained", "general"]  # the kinds of questions


class Marks(Struct, frozen=True, forbid_unknown_fields=True):
    right: Annotated[list[bool], Meta(min_length=1, max_length=MAX_POINTS)]  # for each question
    f1: Amount | None = None  # the mean, where there is a wanted answer


class Reply(Struct, frozen=True, forbid_unknown_fields=True):
    kind: Asked
    number: Count  # among the questions of that kind
    prompt: str
    wanted: str | None
    before: str | None
    after: str | None = None


class Comparison(Struct, frozen=True, forbid_unknown_fields=True):
    """A fine-tuned model beside the one that its run began with. Until the run has finished, it has only that one."""

    loss_before: Finite | None  # on the held-out data
    before: dict[Asked, Marks]
    loss_after: Finite | None = None
    after: dict[Asked, Marks] = {}
    drift: Amount | None = None  # the mean change in nats, up or down, in the tokens of the first one's general replies
    replies: list[Reply] = []
    seconds: Amount = 0.0  # that both sides took

    def __post_init__(self) -> None:
        counts = [{kind: len(marks.right) for kind, marks in side.items()} for side in (self.before, self.after)]
        if self.after and counts[0] != counts[1]:
            raise ValueError("a comparison's sides have other questions")


class Run(Struct, forbid_unknown_fields=True):
    config: TrainConfig = field(name="recipe")
    fingerprint: str  # of the tokens
    holdout_fingerprint: str | None = None  # of those held out, if they have files of their own
    day: Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\d$")] | None = None  # that its chat template wrote
    cuts_turns: bool = True  # else it cuts a long dialogue wherever the context ends
    step: Count = 0
    tokens: Count = 0
    epochs: Amount = 0.0
    seconds: Amount = 0.0  # all that its commands took
    setup_seconds: Amount = 0.0  # of those, before their first steps
    step_seconds: Amount = 0.0  # of those, inside steps
    finished: bool = False
    stopped: str | None = None  # why it finished before its length was over
    max_steps: Annotated[int, Meta(ge=1, le=2**53)] | None = None  # that its reference scored, or it winds down to
    learned: bool | None = None  # whether it would write the answers of data that is meant to be learned by heart
    position: Position | None = None  # in the data
    loss: Finite | None = None  # smoothed
    first_loss: Finite | None = None
    best: Best | None = None
    since_best: Count = 0  # validations
    device: str = ""
    ranks: Annotated[int, Meta(ge=1, le=2**53)] = 1
    updates: Count = 0  # steps, less those that half precision skipped
    loss_scale: Annotated[float, Meta(ge=1, le=MAX_LOSS_SCALE)] | None = None
    masked: bool = False  # the loss is that of masked tokens, with the text on both sides in view
    sampled_targets: Count = 0  # in the batches at which the loss was recorded
    sampled_bytes: Count = 0  # that those spell
    losses: list[Point] = []
    validations: list[Validation] = []
    samples: list[Sample] = []
    comparison: Comparison | None = None

    def check_stored(self) -> None:
        """Raises a ValueError or an OptionError for what no run could have written."""
        TrainOptions.of(self.config.options(every=True) | {"context": self.config.context, "steps": None})
        TrainOptions(clip=self.config.clip, weight_decay=self.config.weight_decay)
        if any(one and one.kind != kind for kind in ("optimizer", "objective") for one in [getattr(self.config, kind)]):
            raise ValueError("a run's optimizer or objective is of another kind")
        if self.updates > self.step:
            raise ValueError("a run has more updates than steps")
        if self.step and not (self.tokens and self.step_seconds >= 1e-9 and self.loss is not None):
            raise ValueError("a run has taken steps, but has no tokens, time or loss")

    def private(self) -> "Run":
        """A sample's prompt is a piece of the data, and what the model wrote after it may be one too."""
        if self.config.keep_samples:
            return replace(self, config=self.config.private())
        comparison = self.comparison and replace(self.comparison, replies=[])
        return replace(self, config=self.config.private(), samples=[], comparison=comparison)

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
        return asdict(self.chosen) if self.chosen else dict(self.validations[-1]) if self.validations else {}

    @property
    def judged_losses(self) -> dict[int, float]:
        """By step. The last validation may score more tokens than the others did, and only the same tokens compare."""
        return {one["step"]: one.get("judged_loss", one["loss"]) for one in self.validations}

    def has_diverged(self, vocab: int, loss: float | None = None) -> bool:
        """Whether the host's optimiser has ruined weights that have this loss, by default the last.

        A loss that was once far worse than at first, and than blind guessing, must come back well below guessing.
        """
        guessing = math.log(vocab)
        if self.config.has_own_loss:  # which has no known scale; but validation, like a given `loss`, is cross-entropy
            return bool((self.validation.get("loss", 0) if loss is None else loss) > DIVERGED * guessing)
        loss = self.loss if loss is None else loss
        if loss is None or not self.config.micro_batch or loss < 0.9 * guessing:
            return False
        worst = max([loss, *(point["loss"] for point in self.losses)])
        return worst > max(guessing, DIVERGED * (self.first_loss or guessing))

    @property
    def repeatable(self) -> TrainConfig:
        """One that has used up its time gives its steps, which another machine can take too."""
        if self.finished and self.config.length.unit == "time" and not (self.stopped or self.config.open_ended):
            return self.config.changed(length=Length("steps", self.step))
        return self.config

    def thin_history(self) -> None:
        """Drops every other entry of a list that has grown too long."""
        histories: list[list[Any]] = [self.losses, self.validations, self.samples]
        for entries, most in zip(histories, (MAX_POINTS, MAX_POINTS, MAX_SAMPLES), strict=True):
            if len(entries) > most:
                del entries[-2::-2]
