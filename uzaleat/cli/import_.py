"""uzaleat import"""

from pathlib import Path
from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.flags import flag, section
from uzaleat.cli.terminal import show_fields, show_json
from uzaleat.options import size_text


@click.command("import", cls=flags.Command)
@click.argument("source", metavar="REPO|DIR|FILE")
@section(
    "Model",
    flags.MODEL_FILE,
    flag("--quantize", "int8", "Hold the matrices in 8 bits: under a third of the size, and faster."),
    flag("--plugin", "FILE", "The Python file that FILE was trained with."),
    flag("--model-so", "FILE", "The library that FILE was trained with."),
)
@flags.output
def import_(source: str, model: str, as_json: bool, **options: Any) -> None:
    """Make a model file from a Hugging Face model.

    Give its name on the hub, or its folder. Given a model file, it merges that file's LoRA, and can quantise it.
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
