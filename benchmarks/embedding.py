"""Tunes an embedding model on pairs with the default flags: its recall before and after, beside sentence-transformers.

The peer takes our steps, batch and learning rate, and `uzaleat eval` scores both on the data sets' own test files.
Our time is the whole command's, with loading, validation and saving. The peer's is that of its steps alone.
"""

import csv
import json
import random
import shlex
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import (
    UZALEAT,
    data_file,
    json_from,
    parser_for,
    print_heading,
    print_method,
    print_row,
    run_alone,
)

Pairs = list[tuple[str, str]]


def _by_intent(split: str) -> dict[str, list[str]]:
    texts = defaultdict(list)
    with data_file(f"labels/banking77_{split}.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            texts[row["category"]].append(row["text"].strip())
    return texts


def same_intent(split: str) -> Pairs:
    """In training, no text comes twice. In the test, each must find the one text that stands for its intent."""
    groups = [random.Random(0).sample(texts, len(texts)) for texts in _by_intent(split).values()]
    if split == "train":
        return [pair for texts in groups for pair in zip(texts[::2], texts[1::2], strict=False)]
    return [(text, first) for first, *others in groups for text in others]


def named_intent(split: str) -> Pairs:
    """With 77 different positives, most batches have some twice."""
    return [(text, name.replace("_", " ")) for name, texts in _by_intent(split).items() for text in texts]


def solutions(split: str) -> Pairs:
    lines = data_file(f"instruct/gsm8k_{split}.jsonl").read_text("utf-8").splitlines()
    return [(row["question"], row["answer"]) for row in map(json.loads, lines)][:500]


# With the pairs that are trained on.
TASKS: dict[str, tuple[Callable[[str], Pairs], int]] = {
    "same-intent": (same_intent, 1500),
    "named-intent": (named_intent, 1500),
    "gsm8k": (solutions, 300),
}


def write_task(name: str, folder: Path) -> tuple[Path, Path]:
    pairs_of, count = TASKS[name]
    parts = {"train": random.Random(0).sample(pairs_of("train"), count), "test": pairs_of("test")}
    for split, pairs in parts.items():
        lines = (json.dumps({"anchor": one, "positive": other}) + "\n" for one, other in pairs if one != other)
        (folder / f"{name}-{split}.jsonl").write_text("".join(lines), "utf-8")
    return folder / f"{name}-train.jsonl", folder / f"{name}-test.jsonl"


def compare(name: str, base: str, threads: int, more: list[str], folder: Path) -> list[str]:
    data, test = write_task(name, folder)
    ours, theirs, flags = folder / "ours.uleat", folder / "theirs", [f"--from={base}", f"--data={data}"]
    flags += [compute := f"--threads={threads}"]
    result, usage = run_alone([UZALEAT, "train", "--json", *flags, f"--model={ours}", *more])
    chosen = shlex.split(result["command"])
    flags += [f"{flag}={chosen[chosen.index(flag) + 1]}" for flag in ("--lr", "--batch")]
    flags += [f"--steps={result['steps']}", f"--out={theirs}"]
    peer, peer_usage = run_alone([sys.executable, "-m", "benchmarks.sentence_transformers_pairs", *flags])
    scoring = [UZALEAT, "eval", "--json", f"--data={test}", compute]
    recalls = (json_from([*scoring, f"--model={model}"])["recall_at_1"] for model in (base, ours, theirs))
    times, peaks = (result["seconds"], peer["seconds"]), (usage["peak_mb"], peer_usage["peak_mb"])
    return [name, str(result["steps"]), *(f"{x:.1%}" for x in recalls), *(f"{x:,.0f}" for x in (*times, *peaks))]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--task", choices=TASKS, action="append")
    parser.add_argument("--precision", default="fp32", help="The peer's is fp32.")
    options = parser.parse_args()
    options.rounds = 1

    print_method(options, "torch", "sentence-transformers")
    print_heading("Task", "Steps", "Recall@1 before", "After", "Theirs", "Seconds", "Theirs", "Peak MiB", "Theirs")
    for name in options.task or TASKS:
        with tempfile.TemporaryDirectory() as scratch:
            print_row(
                compare(name, options.model, options.threads, [f"--precision={options.precision}"], Path(scratch))
            )


if __name__ == "__main__":
    main()
