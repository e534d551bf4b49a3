"""uzaleat info"""

from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.terminal import held_out_text, show, show_fields, show_json
from uzaleat.options import clock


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
            "Held out": last and held_out_text(last["loss"], last["bits_per_byte"], last.get("accuracy")),
        }
    )


def _weights(facts: dict[str, Any]) -> str | None:
    if not facts["has_weights"]:
        return "none, since the plugin's model_save wrote nothing"
    extras = [f"LoRA of rank {facts['lora']}"] * bool(facts["lora"]) + ["a scorer of options"] * facts["has_scorer"]
    return ", with ".join([facts["weights"], *extras]) if facts["weights"] else None


@click.command(cls=flags.Command)
@flags.section("Model", flags.MODEL_FILE)
@flags.output
def info(model: str, as_json: bool) -> None:
    """Show a model's architecture and history."""
    facts = uzaleat.load(model).info()
    if as_json:
        show_json(facts)
        return
    show_fields(
        {
            "Architecture": facts["arch"] + (f" (from {facts['pack']})" if facts["pack"] else ""),
            "Parameters": f"{facts['parameters']:,}" if facts["parameters"] else None,
            "Weights": _weights(facts),
            "Started from": facts["from"],
            "Sizes": ", ".join(f"{name} {facts['sizes'][name]}" for name in ("hidden", "layers", "context", "vocab")),
            "Settings": ", ".join(f"{name} {value}" for name, value in facts["settings"].items()) or None,
            "Learned from": "choices" if facts["has_scorer"] else "dialogue" if facts["dialogue"] else "plain text",
            "System": facts["system"],
            "To resume": ", ".join(facts["needs"]) or None,
            "Steps": f"{facts['step']:,}",
        }
    )
    for number, run in enumerate(facts["runs"], 1):
        _show_run(number, run)
