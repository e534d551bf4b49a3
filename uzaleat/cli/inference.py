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
from uzaleat.cli.terminal import show, show_json, show_stream, show_table, tell
from uzaleat.errors import OptionError
from uzaleat.options import AnswerFileOptions, EvalOptions, SamplingOptions, ServeOptions, clock
from uzaleat.options import flag as flag_named

SHOWN_CONFUSIONS = 5
_SLOTS = flag("--slots", int, "Answers that are written at once.  [default: 12, 32 on a GPU, or as many as fit]")
# The rows of `eval`, by field. Any other field of an objective's gets a row under its own name.
_ROWS = {
    "loss": ("Loss", ".4f"),
    "perplexity": ("Perplexity", ",.2f"),
    "bits_per_byte": ("Bits per byte", ".4f"),
    "accuracy": ("Accuracy", ".1%"),
    "macro_f1": ("Macro F1", ".1%"),
    "majority": ("Commonest label", ".1%"),
    "texts": ("Texts", ","),
    "recall_at_1": ("Recall@1", ".1%"),
    "recall_at_10": ("Recall@10", ".1%"),
    "mrr": ("MRR", ".3f"),
    "pairs": ("Pairs", ","),
    "candidates": ("Candidates", ","),
    "tokens": ("Tokens", ","),
    "answers": ("Answers", ","),
    "exact_match": ("Exact match", ".1%"),
    "f1": ("F1", ".1%"),
    "cut_off": ("Cut off", ".1%"),
    "json_answers": ("JSON answers", ","),
    "json_parse": ("  that parse", ".1%"),
    "json_match": ("  that match", ".1%"),
    "tool_calls": ("Tool calls", ","),
    "tool_call_parse": ("  that parse", ".1%"),
    "tool_call_match": ("  that match", ".1%"),
}


def _load(model: str | None, options: dict[str, Any]) -> "uzaleat.Model":
    with Display() as display:  # which clears the bar of a download or an import
        return uzaleat.load(model, monitor=display, **options)


def _labels(loaded: "uzaleat.Model", model: str | None, options: dict[str, Any], against: str | None) -> list[str]:
    """The models as the user named them."""
    own = " + ".join(filter(None, [model or loaded.name, options["adapter"]]))
    return [own] if against is None else [own, against]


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
@section(
    "Conversation",
    flag("--system", "TEXT", "Standing instructions.  [default: the --system of its training]"),
    flag("--against", "FILE|NAME", "A second model, which replies too, and keeps its own history."),
)
@flags.sampling
@flags.compute
@flags.debug
def chat(model: str | None, system: str | None, against: str | None, **options: Any) -> None:
    """Talk with a model.

    /clear forgets the conversation, and Ctrl-C cuts a reply short. quit, or the end of the input, ends it.
    """
    from uzaleat.generation.sequence import fresh_seed
    from uzaleat.model import beside

    sampling = flags.take(options, SamplingOptions)
    with Display() as display:
        models = [loaded := uzaleat.load(model, monitor=display, **options)]
        models += [] if against is None else [beside(loaded, against)]
    sampling["seed"] = fresh_seed() if sampling["seed"] is None else sampling["seed"]
    conversations, labels = [one.chat(system, **sampling) for one in models], _labels(loaded, model, options, against)
    interactive = sys.stdin.isatty()
    manners = "learned from plain text, so it continues what you type", "answers you"
    names = labels if len(models) > 1 else [loaded.name]
    kinds = [one.info()["dialogue"] for one in models]
    told = " ".join(f"{name} {manners[kind]}." for name, kind in zip(names, kinds, strict=True))
    told = f"{' and '.join(names)} answer you." if kinds == [True, True] else told
    tell(f"{told} Seed {sampling['seed']}; /clear starts afresh, and quit ends.")
    for line in map(str.strip, _typed_lines() if interactive and sys.stdout.isatty() else _piped_lines()):
        if line.lower() in ("quit", "/quit", "exit", "/exit"):
            break
        if line == "/clear":
            for conversation in conversations:
                conversation.clear()
        elif line == "/help":
            tell("/clear forgets the conversation, Ctrl-C cuts a reply short, and quit ends.")
        elif line:
            for label, conversation in zip(labels, conversations, strict=True):
                if against is not None:
                    show(f"[{label}]")
                with contextlib.suppress(*[KeyboardInterrupt] * interactive):
                    show_stream(conversation.reply(line))


