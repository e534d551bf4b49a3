"""uzaleat train"""

import shlex
import shutil
import sys
import time
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.flags import flag, section
from uzaleat.cli.terminal import held_out_text, show, show_fields, show_json, show_table, tell
from uzaleat.errors import Dismissed, Interrupted
from uzaleat.options import DEFAULT_MODEL, clock, counted, size_text

if TYPE_CHECKING:
    from uzaleat.modelfile.run import Comparison

BEGAN = time.monotonic()  # --time covers the whole command
REPLY_WIDTH = 100
SWITCHES = "gpu", "strict", "cluster", "keep-samples", "state-tuning"


@click.command(cls=flags.Command)
@section(
    "Data",
    {**flags.DATA, "required": False, "help": "A file, folder or glob. Repeatable; PATH:0.25 gives it that share."},
    flag("--holdout", "PATH", "Data to validate on.  [default: a share of --data]"),
    flag("--tokenizer", "FILE", "A tokenizer.json or .bin: loaded if it exists, else trained and written there."),
    *flags.READING,
    flag("--shuffle-buffer", int, "How many pieces of data are packed at a time.  [default: 10000]"),
)
@flags.template
@section(
    "Length (give one; by default, 3 minutes at most)",
    flag("--time", "90s|10m|8h", "How long the whole command takes. The model is sized to suit."),
    flag("--steps", int, "Optimiser steps."),
    flag("--epochs", float, "Passes over the data."),
)
@section(
    "Fine-tuning (by default, until the data is learned, and 10 minutes at most)",
    flag(
        "--from from_",
        "FILE|NAME",
        "Start from a model file, a GGUF, ollama:NAME, an installed model, or a Hugging Face name or folder.",
    ),
    {**flags.ADAPTER, "help": "Freeze those weights, and go on training this LoRA: a PEFT folder or a GGUF adapter."},
    flag("--lora", int, "Freeze those weights, and learn a change of this rank, such as 8. It needs far less memory."),
    flag("--lora-alpha", float, "Scale that change by this over the rank, as PEFT does.  [default: the rank]"),
    flag(
        "--lora-targets",
        "NAMES",
        "The matrices that get it, as in q_proj,v_proj or all-linear.  [default: all but the embeddings and the head]",
        multiple=True,
    ),
    flag("--lora-dropout", float, "The share of a LoRA's inputs that training drops.  [default: 0]"),
    flag(
        "--replay",
        float,
        "The share of each step that repeats the model's own general replies, so that it forgets less; 0 for none.  "
        "[default: up to 0.25 on dialogue]",
    ),
    flag("--state-tuning", bool, "Freeze those weights, and learn only the first state of each recurrent layer."),
    flag(
        "--freeze",
        "PATTERN",
        "Hold still the weights whose names match, as in 'layers.0.*'. Repeatable.",
        multiple=True,
    ),
)
@flags.architecture
@section(
    "Training",
    flag("--model", "FILE", f"The model file. If it exists, training goes on from it.  [default: {DEFAULT_MODEL}]"),
    flag("--continue-from", "FILE", "Go on from this model file, as if a new --model held a copy of it."),
    flag("--config", "FILE", "A TOML file of these flags. Those that you type overrule it."),
    flag("--write-config", "FILE", "Write every choice of this run there, for --config. Try it with --dry-run."),
    flags.BATCH,
    flags.SEED,
    flag("--sample-every", int, "Steps between samples; 0 for none.  [default: three in a run]"),
    flag("--save-every", "30s|5m", "Time between checkpoints.  [default: 5m]"),
    flags.MEMORY,
    flag("--dry-run", bool, "Print the parameters, peak memory and expected time, and train nothing."),
)
@section(
    "Learning",
    flag("--lr", float, "The learning rate at its highest."),
    flag(
        "--schedule", "NAME", "How it falls: constant, linear, cosine, or wsd, which holds it for 40%.  [default: wsd]"
    ),
    flag("--warmup", float, "The steps over which it rises first or, below 1, that share of the run."),
    flag("--weight-decay", float, "The optimiser's weight decay."),
    flag("--clip", float, "The largest norm of the gradient; 0 for no clipping.  [default: 1]"),
    flag("--optimizer", "NAME", "An installed optimiser; --set reaches its settings.  [default: adamw]"),
    flag("--objective", "NAME", "What it learns: next, dpo, kto, classify, embed or a pack's.  [default: by the data]"),
)
@section(
    "Following the run",
    flag("--eval-every", int, "Steps between validations; 0 for only the last.  [default: up to ten in a run]"),
    flag("--patience", int, "Early stopping: end after so many validations without a new lowest loss."),
    flag("--log", "FILE", "Append a line of JSON for each step: its loss, learning rate and gradient norm."),
    flag("--callback", "NAME", "An installed callback. Repeatable.", multiple=True),
    *(flag(f"--no-{name}", bool, "Overrule the --config.", hidden=True) for name in SWITCHES),
)
@section(
    "Several machines (start it with mpiexec -n N)",
    flag("--cluster", bool, "Share each batch among the ranks. Rank 0 has the data and the model file."),
    flag("--sync-every", int, "For a slow network: average the weights only every so many steps.  [default: 1]"),
)
@section(
    "Samples",
    *flags.SAMPLES,
    flag("--keep-samples", bool, "Store them in the model file, for the report. They show pieces of the data."),
)
@flags.compute
@flags.output
def train(data: tuple[str, ...], as_json: bool, dry_run: bool, **options: Any) -> None:
    """Train a model on your files, or resume.

    Ctrl-C saves, and the same command goes on from there.
    """
    options = {name: value for name, value in options.items() if value is not False and value not in (None, (), {})}
    options = {name.removeprefix("no_"): False if name.startswith("no_") else value for name, value in options.items()}
    if not data and "config" not in options:
        raise click.UsageError("Missing option '--data'.", click.get_current_context())
    if dry_run:
        _show_forecast(data, as_json, options)
        return
    try:
        with Display() as display:
            result = uzaleat.train(data, monitor=display, began=BEGAN, **options)
    except Interrupted as stop:
        if stop.saved:
            tell(f"Stopped, and saved to {stop.saved}. The same command resumes.")
        raise
    except Dismissed:
        return
    if result.rank:
        return
    if as_json:
        show_json(result)
        return
    _show_comparison(result.comparison)
    steps = counted(result.steps, "step")
    show_fields(
        {
            "Saved": result.model,
            "Trained": f"{steps} in {clock(result.seconds)}, at {result.tokens_per_s:,.0f} tokens/s",
            "Loss": f"{result.loss:.3f}",
            "Held out": held_out_text(
                result.val_loss, result.val_bits_per_byte, result.val_accuracy, result.val_metrics
            ),
            "Cluster": f"{result.ranks} ranks; rank 0 sent {size_text(result.bytes_sent)}"
            if result.ranks > 1
            else None,
            "Verdict": result.verdict,
            "Repeat": result.command,
            "Next": _next_command(result.objective, result.model, result.command),
        }
    )


