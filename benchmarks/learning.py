"""What the default recipe learns in a given time, in bits per byte of text that it has not seen.

The first table has each time. The second has the chosen width and rate beside half and double of each.
Every run is `uzaleat train` with an empty cache and then `uzaleat eval`.
"""

import argparse
import os
import shlex
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import UZALEAT, cpu_name, data_file, json_from, print_heading, print_row
from uzaleat.system.processes import usable_cores

DATA_SETS = {  # a text, whose last tenth is scored; or a file to learn and one to score
    "shakespeare": ["text/tinyshakespeare.txt"],
    "onegin": ["text/ru_pushkin_evgeniy_onegin.txt"],
    "gsm8k": ["instruct/gsm8k_train.jsonl", "instruct/gsm8k_test.jsonl"],
}


class Split(NamedTuple):
    learned: Path
    scored: Path


class Outcome(NamedTuple):
    bits_per_byte: float
    flags: dict[str, str]  # those that repeat the run

    @property
    def sizes(self) -> str:
        return "{--hidden} x {--layers}, {--context}, {--vocab}".format_map(self.flags)


def split_of(files: list[Path], folder: Path) -> Split:
    if len(files) == 2:
        return Split(*files)
    text = files[0].read_bytes().decode()
    split, cut = Split(folder / f"first-{files[0].name}", folder / f"last-{files[0].name}"), len(text) * 9 // 10
    split.learned.write_bytes(text[:cut].encode())
    split.scored.write_bytes(text[cut:].encode())
    return split


def learn(split: Split, seconds: float, threads: int, *flags: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        common = [f"--model={folder}/model.uleat", f"--threads={threads}", "--json"]
        trained = json_from([UZALEAT, "train", f"--data={split.learned}", f"--time={seconds:g}s", *flags, *common])
        scored = json_from([UZALEAT, "eval", f"--data={split.scored}", *common])
    return Outcome(scored["bits_per_byte"], dict(pairwise(shlex.split(trained["command"]))))


def print_times(splits: dict[str, Split], times: list[float], threads: int) -> dict[tuple[str, float], Outcome]:
    print_heading("Data", "Seconds", "Hidden x layers, context, vocabulary", "Steps", "Bits per byte", "Worse by")
    outcomes = {}
    for name, split in splits.items():
        least = float("inf")  # of this time and the shorter ones
        for seconds in sorted(times):
            outcome = outcomes[name, seconds] = learn(split, seconds, threads)
            bits, steps = outcome.bits_per_byte, int(outcome.flags["--steps"])
            least = min(least, bits)
            print_row([name, f"{seconds:g}", outcome.sizes, f"{steps:,}", f"{bits:.3f}", f"{bits - least:.3f}"])
    return outcomes


def neighbours(outcome: Outcome) -> list[str]:
    hidden, rate = int(outcome.flags["--hidden"]), float(outcome.flags["--lr"])
    return [f"--hidden={hidden // 2}", f"--hidden={hidden * 2}", f"--lr={rate / 2:g}", f"--lr={rate * 2:g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=DATA_SETS, default=list(DATA_SETS))
    parser.add_argument("--times", nargs="+", type=float, default=[15, 60, 300], metavar="SECONDS")
    parser.add_argument("--vary-at", type=float, default=60, metavar="SECONDS", help="of the second table; 0 for none")
    parser.add_argument("--threads", type=int, default=min(2, usable_cores()))
    options = parser.parse_args()
    files = {name: list(map(data_file, DATA_SETS[name])) for name in options.sets}

    print(f"\n{cpu_name()}, {options.threads} threads. `Worse by` is beside the best of the shorter times.")
    with tempfile.TemporaryDirectory() as folder:
        splits = {name: split_of(some, Path(folder)) for name, some in files.items()}
        outcomes = print_times(splits, options.times, options.threads)
        if not (seconds := options.vary_at):
            return
        varied = [f"{factor} the {what}" for what in ("width", "rate") for factor in ("Half", "Double")]
        print_heading(f"Bits per byte in {seconds:g} s", "As chosen", *varied, "Over the best")
        for name, split in splits.items():
            chosen = outcomes.get((name, seconds)) or learn(split, seconds, options.threads)
            others = [learn(split, seconds, options.threads, flag) for flag in neighbours(chosen)]
            bits = [outcome.bits_per_byte for outcome in (chosen, *others)]
            print_row([name, *(f"{figure:.3f}" for figure in bits), f"{bits[0] / min(bits) - 1:.1%}"])


if __name__ == "__main__":
    main()
