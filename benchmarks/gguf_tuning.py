"""LoRA on a Q4_K_M GGUF of a published shape: its peak memory, and its speed when streamed, resident, and in fp32.

Each is a whole `uzaleat train --from FILE --lora 8` on one row a step, whose first step is not timed. A run's files are
dropped from the system's cache ten times a second, so that what it streams comes from the disk. That needs Linux.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.measuring import (
    UZALEAT,
    Figures,
    in_turns,
    parser_for,
    print_heading,
    print_method,
    print_row,
    timed_training,
)
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import Header

# A --memory in which it streams, and one in which it only recomputes, at a context of 256.
MEMORY = {"Qwen3-4B": ("1G", "3400M"), "Llama-3.2-1B": ("512M", "1350M")}
WIDENED = "Llama-3.2-1B"  # the one that is also timed in fp32


def drop_cached(folder: Path, process: int) -> None:
    """The files of that folder that the process has open, even with no name."""
    for link in Path(f"/proc/{process}/fd").glob("*"):
        with suppress(OSError):
            if link.readlink().parent == folder:
                with link.open("rb") as file:
                    os.fdatasync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def turn(base: Path, flags: list[str]) -> Figures:
    with tempfile.TemporaryDirectory(dir=base.parent) as own:
        model, usual = Path(own, "tuned.uleat"), [f"--from={base}", "--lora=8", "--batch=1", "--sample-every=0"]
        figures = timed_training(model, usual + flags, partial(drop_cached, model.parent))
        config = Header.read(Checkpoint(model)).runs[-1].config
    return {**figures, "recomputes": config.recomputes, "streamed_mb": config.streamed_bytes / 2**20}


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(rounds=1)
    parser.add_argument("--shapes", nargs="+", choices=MEMORY, default=list(MEMORY))
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3, choices=range(2, 100), metavar="N")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    flags = [f"--{name}={getattr(options, name)}" for name in ("context", "steps", "threads", "precision")]

    print_method(options)
    print_heading("Base", "--memory", "Recomputes", "Streamed, MiB", "Read from the disk", "Peak", "Tokens/s")
    for name in options.shapes:
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch:  # the usual temporary folder may be in memory
            base, widened = Path(scratch, "base.gguf"), Path(scratch, "fp32")
            subprocess.run([sys.executable, "-m", "benchmarks.random_gguf", name, base], check=True)
            sides = {("Q4_K_M", size): partial(turn, base, [*flags, f"--memory={size}"]) for size in MEMORY[name]}
            sides["Q4_K_M", ""] = partial(turn, base, flags)
            if name == WIDENED:
                export = ["export", f"--model={base}", "--format=hf", "--dtype=float32", f"--out={widened}"]
                subprocess.run([UZALEAT, *export], check=True, capture_output=True)
                sides["fp32", ""] = partial(turn, widened, flags)
            for (form, size), one in zip(sides, in_turns(sides.values(), options.rounds), strict=True):
                sizes = (f"{one[key]:,.0f}" for key in ("streamed_mb", "read_mb", "peak_mb"))
                recomputes = "yes" if one["recomputes"] else "no"
                print_row([f"{name}, {form}", size, recomputes, *sizes, f"{one['tokens_per_s']:.1f}"])


if __name__ == "__main__":
    main()
