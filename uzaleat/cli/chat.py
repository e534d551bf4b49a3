"""uzaleat chat"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.terminal import show_stream, tell
from uzaleat.options import SamplingOptions


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession

    session: PromptSession[str] = PromptSession([("bold", "> ")])
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


@click.command(cls=flags.Command)
@flags.trained_model
@flags.section("Conversation", flags.flag("--system", "TEXT", "Standing instructions, which open the conversation."))
@flags.sampling
@flags.compute
@flags.debug
def chat(model: str | None, system: str | None, **options: Any) -> None:
    """Talk with a model.

    /clear forgets the conversation, and Ctrl-C cuts a reply short. quit, or the end of the input, ends it.
    """
    sampling = flags.take(options, SamplingOptions)
    loaded = uzaleat.load(model, monitor=Display(), **options)
    conversation = loaded.chat(system, **sampling)
    interactive = sys.stdin.isatty()
    manner = "answers you" if loaded.info()["dialogue"] else "learned from plain text, so it continues what you type"
    tell(f"{loaded.path.name} {manner}. Seed {conversation.seed}; /clear starts afresh, and quit ends.")
    for line in map(str.strip, _typed_lines() if interactive and sys.stdout.isatty() else sys.stdin):
        if line.lower() in ("quit", "/quit", "exit", "/exit"):
            break
        if line == "/clear":
            conversation.clear()
        elif line == "/help":
            tell("/clear forgets the conversation, Ctrl-C cuts a reply short, and quit ends.")
        elif line:
            with contextlib.suppress(*[KeyboardInterrupt] * interactive):
                show_stream(conversation.reply(line))
