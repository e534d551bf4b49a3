"""Printing. Text from data, models and file names is shown as text: it can move no cursor and carry no markup."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

import click

from uzaleat.system.files import discard, take_stdout
from uzaleat.untrusted import visible

_results: TextIO | None = None  # standard output, once it is reserved


def reserve_stdout() -> None:
    """From here on, whatever a plugin prints, in Python or in C, goes to standard error."""
    global _results
    _results = take_stdout()


def tell(text: str, label: str = "") -> None:
    """A line on standard error. Failing to print never ends a run."""
    try:
        click.echo(label + visible(text), file=sys.stderr)
    except OSError:
        discard(sys.stderr)


def complain(kind: str, text: str) -> None:
    tell(text, click.style(f"{kind}: ", fg="red" if kind == "error" else "yellow", bold=True))


def show(text: str = "", end: str = "\n") -> None:
    print(visible(text), end=end, file=_results, flush=True)


def show_stream(pieces: Iterable[str]) -> None:
    last = ""
    try:
        for last in pieces:
            show(last, end="")
    finally:
        show(end="" if last.endswith("\n") else "\n")


def show_json(result: Any) -> None:
    from msgspec import to_builtins

    fields = result if isinstance(result, dict) else dataclasses.asdict(result)
    print(json.dumps(fields, default=to_builtins), file=_results, flush=True)


def show_fields(fields: Mapping[str, object]) -> None:
    """Names and values, in two columns. A value of None is left out."""
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        if value is not None:
            show(f"{name:{width}}{value}")


def show_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[visible(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    for row in cells:
        show("".join(map(str.ljust, row, widths)).rstrip())


def held_out_text(
    loss: float | None, bits_per_byte: float | None, accuracy: float | None, metrics: Mapping[str, float] | None
) -> str | None:
    """The loss, and the most telling figure that there is beside it."""
    figures = {"accuracy {:.1%}": accuracy, "{:.3f} bits per byte": bits_per_byte}
    figures["recall@1 {:.1%}"] = (metrics or {}).get("recall_at_1")
    beside = next((f" ({form.format(figure)})" for form, figure in figures.items() if figure is not None), "")
    return None if loss is None else f"{loss:.3f}{beside}"
