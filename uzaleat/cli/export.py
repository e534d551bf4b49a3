"""uzaleat export"""

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.flags import flag, section
from uzaleat.cli.terminal import show_fields


@click.command(cls=flags.Command)
@section(
    "Model",
    flags.MODEL_FILE,
    flag("--plugin", "FILE", "The Python file that it was trained with."),
    flag("--model-so", "FILE", "The library that it was trained with."),
)
@section(
    "Export",
    flag("--format", "NAME", "hf for transformers, gguf for llama.cpp, or a pack's exporter.", required=True),
    flag("--out", "PATH", "Where to write it.", required=True),
    flag("--quantize", "KIND", "For gguf, int8: Q8_0 in place of fp32."),
)
@flags.debug
def export(model: str, format: str, out: str, quantize: str | None, **code: str | None) -> None:
    """Write a model for transformers, llama.cpp or another program.

    Its tokenizer and chat template go along, and its LoRA is merged.
    """
    with Display() as display:
        uzaleat.load(model, monitor=display, **code).export(out, format=format, quantize=quantize)
    show_fields({"Saved": out})
