"""uzaleat report"""

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.flags import flag, section
from uzaleat.cli.terminal import show
from uzaleat.options import DEFAULT_MODEL, DEFAULT_REPORT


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
