"""A model's runs, end to end, as the series that are drawn."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import Header
from uzaleat.modelfile.run import Run
from uzaleat.monitor import MAX_METRICS
from uzaleat.training.table import rows_of
from uzaleat.training.verdict import Verdict, verdict_of


class Reading(NamedTuple):
    """Steps and seconds count from the model's first run."""

    step: int
    seconds: float
    value: float


def _bits_per_nat(run: Run) -> float | None:
    """From a token's loss to bits per byte. A file that lacks the counts still has both figures in a validation."""
    if run.sampled_bytes:
        return run.sampled_targets / run.sampled_bytes / math.log(2)
    scored = [one["bits_per_byte"] / one["loss"] for one in run.validations if one["bits_per_byte"] and one["loss"]]
    return scored[-1] if scored else None


def _speeds(run: Run) -> Iterator[float]:
    """Between its points, each of which has the mean speed so far."""
    tokens = seconds = 0.0
    for point in run.losses:
        now = point["tokens"] / point["tokens_per_s"] if point["tokens_per_s"] else seconds
        yield (point["tokens"] - tokens) / (now - seconds) if now > seconds else point["tokens_per_s"]
        tokens, seconds = point["tokens"], now


@dataclass
class History:
    path: Path
    header: Header
    training: list[Reading] = field(default_factory=list)
    validation: list[Reading] = field(default_factory=list)
    speed: list[Reading] = field(default_factory=list)
    memory: list[Reading] = field(default_factory=list)
    metrics: dict[str, list[Reading]] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.name = self.path.name
        self.runs = [run.private() for run in self.header.runs if run.step]
        if not self.runs:
            raise UzaleatError(f"{self.path} holds no run of training to show; name the file that `train` saved")
        has_no_bytes = self.header.has_scorer or any(run.masked or run.config.records for run in self.runs)
        self.in_bits = not has_no_bytes and all(map(_bits_per_nat, self.runs))  # else in nats
        self.steps, self.seconds = 0, 0.0
        for run in self.runs:
            self._add(run)
            self.steps, self.seconds = self.steps + run.step, self.seconds + run.seconds

    @classmethod
    def of(cls, path: Path) -> "History":
        return cls(path, Header.read(Checkpoint(path)))

    def _add(self, run: Run) -> None:
        steps, times = [0, *(point["step"] for point in run.losses)], [0, *(point["seconds"] for point in run.losses)]

        def reading(point: Mapping[str, Any], value: float) -> Reading:
            seconds = float(np.interp(point["step"], [*steps, run.step], [*times, run.seconds]))
            return Reading(self.steps + point["step"], self.seconds + seconds, value)

        factor = (_bits_per_nat(run) or 1) if self.in_bits else 1
        scores = [(point, point["bits_per_byte"] if self.in_bits else point["loss"]) for point in run.validations]
        self.training += [reading(point, factor * point["loss"]) for point in run.losses]
        self.validation += [reading(point, score) for point, score in scores if score is not None]
        self.speed += map(reading, run.losses, _speeds(run))
        self.memory += [reading(point, point["peak_mb"]) for point in run.losses]
        for point in run.losses:
            for name, value in point.get("metrics", {}).items():
                if name in self.metrics or len(self.metrics) < MAX_METRICS:
                    self.metrics.setdefault(name, []).append(reading(point, value))
        self.samples += [{**sample, "step": self.steps + sample["step"]} for sample in run.samples]

    @property
    def held_out(self) -> float | None:
        """The loss of the weights that the model has, in the charts' unit."""
        return self.runs[-1].validation.get("bits_per_byte" if self.in_bits else "loss")

    @property
    def comparison(self) -> list[tuple[str, str, str]]:
        """The last run's table of before and after."""
        return rows_of(self.runs[-1].comparison)

    @property
    def verdict(self) -> Verdict:
        """Only the last run is judged, since others may have held out other data."""
        return verdict_of(self.runs[-1], self.header.sizes.vocab)
