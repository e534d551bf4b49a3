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
    from prompt_toolkit.validation import Validator

    from uzaleat.generation.prompts import MAX_PROMPT_CHARS

    too_long = f"That is over the limit of {MAX_PROMPT_CHARS:,} characters. Ctrl-C clears it."
    validator = Validator.from_callable(lambda line: len(line) <= MAX_PROMPT_CHARS, too_long)
    session: PromptSession[str] = PromptSession([("bold", "> ")], validator=validator)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _piped_lines() -> Iterator[str]:
    """Of a line that is too long, only enough is read to tell."""
    from uzaleat.generation.prompts import MAX_PROMPT_CHARS, checked

    while line := sys.stdin.readline(MAX_PROMPT_CHARS + len("\r\n")):
        yield checked(line.removesuffix("\n").removesuffix("\r"), "the message")


@click.command(cls=flags.Command)
@flags.trained_model
@flags.section(
    "Conversation", flags.flag("--system", "TEXT", "Standing instructions.  [default: the --system of its training]")
)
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
    for line in map(str.strip, _typed_lines() if interactive and sys.stdout.isatty() else _piped_lines()):
        if line.lower() in ("quit", "/quit", "exit", "/exit"):
            break
        if line == "/clear":
            conversation.clear()
        elif line == "/help":
            tell("/clear forgets the conversation, Ctrl-C cuts a reply short, and quit ends.")
        elif line:
            with contextlib.suppress(*[KeyboardInterrupt] * interactive):
                show_stream(conversation.reply(line))
