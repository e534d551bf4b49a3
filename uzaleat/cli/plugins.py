"""uzaleat plugins"""

from collections import Counter

import click

from uzaleat.cli import flags
from uzaleat.cli.terminal import complain, show, show_fields, show_json


@click.command(cls=flags.Command)
@flags.output
def plugins(as_json: bool) -> None:
    """List what the installed packs offer, by kind."""
    from uzaleat.packs import KINDS, installed, with_article

    listing = {}
    for name, kind in KINDS.items():
        entries = installed(name)
        listing[kind.plural] = [{"name": x.name, "pack": x.pack, "version": x.version} for x in entries]
        claims = Counter(entry.name for entry in entries)
        if entries and not as_json:
            show("\n" * (name != "model") + kind.plural.capitalize() + (f", for {kind.flag}" if kind.flag else ""))
            show_fields(
                {f"  {x.name if claims[x.name] == 1 else x.full_name}": f"{x.pack} {x.version}" for x in entries}
            )
        for shared, count in claims.items():
            if count > 1:
                advice = f"pick one with {kind.flag} PACK:{shared}" if kind.flag else "uninstall all but one"
                complain("warning", f"{count} packs have {with_article(name)} called {shared}; {advice}")
    if as_json:
        show_json(listing)
