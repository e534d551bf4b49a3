"""uzaleat classify"""

import shlex
from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.flags import flag, section
from uzaleat.cli.terminal import show, show_json
from uzaleat.errors import OptionError
from uzaleat.options import DataOptions

SHOWN_LABELS, SHOWN_CHARS = 5, 200


@click.command(cls=flags.Command)
@click.argument("words", metavar="[TEXT]", nargs=-1)
@flags.trained_model
@section(
    "A whole file",
    flag("--data", "PATH", "Texts to label: a file, folder or glob. In plain text, each line is one.", multiple=True),
    flag("--out", "FILE", "A new .csv, .tsv or .jsonl file for the texts and their labels.  [default: print them]"),
    *flags.READING,
)
@flags.compute
@flags.output
def classify(
    words: tuple[str, ...], model: str | None, data: tuple[str, ...], out: str | None, as_json: bool, **options: Any
) -> None:
    """Print the label of a text, or of each in a file.

    The model is one that `train` taught labelled texts. With --data, --json prints a line for each text.
    """
    reading = flags.take(options, DataOptions)
    flags.check_text_or_file(words, data, reading | {"out": out}, "classify")
    if len(words) > 1:
        raise OptionError(f"expected one text, so put it in quotes: {shlex.quote(' '.join(words))}")
    with Display() as display:
        loaded = uzaleat.load(model, monitor=display, **options)
    if words:
        _show_one(loaded, words[0], as_json)
    elif out is not None:
        count = loaded.label_file(data, out, **reading)
        show_json({"texts": count, "out": out}) if as_json else show(f"Wrote {count:,} labelled texts to {out}.")
    else:
        for one in loaded.classify_file(data, **reading):
            text = " ".join(one.text[: SHOWN_CHARS + 1].split())[:SHOWN_CHARS] + " ..." * (len(one.text) > SHOWN_CHARS)
            show_json(one) if as_json else show(f"{one.probabilities[one.label]:6.1%}  {one.label}\t{text}")


def _show_one(model: "uzaleat.Model", text: str, as_json: bool) -> None:
    result = model.classify(text)
    if as_json:
        show_json(result)
        return
    for label, probability in list(result.probabilities.items())[:SHOWN_LABELS]:
        show(f"{probability:6.1%}  {label}")
