"""LoRA's speed and peak memory at published shapes, with random weights, beside PEFT in fp32.

Both sides start from one folder that transformers has saved in bf16, and adapt every linear layer but the head. Ours is
a whole `uzaleat train --from FOLDER --lora 8`, with its validation, a sample and the save. The first step is not timed.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measuring import (
    TRAINING_TEXT,
    Figures,
    in_turns,
    parser_for,
    print_heading,
    print_method,
    print_row,
    run_alone,
    timed_training,
)
from uzaleat.backends.cpu import fastest_precision

RANK = 8
# Of each published config.json, what differs from the defaults of its class and bears on the work.
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 3072,
        "max_position_embeddings": 40960,
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "intermediate_size": 3584,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262144,
    },
    "Gemma-3-270M": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "intermediate_size": 2048,
        "sliding_window": 512,
        "max_position_embeddings": 32768,
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 6656,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "max_position_embeddings": 128000,
    },
}
PEER = [sys.executable, "-m", "benchmarks.peft_lora"]


def our_turn(folder: Path, flags: list[str], steps: int, precision: str) -> Figures:
    with tempfile.TemporaryDirectory(dir=folder.parent) as own:
        more = [f"--from={folder}", f"--sample-every={steps}", "--max-tokens=8", f"--precision={precision}"]
        return timed_training(Path(own, "tuned.uleat"), flags + more)


def their_turn(folder: Path, flags: list[str]) -> Figures:
    result, usage = run_alone([*PEER, "train", folder, *flags])
    return {**result, **usage}


def compare(config: dict[str, Any], precisions: list[str], options: argparse.Namespace) -> list[str]:
    """The cells of a shape's row, after its name."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, text = Path(scratch, "model"), Path(scratch, "text.txt")
        text.write_text(TRAINING_TEXT, "utf-8")
        run_alone([*PEER, "save", folder, json.dumps(config)])
        given = {name: getattr(options, name) for name in ("context", "batch", "steps", "threads")}
        flags = [f"--{name}={value}" for name, value in (given | {"lora": RANK}).items()]
        sides = [partial(our_turn, folder, flags, options.steps, precision) for precision in precisions]
        *ours, theirs = in_turns([*sides, partial(their_turn, folder, [*flags, f"--data={text}"])], options.rounds)
    if (own := ours[0]["parameters"]) != theirs["parameters"]:
        sys.exit(f"the models differ: ours has {own:,} parameters with its LoRA, and PEFT's {theirs['parameters']:,}")
    return [
        *(f"{side['tokens_per_s']:,.0f}" for side in (ours[0], theirs)),
        f"{ours[0]['tokens_per_s'] / theirs['tokens_per_s']:.2f}",
        *(f"{side['tokens_per_s']:,.0f}" for side in ours[1:]),
        f"{max(side['peak_mb'] for side in ours):,.0f}",
        f"{theirs['peak_mb']:,.0f}",
    ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(rounds=1)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 100), metavar="N")
    parser.add_argument("--layers", type=int, help="in place of the published number, for a quick look")
    options = parser.parse_args()

    precisions = list(dict.fromkeys(["fp32", fastest_precision()]))  # `train` takes the last
    print_method(options, "torch", "transformers", "peft")
    in_half = ["uzaLEAT in bf16"] * (len(precisions) - 1)
    print_heading("LoRA, tokens/s", "uzaLEAT", "PEFT", "Ratio", *in_half, "uzaLEAT, peak MiB", "PEFT")
    for name in options.shapes:
        config = SHAPES[name] | ({"num_hidden_layers": options.layers} if options.layers else {})
        print_row([name, *compare(config, precisions, options)])


if __name__ == "__main__":
    main()
