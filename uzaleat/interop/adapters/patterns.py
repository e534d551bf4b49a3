"""Matches the regular expressions of an adapter's config, in the sandbox. This file imports nothing of uzaLEAT."""

import re
from collections.abc import Callable

IMPORTS = "re"


def _first_matches(patterns: list[str], names: list[str]) -> list[int | None]:
    compiled = list(map(re.compile, patterns))
    return [next((i for i, pattern in enumerate(compiled) if pattern.fullmatch(name)), None) for name in names]


TASKS: dict[str, Callable[..., object]] = {"match": _first_matches}
