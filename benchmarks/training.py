"""Training speed and peak memory of `gpt2` in fp32, beside the same model in eager PyTorch.

The two take turns, each time in a new process, so that both meet the same noise and each peak is its own.
"""

import argparse
import contextlib
import json
import platform
import statistics
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from uzaleat.backends.cpu import usable_cores


class Shape(NamedTuple):
    layers: int
    heads: int
    hidden: int
    context: int
    batch: int
    vocab: int


SHAPES = {
    "tiny": Shape(4, 4, 128, 64, 12, 65),
    "small": Shape(6, 6, 384, 256, 8, 4096),
    "baby": Shape(6, 6, 384, 256, 64, 65),
    "gpt2-cpu": Shape(12, 12, 768, 64, 4, 50257),
}
COLUMNS = [
    "Shape",
    "Parameters",
    "uzaLEAT, tokens/s",
    "PyTorch, tokens/s",
    "Ratio",
    "uzaLEAT, MiB",
    "PyTorch, MiB",
    "Ratio",
]

Figures = dict[str, float]


def commands(shape: Shape, threads: int, seconds: float) -> tuple[list[str], list[str]]:
    """Ours, and the peer's."""
    sizes = {**shape._asdict(), "threads": threads, "seconds": seconds}
    flags = [f"--{name}={value}" for name, value in sizes.items() if name != "heads"]
    ours = [str(Path(sysconfig.get_path("scripts"), "uzaleat")), "bench", "--arch=gpt2", "--json"]
    peer = [sys.executable, str(Path(__file__).with_name("torch_gpt2.py"))]
    return [*ours, *flags, f"--set=heads={shape.heads}"], [*peer, *flags, f"--heads={shape.heads}"]


def measure(command: list[str]) -> Figures:
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{' '.join(command)} ended with status {run.returncode}:\n{run.stderr}")
    figures: Figures = json.loads(run.stdout)
    return figures


def compare(shape: Shape, threads: int, seconds: float, rounds: int) -> list[str]:
    """The cells of a shape's row, after its name."""
    turns = [[measure(command) for command in commands(shape, threads, seconds)] for _ in range(rounds)]
    our_size, peer_size = (side["parameters"] for side in turns[0])
    if our_size != peer_size:
        sys.exit(f"the models differ: ours has {our_size:,} parameters, and PyTorch's {peer_size:,}")
    cells = [f"{our_size:,}"]
    for figure in ("tokens_per_s", "peak_mb"):
        ours, peer = (statistics.median(turn[side][figure] for turn in turns) for side in (0, 1))
        cells += [f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.2f}"]
    return cells


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["tiny", "small"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--seconds", type=float, default=5.0, help="of timed steps, for each side in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")

    print(f"{cpu_name()}, {options.threads} threads, PyTorch {version('torch')}. Medians of {options.rounds} rounds.\n")
    print_row(COLUMNS)
    print_row(["---"] + ["---:"] * (len(COLUMNS) - 1))
    for name in options.shapes:
        print_row([name, *compare(SHAPES[name], options.threads, options.seconds, options.rounds)])


if __name__ == "__main__":
    main()
