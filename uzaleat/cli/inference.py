"""The commands that run a trained model: chat, generate, serve, choose and eval."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import click

import uzaleat
from uzaleat.cli import flags
from uzaleat.cli.display import Display
from uzaleat.cli.flags import flag, section
from uzaleat.cli.terminal import show, show_fields, show_json, show_stream, tell
from uzaleat.options import DataOptions, SamplingOptions, ServeOptions


def _load(model: str | None, options: dict[str, Any]) -> "uzaleat.Model":
    with Display() as display:  # which clears the bar of a download or an import
        return uzaleat.load(model, monitor=display, **options)


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.validation import Validator

    from uzaleat.generation.sequence import MAX_PROMPT_CHARS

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
    """The lines of standard input. One that is over the limit is refused before all of it is read."""
    from uzaleat.generation.sequence import MAX_PROMPT_CHARS, checked

    while line := sys.stdin.readline(MAX_PROMPT_CHARS + len("\r\n")):
        yield checked(line.removesuffix("\n").removesuffix("\r"), "the message")


@click.command(cls=flags.Command)
@flags.trained_model
@flags.template
@section("Conversation", flag("--system", "TEXT", "Standing instructions.  [default: the --system of its training]"))
@flags.sampling
@flags.compute
@flags.debug
def chat(model: str | None, system: str | None, **options: Any) -> None:
    """Talk with a model.

    /clear forgets the conversation, and Ctrl-C cuts a reply short. quit, or the end of the input, ends it.
    """
    sampling = flags.take(options, SamplingOptions)
    loaded = _load(model, options)
    conversation = loaded.chat(system, **sampling)
    interactive = sys.stdin.isatty()
    manner = "answers you" if loaded.info()["dialogue"] else "learned from plain text, so it continues what you type"
    tell(f"{loaded.name} {manner}. Seed {conversation.seed}; /clear starts afresh, and quit ends.")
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


@click.command(cls=flags.Command)
@flags.trained_model
@section("Text", flag("--prompt", "TEXT", "What to continue.  [default: the start of a text]", default=""))
@flags.sampling
@flags.compute
@flags.output
def generate(model: str | None, prompt: str, as_json: bool, **options: Any) -> None:
    """Print a model's continuation of some text."""
    sampling = flags.take(options, SamplingOptions)
    completion = _load(model, options).stream(prompt, **sampling)
    if sampling["seed"] is None and completion.temperature:
        tell(f"Seed {completion.seed}.")
    if as_json:
        fields = ("text", "token_ids", "prompt_tokens_per_s", "tokens_per_s", "seed", "stopped")
        completion.finish()
        show_json({name: getattr(completion, name) for name in fields})
    else:
        show_stream(completion)


@click.command(cls=flags.Command)
@flags.trained_model
@flags.template
@section(
    "Server",
    flag("--host", "ADDRESS", f"Where to listen; 0.0.0.0 admits other machines.  [default: {ServeOptions.host}]"),
    flag("--port", int, f"0 takes any that is free.  [default: {ServeOptions.port}]"),
    flag("--api-key", "KEY", "What clients must send. It can be in UZALEAT_API_KEY.", envvar="UZALEAT_API_KEY"),
    flag("--slots", int, "Replies that are written at once.  [default: 8, or as many as fit the memory]"),
)
@flags.compute
@flags.debug
def serve(model: str | None, **options: Any) -> None:
    """Serve a model to OpenAI's clients, and a chat page to a browser.

    Ctrl-C ends it.
    """
    with Display() as display:
        uzaleat.serve(model, monitor=display, **options)


@click.command(cls=flags.Command)
@flags.trained_model
@flags.template
@section(
    "Question",
    flag("--prompt", "TEXT", "The question.", required=True),
    flag("--option choices", "TEXT", "One of the answers. Give two or more.", multiple=True, required=True),
)
@flags.compute
@flags.output
def choose(model: str | None, prompt: str, choices: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Print a probability for each of some options.

    A decoder goes by how likely it is to write each. An encoder reads them all at once, with the scorer that it was
    trained to have.
    """
    probabilities = _load(model, options).choose(prompt, choices)
    if as_json:
        show_json({"probabilities": probabilities})
        return
    for probability, option in zip(probabilities, choices, strict=True):
        show(f"{probability:6.1%}  {option}")


@click.command("eval", cls=flags.Command)
@flags.trained_model
@flags.template
@section("Data", flags.DATA, *flags.READING)
@flags.compute
@flags.output
def evaluate(model: str | None, data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score how well a model predicts some data.

    Every token is scored once; in dialogue, only the answers. Bits per byte compares across tokenizers. An encoder is
    scored on masked tokens, or on questions with options.
    """
    reading = flags.take(options, DataOptions)
    with Display() as display:
        result = uzaleat.load(model, monitor=display, **options).evaluate(data, **reading)
    if as_json:
        show_json(result)
        return
    show_fields(
        {
            "Loss": f"{result.loss:.4f}",
            "Perplexity": f"{result.perplexity:,.2f}",
            "Bits per byte": None if result.bits_per_byte is None else f"{result.bits_per_byte:.4f}",
            "Right": f"{result.accuracy:.1%}" if hasattr(result, "accuracy") else None,
            "Tokens": f"{result.tokens:,}",
        }
    )
