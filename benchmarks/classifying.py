"""all-MiniLM-L6-v2 learns Banking77 with our default flags, beside PyTorch. Both are scored on its test set.

Our time is the whole command's, with reading, validation and saving. PyTorch's is that of its steps alone.
"""

import sys
import tempfile
from functools import partial

from benchmarks.measuring import (
    UZALEAT,
    Figures,
    data_file,
    in_turns,
    json_from,
    parser_for,
    print_heading,
    print_method,
    print_row,
    run_alone,
)


def our_turn(flags: list[str], test: str) -> Figures:
    with tempfile.TemporaryDirectory() as own:
        result, usage = run_alone([UZALEAT, "train", "--json", *flags, model := f"--model={own}/classifier.uleat"])
        scores = json_from([UZALEAT, "eval", "--json", model, f"--data={test}"])
    return {"seconds": result["seconds"], "accuracy": scores["accuracy"], **usage}


def their_turn(flags: list[str], test: str) -> Figures:
    result, usage = run_alone([sys.executable, "-m", "benchmarks.torch_classifier", *flags, f"--test={test}"])
    return {**result, **usage}


SIDES = {
    "PyTorch, fp32": (their_turn, []),
    "uzaLEAT, default flags": (our_turn, []),
    "PyTorch, bf16 autocast": (their_turn, ["--bf16"]),
    "uzaLEAT, `--precision fp32`": (our_turn, ["--precision=fp32"]),
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(rounds=1)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    data, test = (str(data_file(f"labels/banking77_{part}.csv")) for part in ("train", "test"))
    flags = [f"--from={options.model}", f"--data={data}", f"--threads={options.threads}"]
    json_from([UZALEAT, "info", "--json", f"--model={options.model}"])  # so that no turn waits for the download

    print_method(options, "torch", "transformers")
    print_heading("Banking77", "Accuracy", "Seconds", "Of PyTorch's in fp32", "Peak MiB")
    results = in_turns([partial(turn, flags + more, test) for turn, more in SIDES.values()], options.rounds)
    for side, one in zip(SIDES, results, strict=True):
        times = f"{one['seconds']:.0f}", f"{one['seconds'] / results[0]['seconds']:.2f}"
        print_row([side, f"{one['accuracy']:.1%}", *times, f"{one['peak_mb']:,.0f}"])


if __name__ == "__main__":
    main()
