"""The commands plugins and sdk, and those that packs add."""

from collections import Counter
from collections.abc import Container
from typing import Any

import click

from uzaleat.cli import flags
from uzaleat.cli.terminal import complain, show, show_fields, show_json
from uzaleat.errors import UzaleatError
from uzaleat.untrusted import visible

# These end a command on purpose, or through no fault of its pack.
_ENDINGS = UzaleatError, click.ClickException, click.exceptions.Exit, BrokenPipeError


def _add_debug(command: click.Command) -> None:
    if not any("--debug" in parameter.opts for parameter in command.params):
        flags.debug(command)
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        _add_debug(inner)


class _PackCommand(click.Command):
    """Stands for a pack's command, which is imported only as it runs."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = args
        return args

    def invoke(self, ctx: click.Context) -> Any:
        from uzaleat.packs import find

        entry = find("command", str(self.name))
        command = entry.load(click.Command)
        try:
            _add_debug(command)
            with command.make_context(self.name, ctx.args, ctx.parent) as context:
                return command.invoke(context)
        except _ENDINGS:
            raise
        except click.Abort as error:  # the user has declined at a prompt
            raise UzaleatError("aborted") from error
        except Exception:
            with entry.blamed("as it ran"):
                raise


def pack_command(name: str) -> click.Command | None:
    """The command that a pack offers as NAME or PACK:NAME, if there is one."""
    if name.startswith("-"):
        return None
    from uzaleat.packs import installed

    return _PackCommand(name) if any(name in (x.name, x.full_name) for x in installed("command")) else None


def format_pack_commands(formatter: click.HelpFormatter, built_in: Container[str]) -> None:
    """For --help. It reads only metadata, so it shows each one's pack and not its own help."""
    from uzaleat.packs import installed

    rows = [(x.full_name if x.name in built_in else x.name, f"{x.pack} {x.version}") for x in installed("command")]
    if rows:
        with formatter.section("Commands from packs"):
            formatter.write_dl([(visible(name), visible(pack)) for name, pack in rows])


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


@click.command(cls=flags.Command)
@flags.section(
    "Print only",
    flags.flag("--include", bool, "The folder of uzaleat.h, uzaleat.hpp and uzaleat_op.glsl."),
    flags.flag("--pkg-config-path", bool, "The folder of uzaleat.pc, for pkg-config and meson."),
)
@flags.debug
def sdk(include: bool, pkg_config_path: bool) -> None:
    """Show where the C, C++ and GLSL headers are, and the TextMate grammar of GUTR."""
    from uzaleat.locations import sdk_folder

    folder = sdk_folder()
    if include:
        show(str(folder / "include"))
    if pkg_config_path:
        show(str(folder))
    if not include and not pkg_config_path:
        show_fields({"Headers": folder / "include", "PKG_CONFIG_PATH": folder, "TextMate": folder / "textmate"})
