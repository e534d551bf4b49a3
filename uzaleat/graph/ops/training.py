"""What a forward pass can know of its training, and what it can report."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from uzaleat.batch import UNSCORED
from uzaleat.graph.intervals import MAX_EXACT, Interval
from uzaleat.graph.ops.leaves import Input, Operand, as_tensor
from uzaleat.graph.ops.reductions import mean
from uzaleat.graph.origin import GraphError, Origin, current_origin
from uzaleat.graph.public import public
from uzaleat.graph.shapes import TOKENS
from uzaleat.graph.tensor import Tensor, within
from uzaleat.monitor import MAX_METRIC_NAME, is_recorded_by_host

# The engine puts values in the places of these two.
TRAINING_STEP = Input("training_step", ())
IS_TRAINING = Input("is_training", ())

traced_vocab: ContextVar[int] = ContextVar("traced_vocab", default=MAX_EXACT)


@dataclass(frozen=True)
class Targets(Input):
    ahead: int = 0


class Metric(NamedTuple):
    name: str
    value: Tensor  # one number
    origin: Origin | None


logged_metrics: ContextVar[list[Metric] | None] = ContextVar("logged_metrics", default=None)


@contextmanager
def collecting_metrics() -> Iterator[list[Metric]]:
    before = logged_metrics.set(metrics := list[Metric]())
    try:
        yield metrics
    finally:
        logged_metrics.reset(before)


@public
def training_step() -> Tensor:
    """The steps that the weights have been trained for, over all the model's runs: 0 in the first step.

    It is saved with the weights, so it has that value outside training too.
    """
    return within(TRAINING_STEP(), Interval())


@public
def is_training() -> Tensor:
    """1 in a training step; 0 in validation, scoring and decoding. Choose by it with `where`."""
    return within(IS_TRAINING(), Interval(0.0, 1.0))


@public
def training_targets(ahead: int = 0) -> Tensor:
    """Each token's target id, or that of the token `ahead` places on; -1 where that is unscored or past the segment.

    They can be used in `extra_loss` and `log_metric`, and never on the way to the logits.
    """
    if not 0 <= ahead < MAX_EXACT:
        raise GraphError(f"training_targets: `ahead` must be from 0 to below {MAX_EXACT:,}, not {ahead}")
    targets = Targets(f"targets.{ahead}", (TOKENS,), "int32", ahead)()
    return within(targets, Interval(float(UNSCORED), traced_vocab.get() - 1.0))


@public
def log_metric(name: str, x: Operand) -> Tensor:
    """Gives `x`, and reports its mean over each training step's batch to the terminal, `--log` and the report."""
    if not (name.strip() and name.isprintable() and len(name) <= MAX_METRIC_NAME):
        raise GraphError(
            f"log_metric: a name has 1 to {MAX_METRIC_NAME} printable characters, not all blank; got {name!r:.80}"
        )
    if is_recorded_by_host(name):
        raise GraphError(f"log_metric: the host keeps the name {name!r} for its own figure; choose another")
    x = as_tensor(x)
    if (metrics := logged_metrics.get()) is not None:
        metrics.append(Metric(name, mean(x * 1.0 if x.dtype == "int32" else x, None), current_origin.get()))
    return x
