"""uzaleat serve"""

from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.flags import flag, section
from uzaleat.options import ServeOptions


@click.command(cls=flags.Command)
@flags.trained_model
@section(
    "Server",
    flag("--host", "ADDRESS", f"Where to listen; 0.0.0.0 admits other machines.  [default: {ServeOptions.host}]"),
    flag("--port", int, f"0 takes any that is free.  [default: {ServeOptions.port}]"),
    flag("--api-key", "KEY", "What clients must send. It can be in UZALEAT_API_KEY.", envvar="UZALEAT_API_KEY"),
    flag("--slots", int, "Replies that are written at once.  [default: 8, or as many as fit the memory]"),
)
@flags.compute
@flags.debug
def serve(model: str | None, **options: Any) -> None:
    """Serve a model to OpenAI's clients, and a chat page to a browser.

    Ctrl-C ends it.
    """
    uzaleat.serve(model, monitor=Display(), **options)
