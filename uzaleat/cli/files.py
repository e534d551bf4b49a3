"""The commands that convert or describe files: import, export, data, info and report."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.flags import flag, section
from uzaleat.cli.terminal import complain, held_out_text, show, show_fields, show_json
from uzaleat.errors import OptionError
from uzaleat.options import DEFAULT_MODEL, DEFAULT_REPORT, DataOptions, clock, size_text

if TYPE_CHECKING:
    from uzaleat.data import Report


@click.command("import", cls=flags.Command)
@click.argument("source", metavar="REPO|DIR|FILE")
@section(
    "Model",
    flags.MODEL_FILE,
    {**flags.ADAPTER, "help": "A LoRA to keep in the file, unmerged: a PEFT folder or OWNER/NAME, or a GGUF adapter."},
    flag("--quantize", "KIND", "Hold the matrices in fewer bits: int8, q8_0, q6_k, q5_k_m, q4_k_m or q4_0."),
    flag("--context", int, "For a model with LongRoPE, such as Phi-4-mini: more than its first 4,096 tokens."),
    flag("--plugin", "FILE", "The Python file that FILE was trained with."),
    flag("--model-so", "FILE", "The library that FILE was trained with."),
)
@flags.template
@flags.output
def import_(source: str, model: str, as_json: bool, **options: Any) -> None:
    """Make a model file from a Hugging Face model or a GGUF.

    Give its name on the hub, its folder or file, or ollama:NAME.
    Given a model file, it merges that file's LoRA, and can quantise it.
    """
    with Display() as display:
        uzaleat.import_model(source, model=model, monitor=display, **options)
    facts, size = uzaleat.load(model).info(), Path(model).stat().st_size
    if as_json:
        show_json({"arch": facts["arch"], "parameters": facts["parameters"], "bytes": size})
        return
    show_fields(
        {"Saved": f"{model} ({size_text(size)})", "Model": f"{facts['arch']}, {facts['parameters']:,} parameters"}
    )


@click.command(cls=flags.Command)
@section(
    "Model",
    flags.ANY_MODEL,
    flags.ADAPTER,
    flag("--plugin", "FILE", "The Python file that it was trained with."),
    flag("--model-so", "FILE", "The library that it was trained with."),
)
@section(
    "Export",
    flag(
        "--format",
        "NAME",
        "hf, gguf, ollama; for a LoRA alone peft, gguf-lora; for RWKV-7 pth, rwkv-state, ai00-state; or a pack's.",
        required=True,
    ),
    flag("--out", "PATH", "Where to write it.", required=True),
    flag("--dtype", "TYPE", "float32, bfloat16 or float16.  [default: what the model came in]"),
    flag(
        "--quantize",
        "KIND",
        "For gguf and ollama: q8_0 (or int8), q6_k, q5_k_m, q4_k_m or q4_0.  [default: as the model is]",
    ),
)
@flags.template
@flags.debug
def export(model: str, format: str, out: str, quantize: str | None, dtype: str | None, **code: Any) -> None:
    """Write a model for transformers, llama.cpp or another program.

    Its tokenizer and chat template go along, and its LoRA is merged. peft and gguf-lora write the LoRA alone.
    """
    with Display() as display:
        uzaleat.load(model, monitor=display, **code).export(out, format=format, quantize=quantize, dtype=dtype)
    show_fields({"Saved": out})


@click.command(cls=flags.Command)
@click.argument("paths", metavar="PATH...", nargs=-1)
@section(
    "Data",
    {**flags.DATA, "required": False, "hidden": True},
    *flags.READING,
    flag("--dump", bool, "Print every record as a line of JSON."),
)
@section(
    "As a model reads it",
    flag("--from from_", "FILE|NAME", "Any model, named as for `train`. Only its tokenizer is read."),
    flag("--context", int, "Cut long records as training with this context does."),
    *flags.TEMPLATE,
    flag("--tokens", bool, "Print every training sequence as a line of JSON, with its ids and which are scored."),
)
@flags.output
def data(
    paths: tuple[str, ...], data: tuple[str, ...], dump: bool, tokens: bool, as_json: bool, **options: Any
) -> None:
    """Show how files are read, with a sample.

    With --from, show them as that model reads them: in its chat template, with what is scored and what would be cut.
    """
    if dump + tokens + as_json > 1:
        raise OptionError("--dump, --tokens and --json exclude each other; give one")
    reading = flags.take(options, DataOptions)
    if not tokens and all(value in (None, ()) for value in options.values()):
        with Display() as display:
            records = uzaleat.Records(paths + data, monitor=display, **reading)
        _show_records(records, dump, as_json)
        return
    if dump:
        raise OptionError("--dump prints the records, which depend on no model; for a model's ids, give --tokens")
    with Display() as display:
        sequences = uzaleat.Sequences(paths + data, monitor=display, **reading, **options)
    if tokens:
        for sequence in sequences:
            show_json(sequence)
    elif as_json:
        show_json(_counts(sequences.report) | sequences.summary())
    else:
        show("\n".join(sequences.lines()))


def _counts(report: "Report") -> dict[str, Any]:
    records, skipped = report.totals
    return {"records": records, "skipped": skipped, "files": list(map(asdict, report.files))}


def _show_records(records: "uzaleat.Records", dump: bool, as_json: bool) -> None:
    for record in records:
        if dump:  # as UTF-8, whatever the terminal is; a terminal gets escapes
            sys.stdout.buffer.write(json.dumps(record, ensure_ascii=sys.stdout.isatty()).encode() + b"\n")
    for note in records.report.notes():
        complain("warning", note)
    if as_json:
        show_json(_counts(records.report))
    elif not dump:
        show("\n".join(records.report.lines()))


def _show_run(number: int, run: dict[str, Any]) -> None:
    last = run["best"] or (run["validations"][-1] if run["validations"] else None)
    show()
    show_fields(
        {
            f"Run {number}": f"stopped early: {run['stopped']}"
            if run["stopped"]
            else "finished"
            if run["finished"]
            else "unfinished",
            "Command": run["command"],
            "Length": f"{run['step']:,} steps, {run['tokens']:,} tokens, {run['epochs']:.1f} epochs",
            "Time": f"{clock(run['seconds'])} on {run['device']}",
            "Loss": " > ".join(f"{point['loss']:.3f}" for point in run["losses"][::-1][::40][::-1]) or None,
            "Weights": run["best"] and f"the best, from step {run['best']['step']:,}",
            "Held out": last and held_out_text(last["loss"], *map(last.get, ("bits_per_byte", "accuracy", "metrics"))),
        }
    )


# The first that holds.
_LEARNED_FROM = {"labels": "labelled texts", "embeds": "matching pairs", "has_scorer": "choices"}
_LEARNED_FROM["dialogue"] = "dialogue"
SHOWN_LABELS = 10


def _labels(labels: list[str]) -> str:
    return f"{len(labels):,}: {', '.join(labels[:SHOWN_LABELS])}" + ", ..." * (len(labels) > SHOWN_LABELS)


def _lora(facts: dict[str, Any]) -> str:
    unusual = [f"alpha {facts['lora_alpha']:g}"] * (facts["lora_alpha"] != facts["lora"])
    unusual += [f"dropout {facts['lora_dropout']:g}"] * bool(facts["lora_dropout"])
    unusual += [f"on {','.join(facts['lora_targets'])}"] * bool(facts["lora_targets"])
    return f"LoRA of rank {facts['lora']}" + f" ({', '.join(unusual)})" * bool(unusual)


def _weights(facts: dict[str, Any]) -> str | None:
    if not facts["has_weights"]:
        return "none, since the plugin's model_save wrote nothing"
    extras = [_lora(facts)] if facts["lora"] else []
    extras += ["a tuned first state"] * facts["has_state"] + ["a scorer of options"] * facts["has_scorer"]
    return ", with ".join([facts["weights"], *extras]) if facts["weights"] else None


@click.command(cls=flags.Command)
@section("Model", flags.ANY_MODEL)
@flags.output
def info(model: str, as_json: bool) -> None:
    """Show a model's architecture and history."""
    with Display() as display:
        facts = uzaleat.load(model, monitor=display).info()
    if as_json:
        show_json(facts)
        return
    show_fields(
        {
            "Architecture": facts["arch"] + (f" (from {facts['pack']})" if facts["pack"] else ""),
            "Parameters": f"{facts['parameters']:,}" if facts["parameters"] else None,
            "Weights": _weights(facts),
            "Exports as": facts["dtype"] if facts["dtype"] != "float32" and not facts["labels"] else None,
            "Started from": facts["from"],
            "Sizes": ", ".join(f"{name} {facts['sizes'][name]}" for name in ("hidden", "layers", "context", "vocab")),
            "Settings": ", ".join(f"{name} {value}" for name, value in facts["settings"].items()) or None,
            "Learned from": next((what for fact, what in _LEARNED_FROM.items() if facts[fact]), "plain text"),
            "Labels": facts["labels"] and _labels(facts["labels"]),
            "Head": None if facts["has_head"] or facts["labels"] else "none; it gives embeddings and hidden states",
            "Pooling": facts["pooling"] and ", ".join([*facts["pooling"]["modes"], *facts["pooling"]["steps"]]),
            "Sampling": ", ".join(f"{name} {value:g}" for name, value in facts["sampling"].items()) or None,
            "System": facts["system"],
            "Template": ", ".join(f"{name}={json.dumps(x)}" for name, x in facts["template_variables"].items()) or None,
            "To resume": ", ".join(facts["needs"]) or None,
            "Steps": f"{facts['step']:,}",
        }
    )
    for number, run in enumerate(facts["runs"], 1):
        _show_run(number, run)


@click.command(cls=flags.Command)
@section(
    "Report",
    flag("--model models", "FILE", f"A model file. Several are compared.  [default: {DEFAULT_MODEL}]", multiple=True),
    flag("--out", "PATH", "The page to write.", default=DEFAULT_REPORT, show_default=True),
)
@flags.debug
def report(models: tuple[str, ...], out: str) -> None:
    """Write one HTML page about how a model was trained."""
    show(str(uzaleat.report(models or DEFAULT_MODEL, out=out)))
