"""uzaleat plugins"""

from collections import Counter

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.terminal import complain, show_fields, show_json


@click.command(cls=flags.Command)
@flags.output
def plugins(as_json: bool) -> None:
    """List the installed models, for --arch."""
    models = uzaleat.installed_models()
    claims = Counter(model.name for model in models)
    if as_json:
        show_json({"models": [{"name": m.name, "pack": m.pack, "version": m.version} for m in models]})
    elif models:
        show_fields({m.name if claims[m.name] == 1 else f"{m.pack}:{m.name}": f"{m.pack} {m.version}" for m in models})
    for name, count in claims.items():
        if count > 1:
            complain("warning", f"{count} packs have a model called {name}; pick one with --arch PACK:{name}")
