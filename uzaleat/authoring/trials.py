"""How `uzaleat check` runs a set of trials, and reports on each."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from uzaleat.engine import NotFiniteError
from uzaleat.errors import UzaleatError
from uzaleat.options import CheckOptions

Log = Callable[..., None]


class Bench(NamedTuple):
    """What a set of trials is given, beside the entry that it tries."""

    options: CheckOptions
    folder: Path  # empty, and removed afterwards
    log: Log  # for the verdict's fields other than its findings


class UntriedError(Exception):
    """The plugin lacks what this trial needs, which is no fault."""


class TrialSet(Protocol):
    """These name its methods. Each gives what it saw, or raises UzaleatError."""

    NEEDED: ClassVar[tuple[str, ...]]  # by all that follow
    OTHERS: ClassVar[tuple[str, ...]]


def run_trials(trials: TrialSet, log: Log, prefix: str = "") -> None:
    faults: dict[str, str] = {}  # the trial that first met each
    for name in trials.NEEDED + trials.OTHERS:
        log(running=prefix + name)
        try:
            log(finding=[prefix + name, True, getattr(trials, name)()])
        except UntriedError as reason:
            log(finding=[prefix + name, None, str(reason)])
        except UzaleatError as error:
            first = faults.setdefault(str(error), name)
            log(finding=[prefix + name, False, str(error) if first == name else f"as in {prefix}{first}"])
            if name in trials.NEEDED or isinstance(error, NotFiniteError):  # all the others would fail for it
                return
