"""The trials of `uzaleat check` for a command. Only its author knows its arguments, so its work is never run."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

import click

from uzaleat.authoring.trials import Bench
from uzaleat.errors import UzaleatError
from uzaleat.packs import Entry, lookup

# The command line lies above this layer, so a test holds these to its table.
BUILT_IN = {
    *("train", "chat", "generate", "serve", "choose", "classify", "embed", "eval", "import", "export", "data"),
    *("info", "report", "bench", "devices", "new", "plugins", "check", "sdk"),
}


def is_reachable(entry: Entry) -> bool:
    """Whether `uzaleat NAME` would get as far as the packs."""
    return entry.name not in BUILT_IN and not entry.name.startswith("-")


def _contexts(command: click.Command, name: str, parent: click.Context | None) -> Iterator[click.Context]:
    """For the command, and for each within it if it is a group."""
    yield (context := command.context_class(command, parent, name, **command.context_settings))
    if isinstance(command, click.Group):
        for inner in command.list_commands(context):
            if found := command.get_command(context, inner):
                yield from _contexts(found, inner, context)


class CommandTrials:
    """Each gives what it saw, or raises UzaleatError."""

    NEEDED: ClassVar[tuple[str, ...]] = ("loading",)
    OTHERS: ClassVar[tuple[str, ...]] = ("help", "flags")

    def __init__(self, entry: Entry, bench: Bench) -> None:
        self._entry = entry

    def loading(self) -> str:
        entry = self._entry
        if not is_reachable(entry):
            raise UzaleatError(
                f"`uzaleat {entry.name}` cannot run {entry}: that name is built in, or a flag; rename it"
            )
        lookup("command", entry.name)  # no other pack may claim it
        command = entry.load(click.Command)
        with entry.blamed("as it listed its commands"):
            self._contexts = list(_contexts(command, f"uzaleat {entry.name}", None))
        return f"{entry} runs as `uzaleat {entry.name}`"

    def help(self) -> str:
        for context in self._contexts:
            with self._entry.blamed(f"in the help of `{context.command_path}`"):
                context.get_help()
            if not context.command.help:
                raise self._entry.fault(f"in `{context.command_path}`", "has no help; give its function a docstring")
        return self._contexts[0].command.get_short_help_str(80)

    def flags(self) -> str:
        for context in self._contexts:
            command, where = context.command, f"in `{context.command_path}`"
            spellings = Counter(flag for one in command.params for flag in one.opts + one.secondary_opts)
            if twice := [flag for flag, count in spellings.items() if count > 1]:
                raise self._entry.fault(where, f"declares {twice[0]} twice")
            if command.callback:
                self._match(command, inspect.signature(command.callback), where)
        return "each is declared once, and reaches its function"

    def _match(self, command: click.Command, signature: inspect.Signature, where: str) -> None:
        """A decorator such as click.pass_context gives arguments of its own, so a wrapped function may want more."""
        bind = signature.bind_partial if hasattr(command.callback, "__wrapped__") else signature.bind
        try:
            bind(**{str(one.name): None for one in command.params if one.expose_value})
        except TypeError as error:
            raise self._entry.fault(where, f"has flags that do not match its function's parameters: {error}") from error
