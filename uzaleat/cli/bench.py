"""uzaleat bench"""

from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.terminal import show_fields, show_json


@click.command(cls=flags.Command)
@flags.architecture
@flags.section(
    "Timing",
    flags.flag("--seconds", float, "How long to measure.  [default: 5]"),
    flags.BATCH,
    flags.SEED,
    flags.MEMORY,
)
@flags.compute
@flags.output
def bench(as_json: bool, **options: Any) -> None:
    """Time training steps on random tokens."""
    result = uzaleat.bench(monitor=Display(), **options)
    if as_json:
        show_json(result)
        return
    show_fields(
        {
            "Speed": f"{result.tokens_per_s:,.0f} tokens/s, in the median of {result.steps:,} steps",
            "Parameters": result.parameters and f"{result.parameters:,}",
            "Peak memory": f"{result.peak_mb:,.0f} MiB",
            "Device": result.device,
        }
    )
