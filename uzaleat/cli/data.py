"""uzaleat data"""

import json
import sys
from dataclasses import asdict
from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.terminal import complain, show, show_json
from uzaleat.errors import OptionError

SAMPLE_CHARACTERS = 400
SAMPLE_MESSAGES = 6
MOST_FILES = 20


def _shortened(text: str) -> str:
    text = text.rstrip()
    return (text[:SAMPLE_CHARACTERS] + " ..." * (len(text) > SAMPLE_CHARACTERS)).replace("\n", "\n  | ")


def _show_sample(record: dict[str, Any]) -> None:
    show("\nThe first record:")
    if text := record.get("text", record.get("prompt")):
        show(f"  | {_shortened(text)}")
    for number, option in enumerate(record.get("options", [])):
        show(f"  option {number}{', the answer' * (number == record['answer'])}:\n  | {_shortened(option)}")
    for message in record.get("messages", [])[:SAMPLE_MESSAGES]:
        show(f"  {message['role']}:\n  | {_shortened(message['content'])}")


@click.command(cls=flags.Command)
@click.argument("paths", metavar="PATH...", nargs=-1)
@flags.section(
    "Data",
    {**flags.DATA, "required": False, "hidden": True},
    *flags.READING,
    flags.flag("--dump", bool, "Print every record as a line of JSON."),
)
@flags.output
def data(paths: tuple[str, ...], data: tuple[str, ...], dump: bool, as_json: bool, **options: Any) -> None:
    """Show how files are read, with a sample."""
    if dump and as_json:
        raise OptionError("--dump and --json exclude each other; give one")
    records = uzaleat.Records(paths + data, **options)
    first = None
    for record in records:
        first = first or record
        if dump:  # as UTF-8, whatever the terminal is; a terminal gets escapes
            sys.stdout.buffer.write(json.dumps(record, ensure_ascii=sys.stdout.isatty()).encode() + b"\n")
    report = records.report
    for note in report.notes():
        complain("warning", note)
    if as_json:
        show_json({"records": report.records, "skipped": report.skipped, "files": list(map(asdict, report.files))})
    elif first and not dump:
        for file in report.files[:MOST_FILES]:
            kind = ", ".join(dict.fromkeys(filter(None, (file.format, file.shape))))
            show(
                f"{file.path} ({kind}): {file.records:,} read, {file.skipped:,} skipped"
                if file.records or not file.problem
                else f"{file.path}: not read"
            )
            if file.records and file.unused:
                show(f"  columns left out: {', '.join(file.unused)}")
        if len(report.files) > 1:
            show(f"In all {len(report.files):,} files: {report.records:,} records read, {report.skipped:,} skipped")
        _show_sample(first)
