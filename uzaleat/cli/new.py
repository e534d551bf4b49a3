"""uzaleat new"""

import click

from uzaleat.cli import flags
from uzaleat.cli.terminal import show


@click.command(cls=flags.Command)
@click.argument("name")
@flags.section(
    "Pack",
    flags.flag("--kind", "KIND", "What it adds, such as an op or a command.", default="model", show_default=True),
    flags.flag("--lang", "cpp|python|gutr", "A model's language. A model needs it."),
    flags.flag("--five-functions", bool, "A model that does its own learning, in place of a forward pass."),
)
@flags.debug
def new(name: str, kind: str, lang: str | None, five_functions: bool) -> None:
    """Start a pack of your own, in ./NAME."""
    from uzaleat.authoring.scaffold import planned, scaffold

    folder, pack = scaffold(name, lang, five_functions, kind=kind), planned(name, kind, lang, five_functions)
    notes = ", with a text file notes.txt" * pack.needs_notes
    show(f"Made ./{folder}. Its {kind} {pack.entry} is in {folder / pack.source}. Next{notes}:\n")
    for command in pack.commands(f"./{folder}"):
        show(f"    {command}")
