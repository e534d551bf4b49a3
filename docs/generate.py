"""Writes what follows from the code: pages, the chart and the C++ wrappers. `make docs` runs it, and a test too."""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from docs.chart import speed_chart
from uzaleat.cli import program
from uzaleat.graph import FUNCTIONS

HEADER, HEADER_MARKER = "../sdk/include/uzaleat.hpp", "// `make docs` writes this list.\n"
OPS_INTRODUCTION = """\
# Tensor functions

`make docs` writes this page from the op table. Every function has a gradient, and runs on every backend.

Operands broadcast as in NumPy. The first axis of an activation is its tokens, and only the functions under
Sequences look along it. All arithmetic is fp32; comparisons give 1 or 0. An elementwise function that is given plain
numbers returns a plain number. A tensor can have 6 axes and 2,147,483,647 elements.

In Python they are in `uzaleat.ops`, and `nil`, `true` and `false` are `None`, `True` and `False`.
There, `==` and `!=` give tensors too, and a tensor in an `if`, or on either side of `in`, is an error.

| In Python, a tensor has | Such as |
|---|---|
| NumPy's indices, but for steps backwards | `x[..., :4]`, `x[:, None]`, `x[..., ::2]` |
| Shapes | `x.reshape(-1, 4, 8)` or `view`, `transpose`, `T` or `mT` for the last two axes, `unsqueeze`, `squeeze`, \
`flatten`, `broadcast_to`, `ndim`, and `split`, which counts parts as NumPy's does |
| Reductions, which take `dim` and `keepdim` too | `sum`, `mean`, `max` and `min`, which with no axis take \
everything, as in NumPy; `argmax`, `cumsum` and `logsumexp`, which take the last |
| Elementwise methods | `abs`, `sign`, `round`, `floor`, `clamp`, `square`, `sqrt`, `rsqrt`, `pow`, `exp`, `log`, \
`sin`, `cos`, `tanh`, `sigmoid`, `relu`, `softmax`, `log_softmax`, and `detach` for `stop_gradient` |

fp32 holds whole numbers up to 16,777,216. Yet a hash of ids such as `(ids * 31337 + shift(ids)) % n` is exact at any
size, also with `xor` in place of `+`, and can index an `embedding`. Where arithmetic on ids or positions can pass that
limit with no `%` after it, `to_int`, `floor` and the comparisons refuse the result when a new model is traced. A
`scan`'s state holds real numbers, so a rolling hash is `(to_int(state) * 31337 + id) % n`.
"""
OPS_SECTIONS = {
    "creation": "Weights and constants",
    "matmul": "Layers",
    "experts": "Layers",
    "indexing": "Layers",
    "norms": "Layers",
    "dropout": "Layers",
    "loss": "Layers",
    "attention": "Sequences",
    "sequence": "Sequences",
    "scan": "Sequences",
    "convolution": "Sequences",
    "linear_attention": "Sequences",
    "wkv7": "Sequences",
    "training": "Training",
    "views": "Shapes",
    "reductions": "Reductions",
    "cumsum": "Reductions",
    "selection": "Reductions",
    "activations": "Activations",
    "elementwise": "Elementwise",
    "integers": "Elementwise",
}
COMMANDS_INTRODUCTION = """\
# Commands

`make docs` writes this page from `--help`. `uzaleat` and `uzaLEAT` are the same program, and `--train` and `--chat`,
anywhere among the flags, mean those commands.

Results go to standard output; progress and warnings go to standard error.

| Exit status | Meaning |
|---|---|
| 0 | Success |
| 1 | A failure, explained in a few lines; `--debug` shows the traceback |
| 2 | Wrong usage |
| 129, 130, 143 | Stopped by SIGHUP, Ctrl-C or SIGTERM; training first saves, if its step ends in time |

| Command | Fields with `--json` |
|---|---|
| `train` | `steps`, `tokens`, `loss`, `val_loss`, `val_bits_per_byte`, `tokens_per_s`, `seconds`, `parameters`, \
`device`, `gpu_calls`, `cpu_fallbacks`, `ranks`, `bytes_sent`, `command` |
| `generate` | `text` and `token_ids` (the continuation only), \
`prompt_tokens_per_s`, `tokens_per_s`, `seed`, `stopped` |
| `eval` | `loss`, `perplexity`, `bits_per_byte`, `tokens` |
| `data` | `records`, `skipped`, `files` |
| `info` | `arch`, `pack`, `parameters`, `has_weights`, `step`, `sizes`, `settings`, `dialogue`, `runs` |
| `devices` | `cpu`, `gpus`, `vulkan_problem` |
| `plugins` | `models`, `ops` and a list for each other kind, whose entries have `name`, `pack` and `version` |
| `check` | `ok`, `findings`, `hooks`, `missing`, `weights` |
| `bench` | `tokens_per_s`, `parameters`, `peak_mb`, `steps`, `device`, and `profile` or `shaders` if asked for |

`tokens_per_s` counts only the time spent inside training or decoding steps.
"""


def _call(name: str, function: Callable[..., Any]) -> str:
    def spelled(parameter: inspect.Parameter) -> str:
        if parameter.default is parameter.empty:
            return parameter.name
        return f"{parameter.name} = {'nil' if parameter.default is None else str(parameter.default).lower()}"

    return f"{name}({', '.join(map(spelled, inspect.signature(function).parameters.values()))})"


def ops_page() -> str:
    rows: dict[str, list[str]] = {title: [] for title in OPS_SECTIONS.values()}
    for name, function in sorted(FUNCTIONS.items()):
        text = " ".join((function.__doc__ or "").split())
        rows[OPS_SECTIONS[function.__module__.rpartition(".")[2]]].append(f"| `{_call(name, function)}` | {text} |\n")
    tables = (f"\n## {title}\n\n| Function | Gives |\n|---|---|\n{''.join(lines)}" for title, lines in rows.items())
    return OPS_INTRODUCTION + "".join(tables)


def commands_page() -> str:
    def help_of(name: str, command: click.Command) -> str:
        return command.get_help(click.Context(command, info_name=f"uzaleat {name}", terminal_width=110))

    sections = (f"\n## {name}\n\n```text\n{help_of(name, one)}\n```\n" for name, one in program.commands.items())
    return COMMANDS_INTRODUCTION + "".join(sections)


def header() -> str:
    """uzaleat.hpp, with a wrapper for each function that it does not define by hand."""
    before, marker, rest = (Path(__file__).parent / HEADER).read_text("utf-8").partition(HEADER_MARKER)
    after = rest[rest.index("#undef") :]
    by_hand = [*re.findall(r"^(?:inline|template) [^(]*\b(\w+)\(", after, re.MULTILINE), "xor"]  # an operator there
    wrappers = " ".join(f"UZALEAT_OP({name})" for name in sorted(FUNCTIONS.keys() - by_hand))
    return f"{before}{marker}{textwrap.fill(wrappers, 120)}\n{after}"


PAGES = {"ops.md": ops_page, "commands.md": commands_page, "speed.svg": speed_chart, HEADER: header}

if __name__ == "__main__":
    for filename, page in PAGES.items():
        (Path(__file__).parent / filename).write_text(page(), "utf-8")
