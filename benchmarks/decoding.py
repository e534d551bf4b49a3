"""Decoding, and reading a prompt, beside llama.cpp's llama-bench, which should be compiled for this CPU.

Our times include choosing each token, which llama-bench does not do.
"""

import os
import shutil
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


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--llama-bench", default=os.environ.get("LLAMA_BENCH") or shutil.which("llama-bench"))
    parser.add_argument("--models", nargs="+", default=["GPT-2", "SmolLM2-135M"], choices=["GPT-2", "SmolLM2-135M"])
    options = parser.parse_args()
    print_method(options)
    if not options.llama_bench:
        print("No llama-bench is on PATH or in LLAMA_BENCH, so there is no peer.")
    print_heading("Tokens/s", "uzaLEAT", *["llama.cpp", "Ratio"] * bool(options.llama_bench))
    for name in options.models:
        by_form = {}
        for form in FORMS:
            with uzaleat.load(model_file(name, form), threads=options.threads) as model:
                sides = [partial(ours, model)]
                if options.llama_bench:
                    sides.append(partial(theirs, options.llama_bench, gguf_file(name, form), options.threads))
                by_form[form] = in_turns(sides, options.rounds)
            print_figures(f"{name}, decoding in {form}", [side["decoding"] for side in by_form[form]])
        best = [max(form["prompt"] for form in side) for side in zip(*by_form.values(), strict=True)]
        print_figures(f"{name}, reading a prompt", best)


if __name__ == "__main__":
    main()
