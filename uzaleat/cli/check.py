"""uzaleat check"""

import math
from itertools import groupby
from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.terminal import show, show_fields, show_json
from uzaleat.errors import UzaleatError

_MARKS = {True: "ok", False: "FAILED", None: "-"}


@click.command(cls=flags.Command)
@click.argument("target", metavar="NAME|FILE")
@flags.trial_sizes
@flags.compute
@flags.output
def check(target: str, as_json: bool, **options: Any) -> None:
    """Test a pack or a plugin before its users do.

    NAME is that of an installed pack, or of anything that one offers; all that have it are tried. FILE is a model in a
    library, a .py or a .gutr file. It needs no data, and shows the first lines that the model prints.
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
        width = max(12, *(len(finding.name) + 1 for finding in verdict.findings))
        groups = [(subject, list(group)) for subject, group in groupby(verdict.findings, lambda one: one.subject)]
        for index, (subject, findings) in enumerate(groups):
            if len(groups) > 1:
                show("\n" * bool(index) + f"Trying {subject}")
            for one in findings:
                show(f"{_MARKS[one.ok]:8}{one.name:{width}}{one.detail}".replace("\n", "\n" + " " * (8 + width)))
        if verdict.hooks:
            show(f"\n{'The model' if len(groups) > 1 else 'It'} has {', '.join(verdict.hooks)}.")
        for hook, cost in verdict.missing.items():
            show(f"Without {hook}, {cost}.")
    if not verdict.ok:
        failed = [finding.name for finding in verdict.findings if finding.ok is False]
        raise UzaleatError(f"{target} failed in {', '.join(failed)}")