@click.command(cls=flags.Command)
@flags.trained_model
@section("Text", flag("--prompt", "TEXT", "What to continue.  [default: the start of a text]"))
@section(
    "A whole file",
    flag("--data", "PATH", "Prompts to answer, with or without answers: a file, folder or glob.", multiple=True),
    flag("--out", "FILE", "A new JSONL file for the dialogues, which --data reads back."),
    flag("--resume", bool, "Keep the answers that --out has, and write the rest."),
    _SLOTS,
    *flags.READING,
    *flags.TEMPLATE,
)
@flags.sampling
@flags.compute
@flags.output
def generate(model: str | None, prompt: str | None, data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Print a model's continuation of some text, or answer a whole file.

    With --data and --out, it replies to each record as `chat` would, in batches. Ctrl-C keeps the finished answers.
    """
    sampling = flags.take(options, SamplingOptions)
    for_file = flags.take(options, AnswerFileOptions) | {"out": options.pop("out")}
    if data:
        if prompt is not None:
            raise OptionError("--prompt and --data exclude each other; give one")
        if not for_file["out"]:
            raise OptionError("--data needs a file for the answers; add --out answers.jsonl")
        _answer_file(model, data, for_file | sampling, options, as_json)
        return
    given = for_file | {name: options[name] for name in ("template", "template_set")}
    if unused := [name for name, value in given.items() if value is not None and value is not False and value != ()]:
        raise OptionError(f"{flag_named(unused[0])} is for answering a file; add --data, or use `chat`")
    completion = _load(model, options).stream(prompt or "", **sampling)
    if sampling["seed"] is None and completion.temperature:
        tell(f"Seed {completion.seed}.")
    if as_json:
        fields = ("text", "token_ids", "prompt_tokens_per_s", "tokens_per_s", "seed", "stopped")
        completion.finish()
        show_json({name: getattr(completion, name) for name in fields})
    else:
        show_stream(completion)


def _answer_file(
    model: str | None, data: tuple[str, ...], asked: dict[str, Any], options: dict[str, Any], as_json: bool
) -> None:
    with Display() as display:
        result = uzaleat.load(model, monitor=display, **options).answer_file(data, **asked)
    if as_json:
        show_json(result)
        return
    cut = f" {result.cut_off:,} reached the limit of --max-tokens." * bool(result.cut_off)
    seed = f" Seed {result.seed}." * bool(result.written and asked["seed"] is None and asked["temperature"] != 0)
    size = f"{result.tokens:,} tokens in {clock(result.seconds)}"
    show(f"Wrote {result.written:,} answers to {result.out}: {size}.{cut}{seed}")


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
@section(
    "Answers",
    flag("--answers", bool, "Also write each answer greedily, and score it: exact match, F1, JSON and tool calls."),
    flag("--limit", int, "Write only so many answers, spread evenly over the data.  [default: all]"),
    flag("--max-tokens", int, "The most tokens in an answer.  [default: twice the wanted answer's, and 32]"),
    _SLOTS,
)
@section("Comparison", flag("--against", "FILE|NAME", "A second model to score, such as the base of a fine-tune."))
@flags.compute
@flags.output
def evaluate(model: str | None, data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score how well a model predicts some data.

    Every token is scored once; in dialogue, only the answers. Bits per byte compares across tokenizers. An encoder is
    scored on masked tokens, or on questions with options. A classifier is scored on its labels, and an embedding model
    on pairs of texts, by recall.
    """
    asked = flags.take(options, EvalOptions) | {"against": options.pop("against")}
    with Display() as display:
        result = (loaded := uzaleat.load(model, monitor=display, **options)).evaluate(data, **asked)
    if as_json:
        show_json(result)
        return
    columns = [vars(one) for one in (result, getattr(result, "against", None)) if one]
    rows = [["", *_labels(loaded, model, options, asked["against"])]] * (len(columns) > 1)
    for name in dict.fromkeys([*_ROWS, *(name for column in columns for name in column)]):
        title, form = _ROWS.get(name, (name.replace("_", " ").capitalize(), ".4g"))
        values = [value if isinstance(value := column.get(name), int | float) else None for column in columns]
        if any(value is not None and (value or form != ",") for value in values):  # a count of 0 has no row
            rows.append([title, *("-" if value is None else format(value, form) for value in values)])
    show_table(rows)
    if confusions := getattr(result, "confusions", [])[:SHOWN_CONFUSIONS]:
        show()
        cells = ([one["label"], one["predicted"], "{count:,} of {texts:,}".format(**one)] for one in confusions)
        show_table([["Label", "Taken for", "Texts"], *cells])
