"""An epoch of DPO beside TRL, both in fp32, with a LoRA and in full.

Our time is the whole command's, with the reference's scores, loading and saving. TRL's is that of its steps alone.
"""

import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measuring import (
    TRAINING_TEXT,
    UZALEAT,
    Figures,
    in_turns,
    parser_for,
    print_heading,
    print_method,
    print_row,
    run_alone,
)

WAYS = {"LoRA of rank 8": ["--lora=8"], "All weights": []}
WORDS = {"prompt": ("user", 20, 40), "chosen": ("assistant", 40, 80), "rejected": ("assistant", 40, 80)}


def write_pairs(path: Path, count: int) -> None:
    words, draw = TRAINING_TEXT.split(), random.Random(0)

    def turn(role: str, least: int, most: int) -> list[dict[str, str]]:
        first = draw.randrange(len(words) - most)
        return [{"role": role, "content": " ".join(words[first : first + draw.randint(least, most)])}]

    rows = ({key: turn(*kind) for key, kind in WORDS.items()} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def our_turn(flags: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as own:
        more = [f"--model={own}/tuned.uleat", "--objective=dpo", "--epochs=1", "--precision=fp32", "--sample-every=0"]
        result, usage = run_alone([UZALEAT, "train", "--json", *flags, *more])
    return {"seconds": result["seconds"], "steps": result["steps"], **usage}


def their_turn(flags: list[str]) -> Figures:
    result, usage = run_alone([sys.executable, "-m", "benchmarks.trl_preferences", *flags])
    return {**result, **usage}


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(rounds=1)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--batch", type=int, default=4)
    options = parser.parse_args()

    print_method(options, "torch", "transformers", "trl", "peft")
    print_heading(f"DPO on {options.pairs} pairs, seconds", "uzaLEAT", "TRL", "Ratio", "uzaLEAT, peak MiB", "TRL")
    with tempfile.TemporaryDirectory() as scratch:
        write_pairs(data := Path(scratch, "pairs.jsonl"), options.pairs)
        given = {"from": options.model, "data": data, "batch": options.batch, "threads": options.threads}
        for way, more in WAYS.items():
            flags = [*(f"--{name}={value}" for name, value in given.items()), *more]
            ours, theirs = in_turns([partial(turn, flags) for turn in (our_turn, their_turn)], options.rounds)
            if ours["steps"] != theirs["steps"]:
                sys.exit(f"the runs differ: ours took {ours['steps']} steps, and TRL's {theirs['steps']}")
            times = f"{ours['seconds']:.1f}", f"{theirs['seconds']:.1f}", f"{theirs['seconds'] / ours['seconds']:.2f}"
            print_row([way, *times, *(f"{side['peak_mb']:,.0f}" for side in (ours, theirs))])


if __name__ == "__main__":
    main()
