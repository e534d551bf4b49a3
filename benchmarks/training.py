"""Training speed and peak memory of `gpt2`, beside the same model in PyTorch, eager and compiled.

Each side has a process of its own, so that its peak is its own.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmarks.measuring import (
    UZALEAT,
    Figures,
    in_turns,
    json_from,
    parser_for,
    print_heading,
    print_method,
    print_row,
)
from uzaleat.backends.cpu.library import chosen_instruction_set, has_bf16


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
PEER_MODES = ("eager", "compiled")
AVX2_ALONE = {
    "UZALEAT_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


@contextmanager
def peer(flags: list[str]) -> Iterator[Callable[[], Figures]]:
    """It compiles once, and then sleeps between its turns."""
    command = [sys.executable, "-m", "benchmarks.torch_gpt2", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def take_turn() -> Figures:
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        if not process.stdout.readline():
            sys.exit(f"{' '.join(command)} failed")
        yield take_turn


def compare(shape: Shape, precision: str, options: argparse.Namespace) -> list[str]:
    """The cells of a shape's row, after its name."""
    given = {**shape._asdict(), "threads": options.threads, "seconds": options.seconds, "precision": precision}
    flags = [f"--{name}={value}" for name, value in given.items() if name != "heads"]
    command = [UZALEAT, "bench", "--arch=gpt2", "--json", *flags, f"--set=heads={shape.heads}"]

    def our_turn() -> Figures:
        result = json_from(command)
        return {name: result[name] for name in ("tokens_per_s", "parameters", "peak_mb")}

    with ExitStack() as stack:
        peers = [stack.enter_context(peer([*flags, f"--heads={shape.heads}", mode])) for mode in options.peers]
        ours, *theirs = in_turns([our_turn, *peers], options.rounds)
    if ours["parameters"] != theirs[0]["parameters"]:
        sys.exit(
            f"the models differ: ours has {ours['parameters']:,} parameters, PyTorch's {theirs[0]['parameters']:,}"
        )
    return [
        *(f"{side['tokens_per_s']:,.0f}" for side in (ours, *theirs)),
        f"{ours['tokens_per_s'] / max(side['tokens_per_s'] for side in theirs):.2f}",
        f"{ours['peak_mb']:,.0f}",
        f"{min(side['peak_mb'] for side in theirs):,.0f}",
    ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["tiny", "small", "gpt2-cpu"])
    parser.add_argument("--peers", nargs="+", choices=PEER_MODES, default=PEER_MODES)
    parser.add_argument("--seconds", type=float, default=5.0, help="of timed steps, for each side in each round")
    options = parser.parse_args()

    print_method(options, "torch")
    peers = (f"PyTorch, {mode}" for mode in options.peers)
    print_heading("Training, tokens/s", "uzaLEAT", *peers, "Ratio", "uzaLEAT, peak MiB", "PyTorch, least peak")
    for name in options.shapes:
        print_row([name, *compare(SHAPES[name], "fp32", options)])
    quick = [name for name in options.shapes if name in ("tiny", "small")]
    if has_bf16():
        for name in quick:
            print_row([f"{name}, in bf16", *compare(SHAPES[name], "half", options)])
    if chosen_instruction_set() == "avx512":
        os.environ.update(AVX2_ALONE)
        for name in quick:
            print_row([f"{name}, held to AVX2", *compare(SHAPES[name], "fp32", options)])


if __name__ == "__main__":
    main()
