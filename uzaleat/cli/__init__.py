"""The command line: the only code that prints or exits. Commands import what they need only when they run."""

import gc
import io
import os
import sys
from typing import NoReturn

import click

from uzaleat.cli import check, classify, embed, files, inference, machine, new, plugins, train
from uzaleat.cli.terminal import complain, reserve_stdout, tell
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.system import signals
from uzaleat.system.files import discard, open_closed_streams

_COMMANDS = [
    train.train,
    inference.chat,
    inference.generate,
    inference.serve,
    inference.choose,
    classify.classify,
    embed.embed,
    inference.evaluate,
    files.import_,
    files.export,
    files.data,
    files.info,
    files.report,
    machine.bench,
    machine.devices,
    new.new,
    plugins.plugins,
    check.check,
    plugins.sdk,
]
_COMMAND_FLAGS = {"--train": "train", "--chat": "chat"}
COLLECTED_AFTER = 50_000  # new objects; most are modules and graphs that stay, so to search them often is a waste


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """A built-in command comes first, and so never waits for the list of packs."""
        return self.commands.get(cmd_name) or plugins.pack_command(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_commands(ctx, formatter)
        plugins.format_pack_commands(formatter, self.commands)


@click.group(cls=_Group, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="uzaleat", message="uzaLEAT %(version)s")
@click.option("--debug", is_flag=True, expose_value=False, help="Show the traceback of a failure.")
def program() -> None:
    """Train a language model on your own text, on the computer that you have, and chat with it.

    \b
        uzaleat train --data notes.txt
        uzaleat chat

    --train and --chat, anywhere among the flags, mean those two commands.
    """


def _is_for_a_pack(arguments: list[str]) -> bool:
    """Whether they name a pack's command, whose flags are its own: even --train, --chat and --json."""
    name = next((argument for argument in arguments if argument != "--debug"), "-")
    return name not in program.commands and plugins.pack_command(name) is not None


def _with_command_first(arguments: list[str]) -> list[str]:
    flags = [argument for argument in arguments if argument in _COMMAND_FLAGS]
    if not flags or arguments[0] in program.commands or _is_for_a_pack(arguments):
        return arguments
    if len(set(flags)) > 1:
        raise OptionError("--train and --chat exclude each other; give one")
    return [_COMMAND_FLAGS[flags[0]], *(argument for argument in arguments if argument != flags[0])]


def _fail(error: BaseException, message: str, status: int) -> NoReturn:
    if "--debug" in sys.argv:
        raise error
    complain("error", message)
    sys.exit(status)


def main() -> NoReturn:
    open_closed_streams()
    # Our kernels bring their own threads; NumPy's would only take time to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(COLLECTED_AFTER)
    signals.raise_on_termination()
    if "--json" in sys.argv and not _is_for_a_pack(sys.argv[1:]):
        reserve_stdout()
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        with program.make_context("uzaleat", _with_command_first(sys.argv[1:])) as context:
            program.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as end:
        sys.exit(end.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except KeyboardInterrupt as stop:
        for note in getattr(stop, "__notes__", []):
            tell(note)
        signals.exit_after(stop)
    except BrokenPipeError:  # whoever read our output, such as `head`, has had enough
        discard(sys.stdout)
        sys.exit(signals.BROKEN_PIPE_STATUS)
    except UzaleatError as error:
        _fail(error, str(error), 2 if isinstance(error, OptionError) else 1)
    except MemoryError as error:
        _fail(error, "out of memory; choose a smaller model, --context or --batch", 1)
    except OSError as error:  # such as a full disk under the output
        discard(sys.stdout)
        _fail(error, str(error), 1)
    except Exception as error:
        _fail(error, f"{type(error).__name__}: {error}\nThis is a fault in uzaLEAT; --debug shows where.", 1)
    sys.exit(0)
