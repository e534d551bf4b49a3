"""uzaleat tokens"""

import click

import uzaleat


@click.command()
@click.argument("text")
@click.option("--model", metavar="FILE", default="model.uleat", show_default=True, help="The model file.")
def tokens(text: str, model: str) -> None:
    """Print the tokens that a model reads for TEXT: on each line an id, and what it spells.

    A control token spells nothing, and one that holds only part of a character spells U+FFFD.
    """
    with uzaleat.load(model) as loaded:
        for token in loaded.encode(text):
            click.echo(f"{token:>6}  {loaded.decode([token])!r}")  # repr spells out control characters
