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
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from uzaleat.system.processes import usable_cores

UZALEAT = str(Path(sysconfig.get_path("scripts"), "uzaleat"))
KEPT = Path(__file__).parents[1] / "build/bench"  # converted models, which later runs use again
TRAINING_TEXT, HELD_OUT_TEXT = topics["specialnames"] + topics["types"], topics["execmodel"][:1000]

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


def run_alone(command: Sequence[object], meanwhile: Callable[[int], None] = lambda _: None) -> tuple[Any, Figures]:
    """The JSON that it prints, and by the system's count, its peak resident memory and what it read from a disk.

    `meanwhile` gets its process id ten times a second.
    """
    words = list(map(str, command))
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(words, stdout=printed, stderr=log) as process:
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                meanwhile(process.pid)
                time.sleep(0.1)
        _, status, usage = ended
        printed.seek(log.seek(0))
        if status:
            sys.exit(f"{' '.join(words)} failed:\n{log.read()}")
        peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return json.load(printed), {"peak_mb": peak_mb, "read_mb": usage.ru_inblock / 2**11}


def timed_training(model: Path, flags: Sequence[str], meanwhile: Callable[[int], None] = lambda _: None) -> Figures:
    """A whole `uzaleat train` on TRAINING_TEXT, with its other files beside the model. The first step is not timed."""
    log, text, held_out = map(model.with_name, ("log.jsonl", "text.txt", "held.txt"))
    text.write_text(TRAINING_TEXT, "utf-8")
    held_out.write_text(HELD_OUT_TEXT, "utf-8")
    files = [f"--model={model}", f"--data={text}", f"--holdout={held_out}", f"--log={log}"]
    result, usage = run_alone([UZALEAT, "train", "--json", "--eval-every=0", *files, *flags], meanwhile)
    first, *_, last = (line for line in map(json.loads, log.read_text().splitlines()) if "tokens_per_s" in line)
    seconds = last["tokens"] / last["tokens_per_s"] - first["tokens"] / first["tokens_per_s"]
    return {"tokens_per_s": (last["tokens"] - first["tokens"]) / seconds, "parameters": result["parameters"], **usage}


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
