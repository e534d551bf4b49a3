"""uzaleat new"""

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.terminal import show


@click.command(cls=flags.Command)
@click.argument("name")
@flags.section(
    "Pack",
    flags.flag("--lang", "cpp|python|gutr", "The model's language.", required=True),
    flags.flag("--five-functions", bool, "A model that does its own learning, in place of a forward pass."),
)
@flags.debug
def new(name: str, lang: str, five_functions: bool) -> None:
    """Start a model pack of your own, in ./NAME."""
    folder = uzaleat.scaffold(name, lang, five_functions)
    show(f"Made ./{folder}. Its model is {next(folder.glob('src/*/model.*'))}. Next:\n")
    show(f"    pip install ./{folder}")
    show(f"    uzaleat check {name}")
    show(f"    uzaleat train --arch {name} --data FILE --model {name}.uleat")
    show(f"    uzaleat chat --model {name}.uleat")
