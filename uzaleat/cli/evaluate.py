"""uzaleat eval"""

from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.terminal import show_fields, show_json
from uzaleat.options import DataOptions


@click.command("eval", cls=flags.Command)
@flags.trained_model
@flags.section("Data", flags.DATA, *flags.READING)
@flags.compute
@flags.output
def evaluate(model: str | None, data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score how well a model predicts some data.

    Every token is scored once; in dialogue, only the answers. Bits per byte compares across tokenizers. An encoder is
    scored on masked tokens, or on questions with options.
    """
    reading = flags.take(options, DataOptions)
    with Display() as display:
        result = uzaleat.load(model, monitor=display, **options).evaluate(data, **reading)
    if as_json:
        show_json(result)
        return
    show_fields(
        {
            "Loss": f"{result.loss:.4f}",
            "Perplexity": f"{result.perplexity:,.2f}",
            "Bits per byte": None if result.bits_per_byte is None else f"{result.bits_per_byte:.4f}",
            "Right": f"{result.accuracy:.1%}" if hasattr(result, "accuracy") else None,
            "Tokens": f"{result.tokens:,}",
        }
    )
