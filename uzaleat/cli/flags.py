"""The flags that several commands share. Their ranges are checked where the Python API checks them."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import click

from uzaleat.cli.terminal import complain
from uzaleat.errors import OptionError
from uzaleat.options import DEFAULT_MODEL
from uzaleat.options import flag as flag_named

Decorator = Callable[[Any], Any]


class Flag(click.Option):
    def __init__(self, *args: Any, heading: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


class Command(click.Command):
    """Lists its flags under their headings, and says which flag a stray argument may have been meant for."""

    allow_extra_args = True

    def get_help_option_names(self, ctx: click.Context) -> list[str]:
        return ["-h", "--help"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if (stray := super().parse_args(ctx, args)) and not ctx.resilient_parsing:
            names = [one.opts[0].removeprefix("--") for one in self.params]
            likely = ["model"] * stray[0].endswith(".uleat") + [n for n in names if n in ("data", "prompt")] + ["model"]
            meant = next((f"; did you mean --{name} {shlex.quote(stray[0])}?" for name in likely if name in names), "")
            each = " Each path needs its own --data, or else quote the glob." * meant.startswith(
                "; did you mean --data"
            )
            ctx.fail(f"unexpected argument {stray[0]!r}{meant}{each}")
        return stray

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [one for one in self.get_params(ctx) if isinstance(one, click.Option)]
        for heading, flags in groupby(options, lambda flag: getattr(flag, "heading", "Output")):
            if rows := [row for flag in flags if (row := flag.get_help_record(ctx))]:
                with formatter.section(heading):
                    formatter.write_dl(rows)


_METAVARS = {int: "N", float: "X"}


def section(heading: str, *flags: dict[str, Any]) -> Decorator:
    def decorate(command: Any) -> Any:
        for settings in reversed(flags):
            rest = {key: value for key, value in settings.items() if key != "names"}
            command = click.option(*settings["names"], cls=Flag, heading=heading, **rest)(command)
        return command

    return decorate


def flag(names: str, kind: type | str, help: str, **settings: Any) -> dict[str, Any]:
    """`kind` is int, float, bool, or the word that stands for a text value in the help."""
    if isinstance(kind, str):
        settings["metavar"] = kind
    elif kind is bool:
        settings["is_flag"] = True
    else:
        settings.update(type=kind, metavar=_METAVARS[kind])
    return {"names": names.split(), "help": help, **settings}


def _pairs(ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if wrong := [pair for pair in given if "=" not in pair]:
        raise click.BadParameter(f"expected NAME=VALUE, not {wrong[0]!r}")
    return {name.strip(): value.strip() for name, _, value in (pair.partition("=") for pair in given)}


MODEL_FILE = flag("--model", "FILE", "The model file.", default=DEFAULT_MODEL, show_default=True)
_ANY = "A model file, a GGUF, ollama:NAME, or a Hugging Face folder or OWNER/NAME."
ANY_MODEL = flag("--model", "FILE|NAME", _ANY, default=DEFAULT_MODEL, show_default=True)
ADAPTER = flag("--adapter", "PATH", "A LoRA to lay over it: a PEFT folder or OWNER/NAME, or a GGUF adapter.")
_PLUGIN = (
    flag("--arch", "NAME", "An installed architecture.  [default: gpt]"),
    flag("--plugin", "FILE", "A model of your own, in a .gutr or .py file. FILE.py:CLASS picks one class."),
    flag("--model-so", "FILE", "A model of your own, as a shared library."),
)
_SIZES = (
    flag("--hidden", int, "The width."),
    flag("--layers", int, "The depth."),
    flag("--context", int, "How many tokens the model sees at once."),
    flag("--vocab", int, "How many different tokens there are."),
    flag("--tt-rank", int, "For models that use it: the rank of tensor trains."),
    flag("--proj-rank", int, "For models that use it: the rank of projections."),
    flag("--num-experts", int, "For models that use it: the number of experts."),
    flag("--window-size", int, "For models that use it: the attention window."),
    flag("--update-interval", int, "For models that use it: steps between slow updates."),
    flag(
        "--set settings",
        "NAME=VALUE",
        "A setting of the model, optimiser, objective or callback. Repeatable.",
        multiple=True,
        callback=_pairs,
    ),
)
DATA = flag("--data", "PATH", "A file, folder or glob. Repeatable.", multiple=True, required=True)
READING = (
    flag("--text-key", "KEY", "The field that holds plain text. A dotted path reaches nested ones."),
    flag("--input-key", "KEY", "The field that holds the prompt."),
    flag("--output-key", "KEY", "The field that holds the answer."),
    flag("--prompt-format", "TEXT", "Build the prompt from columns, as in '{title}: {body}'."),
    flag("--answer-format", "TEXT", "Build the answer from columns."),
    flag("--speaker", "NAME", "In an exported chat, whose messages are the answers."),
    flag("--encoding", "NAME", "The files' encoding, if it is not UTF-8."),
    flag("--system", "TEXT", "A system message for each dialogue that has none."),
    flag("--strict", bool, "Fail at a bad record, where it would be skipped."),
)
TEMPLATE = (
    flag("--template", "FILE", "A Jinja chat template in place of the model's, or chatml for ours."),
    flag(
        "--template-set",
        "NAME=VALUE",
        "A variable for the chat template, such as enable_thinking=false. Repeatable.",
        multiple=True,
    ),
)
BATCH = flag("--batch", int, "Rows of --context tokens in each step.")
MEMORY = flag("--memory", "300M|2G", "The most memory that the command takes.  [default: what is free]")
SEED = flag("--seed", int, "The same seed gives the same run.  [default: 0]")
_DEBUG = flag("--debug", bool, "Show the traceback of a failure.", expose_value=False)

architecture = section("Model (what is left out is chosen for you)", *_PLUGIN, *_SIZES)
trial_sizes = section(
    "Model (what is left out is small)", *_SIZES[:-1], {**_SIZES[-1], "help": "A setting. Repeatable."}
)
# Sizes are stored in a model's file. The flags that made it are accepted, and must agree with it.
trained_model = section(
    "Model",
    flag("--model", "FILE|NAME", f"{_ANY}  [default: the one that the pack of --arch ships, else {DEFAULT_MODEL}]"),
    ADAPTER,
    flag("--arch", "NAME", "An installed model that comes trained."),
    flag("--plugin", "FILE", "The Python file that the model was trained with."),
    flag("--model-so", "FILE", "The library that the model was trained with."),
    flag("--tokenizer", "FILE", "For a model file of the C++ uzaLEAT.  [default: its plugin's, else tokenizer.bin]"),
    flag("--context", int, "For an imported or fine-tuned model: read fewer tokens at once, to save memory."),
    *({**one, "hidden": True} for one in _SIZES if one["names"] != ["--context"]),
)
template = section("Chat template", *TEMPLATE)
compute = section(
    "Compute",
    flag("--threads", int, "CPU threads.  [default: the cores that this process may use]"),
    flag("--gpu", bool, "Use the best GPU. With none, warn and use the CPU."),
    flag("--device", int, "Use exactly this Vulkan device, as `uzaleat devices` numbers them."),
    flag("--gpu-memory", "500M|2G", "Take the GPU to have only so much memory.  [default: all that it has]"),
    flag("--precision", "NAME", "Of matrix inputs: fp32, half, or to train a LoRA int8.  [default: auto]"),
)
SAMPLES = (
    flag("--max-tokens", int, "The most tokens to write."),
    flag("--temperature", float, "Higher is wilder; 0 always takes the likeliest token.  [default: 0.8]"),
    flag("--top-p", float, "Draw from the likeliest tokens that make up this share.  [default: 0.9]"),
)
sampling = section(
    "Sampling (a model's own defaults come first; `info` shows them)",
    *SAMPLES,
    flag("--top-k", int, "Draw from this many of the likeliest tokens."),
    flag("--min-p", float, "Draw from the tokens that are at least this share as likely as the best."),
    flag("--typical-p", float, "Draw from the tokens of most usual surprise that make up this share."),
    flag("--mirostat-tau", float, "Steer the mean surprise to this many bits.  [default with --mirostat-rate: 3]"),
    flag("--mirostat-rate", float, "How fast Mirostat steers.  [default with --mirostat-tau: 0.1]"),
    flag("--repetition-penalty", float, "Above 1, shrink the logit of each token in the prompt or the reply so far."),
    flag("--presence-penalty", float, "Taken from the logit of each token that has been written."),
    flag("--frequency-penalty", float, "Likewise, for each time that it has been written."),
    flag("--cfg-scale", float, "Guidance: above 1, follow the prompt more closely.  [default: 1, which is off]"),
    flag("--negative-prompt", "TEXT", "What guidance steers away from.  [default: the start of a text]"),
    flag("--stop", "TEXT", "End before this text. Repeatable.", multiple=True),
    flag("--seed", int, "The same seed gives the same text.  [default: a fresh one, which is printed]"),
)
output = section("Output", flag("--json as_json", bool, "Print the result as one JSON object."), _DEBUG)
debug = section("Output", _DEBUG)


def take(options: dict[str, Any], group: type) -> dict[str, Any]:
    """Moves out of `options` those that are fields of `group`."""
    return {name: options.pop(name) for name in vars(group()) if name in options}


def check_text_or_file(texts: Sequence[str], data: Sequence[str], for_file: Mapping[str, Any], verb: str) -> None:
    """For a command that takes either. `for_file` are the options that only --data has a use for."""
    if bool(texts) == bool(data):
        raise OptionError(f"give a text to {verb}, or --data with a file of them" + ", and not both" * bool(data))
    if texts and (unused := [name for name, value in for_file.items() if value]):
        raise OptionError(f"{flag_named(unused[0])} is for a whole file; give --data in place of the text")
    for name in filter(os.path.isfile, texts[:1]):
        complain("warning", f"{name} is taken as the text itself; for the texts in that file, give --data {name}")
