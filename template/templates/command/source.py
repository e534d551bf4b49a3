"""uzaLEAT imports this module only when the command is run."""

import click
import numpy as np
import uzaleat


@click.command()
@click.argument("text")
@click.option("--model", metavar="FILE", default="model.uleat", show_default=True, help="The model file.")
@click.option("--top", type=click.IntRange(min=1), default=5, show_default=True, help="How many tokens to print.")
def command(text: str, model: str, top: int) -> None:
    """Print the tokens that a model most expects after TEXT."""
    if not text:
        raise uzaleat.UzaleatError("the text is empty; give the start of a sentence")
    with uzaleat.load(model) as loaded:
        logits = loaded.logits(text)[-1]
        chances = np.exp(logits - np.logaddexp.reduce(logits))
        for token in np.argsort(-chances)[:top].tolist():
            click.echo(f"{chances[token]:6.1%}  {loaded.decode([token])!r}")  # repr spells out control characters
