"""Decoding, and reading a prompt, beside llama.cpp's llama-bench, which should be compiled for this CPU.

Our times include choosing each token, which llama-bench does not do.
"""

import argparse
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uzaleat
from benchmarks.measuring import Figures, in_turns, json_from, parser_for, print_heading, print_method, print_row
from benchmarks.published import ENGLISH, FORMS, gguf_file, model_file

PROMPT_TOKENS, WRITTEN_TOKENS = 256, 64


def prompt_for(model: uzaleat.Model) -> str:
    """A cut within white space would be encoded as fewer tokens."""
    ids = model.encode(ENGLISH)
    texts = (model.decode(ids[first : first + PROMPT_TOKENS]) for first in range(PROMPT_TOKENS))
    return next(text for text in texts if len(model.encode(text)) == PROMPT_TOKENS)


def ours(model: uzaleat.Model) -> Figures:
    prompt = prompt_for(model)
    model.generate(prompt, max_tokens=1, temperature=0)  # llama-bench warms up so too
    read = model.generate(prompt, max_tokens=1, temperature=0)
    written = model.generate("1, 2, 3, 4, 5, 6, 7, 8,", max_tokens=WRITTEN_TOKENS, temperature=0)
    assert len(written.token_ids) == WRITTEN_TOKENS
    return {"prompt": read.prompt_tokens_per_s, "decoding": written.tokens_per_s}


def theirs(program: str, path: Path, threads: int) -> Figures:
    sizes = ["-p", PROMPT_TOKENS, "-n", WRITTEN_TOKENS, "-t", threads, "-r", 1]
    read, written = json_from([program, "-m", path, *sizes, "-ngl", 0, "-o", "json"])
    return {"prompt": read["avg_ts"], "decoding": written["avg_ts"]}


def print_figures(title: str, speeds: list[float]) -> None:
    ratio = [f"{speeds[0] / speeds[1]:.2f}"] if speeds[1:] else []
    print_row([title, *(f"{speed:,.{int(speed < 100)}f}" for speed in speeds), *ratio])


def measured(model_path: Path, gguf_path: Callable[[], Path], options: argparse.Namespace) -> list[Figures]:
    with uzaleat.load(model_path, threads=options.threads) as model:
        sides = [partial(ours, model)]
        if options.llama_bench:
            sides.append(partial(theirs, options.llama_bench, gguf_path(), options.threads))
        return in_turns(sides, options.rounds)


def time_published(name: str, options: argparse.Namespace) -> None:
    by_form = {}
    for form in FORMS:
        by_form[form] = measured(model_file(name, form), partial(gguf_file, name, form), options)
        print_figures(f"{name}, decoding in {form}", [side["decoding"] for side in by_form[form]])
    best = [max(form["prompt"] for form in side) for side in zip(*by_form.values(), strict=True)]
    print_figures(f"{name}, reading a prompt", best)


def time_gguf(path: Path, options: argparse.Namespace) -> None:
    sides = measured(path, lambda: path, options)
    print_figures(f"{path.stem}, decoding", [side["decoding"] for side in sides])
    print_figures(f"{path.stem}, reading a prompt", [side["prompt"] for side in sides])


def main() -> None:
    parser = parser_for(__doc__)
    found = os.environ.get("LLAMA_BENCH") or shutil.which("llama-bench", path=os.environ.get("LLAMA_CPP"))
    parser.add_argument("--llama-bench", default=found)
    timed = parser.add_mutually_exclusive_group()
    timed.add_argument("--models", nargs="+", default=["GPT-2", "SmolLM2-135M"], choices=["GPT-2", "SmolLM2-135M"])
    timed.add_argument("--gguf", nargs="+", type=Path, metavar="FILE", help="files that both sides read as they are")
    options = parser.parse_args()
    print_method(options)
    if not options.llama_bench:
        print("No llama-bench is on PATH, in the folder LLAMA_CPP or at LLAMA_BENCH, so there is no peer.")
    print_heading("Tokens/s", "uzaLEAT", *["llama.cpp", "Ratio"] * bool(options.llama_bench))
    for one in options.gguf or options.models:
        (time_gguf if options.gguf else time_published)(one, options)


if __name__ == "__main__":
    main()
