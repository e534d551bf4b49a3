"""Weights by their names: those that `--freeze` matches, and many of them in few words."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

from uzaleat.engine.classifier import is_of_classifier
from uzaleat.engine.lora import adapted_name
from uzaleat.engine.trace import STEPS, Trace
from uzaleat.errors import OptionError

MAX_LISTED = 40  # names, once those of all layers count as one

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_RUN = r"[0-9]{1,9}(?:\.\.[0-9]{1,9})?"
_BRACES = re.compile(rf"\{{({_RUN}(?:,{_RUN})*)\}}")


def _ranges(numbers: Iterable[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def listed(names: Iterable[str]) -> str:
    """Those that differ only in their first number are joined, as in `layers.{0..11}.mlp.up`."""
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for name in dict.fromkeys(names):
        before, *rest = _NUMBER.split(name, maxsplit=1)
        groups[before, *rest[1:]] += map(int, rest[:1])
    words = [
        ("{" + _ranges(numbers) + "}" if len(numbers) > 1 else _ranges(numbers)).join(ends)
        for ends, numbers in groups.items()
    ]
    return ", ".join(words[:MAX_LISTED]) + f" and {len(words) - MAX_LISTED:,} more" * (len(words) > MAX_LISTED)


def _blanked(part: re.Match[str]) -> str:
    return part.string[: part.start()] + "\0" + part.string[part.end() :]


def _matches(name: str, pattern: str) -> bool:
    """Braces, as `listed` writes them, stand for a whole number. A name that has brackets still matches itself."""
    if name == pattern or fnmatchcase(name, pattern):
        return True
    if not (braces := _BRACES.search(pattern)):
        return False
    runs = [run.split("..") for run in braces[1].split(",")]
    numbers = (n for n in _NUMBER.finditer(name) if any(int(run[0]) <= int(n[0]) <= int(run[-1]) for run in runs))
    return any(_matches(_blanked(number), _blanked(braces)) for number in numbers)


def _names(trace: Trace) -> list[str]:
    """A classifier's head always learns."""
    return [weight.name for weight in trace.weights if weight.name != STEPS.name and not is_of_classifier(weight.name)]


def matched(trace: Trace, patterns: Sequence[str]) -> list[str]:
    """A matrix stands for its LoRA's factors too."""
    found = [name for name in _names(trace) if any(_matches(name, pattern) for pattern in patterns)]
    whole = set(found)
    return [name for name in found if name == adapted_name(name) or adapted_name(name) not in whole]


def frozen(trace: Trace, patterns: Sequence[str]) -> Trace:
    """Each pattern must match a weight, and some weight must be left to learn."""
    names = _names(trace)
    for pattern in patterns:
        if not matched(trace, [pattern]):
            is_start = bool(matched(trace, [pattern + "*"]))
            advice = f"; a pattern must match a whole name, as {pattern + '*'!r} does" * is_start
            own = listed(map(adapted_name, names))
            raise OptionError(f"--freeze {pattern!r} matches no weight{advice}. The weights are: {own}")
    found = set(matched(trace, patterns))
    held = trace.with_frozen({name for name in names if found & {name, adapted_name(name)}})
    if not held.learning_weights:
        learning = listed(adapted_name(weight.name) for weight in trace.learning_weights)
        raise OptionError(f"--freeze leaves no weight to learn; let some of these stay free: {learning}")
    return held
