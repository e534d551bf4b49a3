"""uzaleat plugins"""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.terminal import complain, show, show_fields, show_json

if TYPE_CHECKING:
    from uzaleat.op_listing import InstalledOp
    from uzaleat.plugins.discovery import InstalledModel

Entry: TypeAlias = "InstalledModel | InstalledOp"


def _fields(entry: Entry) -> dict[str, str]:
    return {"name": entry.name, "pack": entry.pack, "version": entry.version}


def _claims(entries: Sequence[Entry]) -> Counter[str]:
    return Counter(entry.name for entry in entries)


def _show_table(entries: Sequence[Entry]) -> None:
    if claims := _claims(entries):
        show_fields({x.name if claims[x.name] == 1 else f"{x.pack}:{x.name}": f"{x.pack} {x.version}" for x in entries})


@click.command(cls=flags.Command)
@flags.output
def plugins(as_json: bool) -> None:
    """List the installed models, for --arch, and the ops that packs have added."""
    models, ops = uzaleat.installed_models(), uzaleat.installed_ops()
    if as_json:
        show_json({"models": [_fields(model) for model in models], "ops": [_fields(op) for op in ops]})
    else:
        _show_table(models)
        if ops:
            show("\nOps")
            _show_table(ops)
    for name, count in _claims(models).items():
        if count > 1:
            complain("warning", f"{count} packs have a model called {name}; pick one with --arch PACK:{name}")
    for name, count in _claims(ops).items():
        if count > 1:
            complain("warning", f"{count} packs have an op called {name}; no model can use it until only one has")
