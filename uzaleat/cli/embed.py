"""The command that prints the embeddings of texts, or writes those of a whole file."""

import json
from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.flags import flag, section
from uzaleat.cli.terminal import show, show_json
from uzaleat.errors import OptionError
from uzaleat.options import DataOptions, clock

_READING = "--text-key", "--input-key", "--prompt-format", "--encoding", "--strict"


@click.command(cls=flags.Command)
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@flags.trained_model
@section("Text", flag("--prompt-name", "NAME", "One of the model's prompts, such as query, to put before each text."))
@section(
    "A whole file",
    flag("--data", "PATH", "Texts, a line or a record each: a file, folder or glob.", multiple=True),
    flag("--out", "FILE", "A new file for their vectors: .npy, or .jsonl, which has the texts too."),
    *(one for one in flags.READING if one["names"][0] in _READING),
)
@flags.compute
@flags.output
def embed(texts: tuple[str, ...], model: str | None, prompt_name: str | None, as_json: bool, **options: Any) -> None:
    """Print a vector for each text, or write those of a whole file.

    It uses the model's own pooling. An encoder that has none gives the mean of its hidden states, as a unit vector.
    """
    from uzaleat.evaluation.embedding_file import shortest

    data, for_file = options.pop("data"), flags.take(options, DataOptions) | {"out": options.pop("out")}
    flags.check_text_or_file(texts, data, for_file, "embed")
    if data and not for_file["out"]:
        raise OptionError("--data needs a file for the vectors; add --out vectors.npy, or --out vectors.jsonl")
    with Display() as display:
        loaded = uzaleat.load(model, monitor=display, **options)
        written = loaded.embed_file(data, prompt_name=prompt_name, **for_file) if data else None
        vectors = [*map(shortest, loaded.embed(texts, prompt_name=prompt_name))] if texts else []
    if as_json:
        show_json(written or {"embeddings": vectors})
    elif written:
        show(
            f"Wrote {written.texts:,} vectors of width {written.width:,} to {written.out} in {clock(written.seconds)}."
        )
    else:
        show("\n".join(map(json.dumps, vectors)))
