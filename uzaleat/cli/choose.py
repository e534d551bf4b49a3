"""uzaleat choose"""

from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.flags import flag, section
from uzaleat.cli.terminal import show, show_json


@click.command(cls=flags.Command)
@flags.trained_model
@section(
    "Question",
    flag("--prompt", "TEXT", "The question.", required=True),
    flag("--option choices", "TEXT", "One of the answers. Give two or more.", multiple=True, required=True),
)
@flags.compute
@flags.output
def choose(model: str | None, prompt: str, choices: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Print a probability for each of some options.

    A decoder goes by how likely it is to write each. An encoder reads them all at once, with the scorer that it was
    trained to have.
    """
    probabilities = uzaleat.load(model, monitor=Display(), **options).choose(prompt, choices)
    if as_json:
        show_json({"probabilities": probabilities})
        return
    for probability, option in zip(probabilities, choices, strict=True):
        show(f"{probability:6.1%}  {option}")
