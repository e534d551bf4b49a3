"""What the benchmarks share: sides that take turns, so that all meet the same noise, and Markdown tables."""

import argparse
import contextlib
import json
import os
import platform
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from uzaleat.system.processes import usable_cores

UZALEAT = str(Path(sysconfig.get_path("scripts"), "uzaleat"))
KEPT = Path(__file__).parents[1] / "build/bench"  # converted models, which later runs use again

Figures = Mapping[str, float]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=min(2, usable_cores()))
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    return parser


def data_file(name: str) -> Path:
    path = Path(os.environ.get("UZALEAT_TEST_DATA", ""), name).resolve()
    if not path.is_file():
        sys.exit(f"UZALEAT_TEST_DATA must name a folder that has {name}")
    return path


def json_from(command: Sequence[object]) -> Any:
    words = list(map(str, command))
    run = subprocess.run(words, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{' '.join(words)} ended with status {run.returncode}:\n{run.stderr}")
    return json.loads(run.stdout)


def in_turns(sides: Iterable[Callable[[], Figures]], rounds: int) -> list[Figures]:
    """For each side, the median of each figure."""
    sides = list(sides)
    turns = [[side() for side in sides] for _ in range(rounds)]
    return [{name: statistics.median(one[name] for one in own) for name in own[0]} for own in zip(*turns, strict=True)]


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def print_method(options: argparse.Namespace, *packages: str) -> None:
    peers = "".join(f", {name} {version(name)}" for name in packages)
    print(f"\n{cpu_name()}, {options.threads} threads{peers}. Medians of {options.rounds} rounds.")


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(*columns: str) -> None:
    print()
    print_row(columns)
    print_row(["---"] + ["---:"] * (len(columns) - 1))
