"""LoRA on a Q4_K_M GGUF of a published shape, beside PEFT on the same shape in fp32 and in bf16.

Rank 8 on every matrix of the blocks, random weights, and rows of 256 random tokens that are all scored. Each side has a
process of its own, and its figure is that of its median step.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import random_gguf
from benchmarks.measuring import (
    UZALEAT,
    Figures,
    in_turns,
    parser_for,
    print_heading,
    print_method,
    print_row,
    run_alone,
)

RANK, CONTEXT = 8, 256
PEER_TYPES = {"fp32": "float32", "bf16": "bfloat16"}
PEER_STEPS = {"cpu": 4, "cuda": 20}


def turn(*command: object) -> Figures:
    result, usage = run_alone(command)
    return {"tokens_per_s": result["tokens_per_s"], "parameters": result["parameters"], **usage}


def compare(name: str, base: Path, rows: int, options: argparse.Namespace) -> list[Figures]:
    """Ours in each precision, and then PEFT's in each type."""
    flags = [f"--lora={RANK}", f"--context={CONTEXT}", f"--batch={rows}", f"--threads={options.threads}"]
    device = "cuda" if options.gpu else "cpu"
    ours = [UZALEAT, "bench", "--json", f"--from={base}", *flags, *["--gpu", "--seconds=2"] * options.gpu]
    peer = [sys.executable, "-m", "benchmarks.peft_lora", "bench", name, *flags]
    peer += [f"--device={device}", f"--steps={PEER_STEPS[device]}"]
    sides = [partial(turn, *ours, f"--precision={precision}") for precision in options.precisions]
    sides += [partial(turn, *peer, f"--dtype={PEER_TYPES[kind]}") for kind in options.peers]
    figures = in_turns(sides, options.rounds)
    if len(counts := {side["parameters"] for side in figures}) > 1:
        sys.exit(f"the models differ: with their LoRA, they have {sorted(counts)} parameters")
    return figures


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=random_gguf.SHAPES, default=["SmolLM2-360M", "Llama-3.2-1B"])
    parser.add_argument("--rows", nargs="+", type=int, default=[2], help="in a step")
    parser.add_argument("--precisions", nargs="+", default=["auto", "fp32"], help="ours; the ratios are the first's")
    parser.add_argument("--peers", nargs="*", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--gpu", action="store_true", help="Vulkan beside CUDA")
    options = parser.parse_args()

    print_method(options, "torch", "transformers", "peft")
    sides = [*(f"uzaLEAT, {one}" for one in options.precisions), *(f"PEFT, {kind}" for kind in options.peers)]
    print_heading("Tokens/s (peak MiB)", "Rows", *sides, *(f"Ratio to {kind}" for kind in options.peers))
    for name in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            random_gguf.write(base := Path(folder, "base.gguf"), random_gguf.SHAPES[name])
            for rows in options.rows:
                figures = compare(name, base, rows, options)
                cells = (f"{side['tokens_per_s']:,.0f} ({side['peak_mb']:,.0f})" for side in figures)
                speed, peers = figures[0]["tokens_per_s"], figures[len(options.precisions) :]
                print_row([name, str(rows), *cells, *(f"{speed / peer['tokens_per_s']:.2f}" for peer in peers)])


if __name__ == "__main__":
    main()
