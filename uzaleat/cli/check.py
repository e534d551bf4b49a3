"""uzaleat check"""

import math
from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.terminal import show, show_fields, show_json
from uzaleat.errors import UzaleatError

_MARKS = {True: "ok", False: "FAILED", None: "-"}


@click.command(cls=flags.Command)
@click.argument("target", metavar="NAME|FILE")
@flags.compute
@flags.output
def check(target: str, as_json: bool, **options: Any) -> None:
    """Test a plugin before its users do.

    It takes the name of an installed model, op or pack of ops, or a library, a .py or a .gutr file, and needs no data.
    """
    verdict = uzaleat.check(target, **options)
    if as_json:
        show_json(verdict)
    else:
        if verdict.printed:
            show("\n".join(verdict.printed), end="\n\n")
        if verdict.weights:
            show_fields({name: f"{shape!s:16}{math.prod(shape):>12,}" for name, shape in verdict.weights.items()})
            show()
        for finding in verdict.findings:
            show(f"{_MARKS[finding.ok]:8}{finding.name:12}{finding.detail}".replace("\n", "\n" + " " * 20))
        if verdict.hooks:
            show(f"\nIt has {', '.join(verdict.hooks)}.")
        for hook, cost in verdict.missing.items():
            show(f"Without {hook}, {cost}.")
    if not verdict.ok:
        failed = [finding.name for finding in verdict.findings if finding.ok is False]
        raise UzaleatError(f"{target} failed in {', '.join(failed)}")
