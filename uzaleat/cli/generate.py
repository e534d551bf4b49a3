"""uzaleat generate"""

from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.terminal import show_json, show_stream, tell
from uzaleat.options import SamplingOptions


@click.command(cls=flags.Command)
@flags.trained_model
@flags.section("Text", flags.flag("--prompt", "TEXT", "What to continue.  [default: the start of a text]", default=""))
@flags.sampling
@flags.compute
@flags.output
def generate(model: str | None, prompt: str, as_json: bool, **options: Any) -> None:
    """Print a model's continuation of some text."""
    sampling = flags.take(options, SamplingOptions)
    completion = uzaleat.load(model, monitor=Display(), **options).stream(prompt, **sampling)
    if sampling["seed"] is None and sampling["temperature"] != 0:
        tell(f"Seed {completion.seed}.")
    if as_json:
        fields = ("text", "token_ids", "prompt_tokens_per_s", "tokens_per_s", "seed", "stopped")
        completion.finish()
        show_json({name: getattr(completion, name) for name in fields})
    else:
        show_stream(completion)