def _show_comparison(comparison: "Comparison | None") -> None:
    from uzaleat.training.table import TITLES, rows_of

    def line(text: str | None) -> str | None:
        return None if text is None else _cut(" ".join(text.split()))

    for reply in comparison.replies if comparison else ():
        texts = {TITLES[reply.kind]: reply.prompt, "  Wanted": reply.wanted, "  Before": reply.before}
        show_fields({f"{name:8}": line(text) for name, text in (texts | {"  After": reply.after}).items()})
    if rows := rows_of(comparison):
        show()
        show_table([("", "Before", "After"), *rows])
        show()


def _cut(text: str) -> str:
    return text if len(text) <= REPLY_WIDTH else text[: REPLY_WIDTH - 3] + "..."


def _show_forecast(data: tuple[str, ...], as_json: bool, options: dict[str, Any]) -> None:
    with Display() as display:
        result = uzaleat.forecast(data, monitor=display, began=BEGAN, **options)
    if as_json:
        show_json(result)
        return
    pace = f"{counted(result.steps, 'step')} at {result.tokens_per_s:,.0f} tokens/s"
    reading = clock(max(result.disk_seconds, 1))
    disk = f"{result.streamed_mb:,.0f} MiB of weights; reading them takes up to {reading} meanwhile"
    show_fields(
        {
            "Parameters": result.parameters and f"{result.parameters:,}",
            "Peak memory": f"{result.peak_mb:,.0f} MiB",
            "On the GPU": result.gpu_mb and f"{result.gpu_mb:,.0f} MiB",
            "Expected time": "at most " * result.open_ended + f"{clock(result.seconds)}, for {pace}",
            "From the disk": disk if result.streamed_mb else None,
        }
    )


def _next_command(objective: str, path: str, repeat: str) -> str | None:
    from uzaleat.components import Component
    from uzaleat.objectives import Objective

    words = Component("objective", objective).entry().load_class(Objective).next_command
    model = ["--model", path] * (path != DEFAULT_MODEL)
    return shlex.join([_as_typed(), *words, *model, *_code_flags(repeat)]) if words else None


def _as_typed() -> str:
    """The program, as it can be called from this shell."""
    return "uzaleat" if shutil.which("uzaleat") and not sys.argv[0].startswith(".") else sys.argv[0]


def _code_flags(repeat: str) -> list[str]:
    """The model file holds GUTR, but other code must be named again."""
    pairs = (pair for pair in pairwise(shlex.split(repeat)) if pair[0] in ("--plugin", "--model-so"))
    return [word for pair in pairs if not pair[1].endswith(".gutr") for word in pair]
