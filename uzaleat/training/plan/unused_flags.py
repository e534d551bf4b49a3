"""Refuses the flags that would do nothing for this model or this data."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from uzaleat.config import KEYS, LORA
from uzaleat.data import Source, holds_export, prepare
from uzaleat.data.readers.formats import DOCUMENT_FORMATS
from uzaleat.errors import UzaleatError
from uzaleat.graph.loops.body import Body
from uzaleat.graph.ops.leaves import Constant
from uzaleat.legacy.model_file import ForeignHeader
from uzaleat.modelfile.header import Header
from uzaleat.monitor import Monitor
from uzaleat.options import ModelOptions, Setting, TrainOptions, flag
from uzaleat.packs import HOST
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.sizes import GUTR_NAMES, INIT_NAMES, Sizes
from uzaleat.training.plan.datasets import TrainingData
from uzaleat.training.plan.defaults import is_tuned_to_write
from uzaleat.training.plan.memory import MemoryBudget
from uzaleat.training.plan.resuming import CHANGEABLE

SHAPE = {"hidden", "layers", "vocab", "context"}
PLUGIN_SIZES = [name for name in vars(Sizes()) if name not in ("vocab", "context")]  # the host itself uses those two

Reasons = Iterator[tuple[str, str]]  # an option's name, and why it would do nothing


def check_sizes(runtime: Runtime, options: ModelOptions, monitor: Monitor) -> None:
    """Of a new model, for a command that takes no data."""
    _refuse(dict(_of_sizes(runtime, options)), _excused(runtime, options), options, monitor)


def check_flags(
    header: Header,
    runtime: Runtime,
    data: TrainingData,
    source: Source,
    options: TrainOptions,
    loaded_tokenizer: bool,
    monitor: Monitor,
) -> None:
    """Of a run that is ready. `loaded_tokenizer` says that the --tokenizer file was there before it."""
    reasons = dict([*_of_data(source, options), *_of_learning(runtime, options), *_of_records(runtime, data, options)])
    if not header.runs[-1].config.lora:
        reasons |= dict.fromkeys(LORA, "this run trains no LoRA (--lora 8 adds one)")
    if options.replay and not is_tuned_to_write(header, runtime, data.train):
        reasons["replay"] = "it is for a pretrained model, named with --from, that learns to write"
    elif options.replay and not header.knows_turns:
        reasons["replay"] = "this model has learned no dialogue, and so has no replies to keep"
    excused = _excused(runtime, options, bool(header.origin))
    if (run := header.runs[-1]).step:  # the command that began a run resumes it
        excused |= {name for name in reasons if run.config.origins.get(name) == "user" and name not in CHANGEABLE}
    if isinstance(header, ForeignHeader):
        reasons |= dict.fromkeys(PLUGIN_SIZES, f"{runtime.source.name} takes its sizes from its own file")
        excused |= set(PLUGIN_SIZES)
    elif not (header.origin or header.step):  # else the sizes have been held to those of the file
        reasons.update(_of_sizes(runtime, options))
        if options.vocab and options.vocab > header.sizes.vocab:
            if loaded_tokenizer and (
                "vocab" in excused or _fillable_vocab(runtime, source, options) > header.sizes.vocab
            ):
                reasons["vocab"] = f"{options.tokenizer} has {header.sizes.vocab:,} tokens"
            else:
                monitor.note(f"The data fills only {header.sizes.vocab:,} tokens of --vocab {options.vocab}.")
    _refuse(reasons, excused, options, monitor)


def _fillable_vocab(runtime: Runtime, source: Source, options: TrainOptions) -> int:
    """What a new tokenizer would reach. If the same command wrote the --tokenizer file, the cache has the answer."""
    memory, masked = MemoryBudget(options, runtime.backend).spare, bool(runtime.plugin.masked)
    corpus = prepare(source, tokenizer=None, vocab=options.vocab, threads=options.threads, memory=memory, masked=masked)
    return corpus.tokenizer.vocab_size


def _refuse(reasons: Mapping[str, str], excused: Collection[str], options: ModelOptions, monitor: Monitor) -> None:
    for name in filter(options.given().__contains__, reasons):
        if name not in excused:
            raise UzaleatError(f"{flag(name)} would do nothing, since {reasons[name]}; leave it out")
        monitor.note(f"{flag(name)} does nothing, since {reasons[name]}.")


def _excused(runtime: Runtime, options: ModelOptions, is_pretrained: bool = False) -> set[str]:
    """The flags of commands that are written alike for every model. They are accepted, with a note."""
    given = set(options.given())
    if given >= {"context", "batch", "lr", "seed"} and (is_pretrained or given >= SHAPE):  # as `Repeat` prints it
        return given - {"optimizer", "objective", "system", "freeze", "replay", *LORA}
    if runtime.plugin.declares_nothing and runtime.source.language == "native":  # a command of the C++ uzaLEAT
        return {*vars(Sizes()), *KEYS, "holdout"}
    return {"hidden", "layers"} if given >= SHAPE else set()


def _of_sizes(runtime: Runtime, options: ModelOptions) -> Reasons:
    for name in PLUGIN_SIZES:
        if getattr(options, name) and not uses_size(
            runtime, name, {n: x for n, x in options.settings.items() if n in runtime.plugin.settings}
        ):
            yield name, f"{runtime.source.name} does not use that size"


def _of_data(source: Source, options: TrainOptions) -> Reasons:
    if set(options.given()) & {*KEYS, "encoding"}:
        paths = (*source.paths, *[str(options.holdout)] * (options.holdout is not None))
        formats = {file.format for file in replace(source, paths=paths).find()[0]}
        is_text = formats and formats <= {"text", *DOCUMENT_FORMATS} and all(x.pack == HOST for x in source.readers())
        if is_text and not holds_export(replace(source, paths=paths)):
            yield from dict.fromkeys(KEYS, "the data is plain text, which has no columns").items()
        if formats == {"parquet"}:
            yield "encoding", "the text in Parquet is always UTF-8"


def _of_learning(runtime: Runtime, options: TrainOptions) -> Reasons:
    name, plugin = runtime.source.name, runtime.plugin
    if not runtime.has_optimizer:
        rule = "model_train_batch" if runtime.takes_batches else "model_train_step"
        own = f"it is for the host's optimiser, and {name} has its own"
        yield from dict.fromkeys(
            ["optimizer", "objective", "freeze", "clip", *["weight_decay"] * bool(options.weight_decay)], own
        ).items()
        if "learning_rate" not in plugin.arguments(rule):
            yield from dict.fromkeys(["lr", "schedule", "warmup"], f"{rule} of {name} takes no learning_rate").items()
    if not (runtime.can_score or "model_load_holdout" in plugin):
        yield "holdout", f"{name} has neither model_score nor model_load_holdout"
    if options.precision in ("half", "int8") and not (plugin.is_forward_pass or "model_attach" in plugin):
        yield "precision", f"{name} does its own arithmetic"


def _of_records(runtime: Runtime, data: TrainingData, options: TrainOptions) -> Reasons:
    if options.system and not data.train.dialogue_share:
        yield "system", "an encoder has no turns" if runtime.plugin.masked else "the data has no dialogues"
    if not data.train.dialogue_share:
        yield from dict.fromkeys(["template", "template_set"], "the data has no dialogues").items()
    elif "model_load_holdout" in runtime.plugin:
        yield "template", f"{runtime.source.name} is given its held-out records as ChatML has them"
    if not (runtime.can_score and data.held_out):
        reason = (
            "no data is held out (--holdout names some)"
            if runtime.can_score
            else f"{runtime.source.name} has no model_score"
        )
        yield from dict.fromkeys(["patience", *["eval_every"] * bool(options.eval_every)], reason).items()
    elif options.eval_every == 0:
        yield "patience", "--eval-every 0 validates only at the end"


def uses_size(runtime: Runtime, name: str, settings: Mapping[str, Setting]) -> bool:
    """Of a model that has started, with the user's `settings`. True where only the plugin could tell."""
    source = runtime.source
    if source.pack == "uzaleat" and name in GUTR_NAMES:  # they all do, and a trace would delay the first step
        return True
    if runtime.plugin.is_forward_pass and not runtime.plugin.working_hooks:
        given = _structure(runtime)
        others = (replace(runtime.sizes, **{name: size}) for size in (1, 2 * getattr(runtime.sizes, name)))
        return any(_structure_at(sizes, runtime, settings) != given for sizes in others if sizes != runtime.sizes)
    if source.gutr and not source.imported_models:
        words = re.findall(r"\w+", "\n".join([source.gutr, *source.imports.values()]))
        return name in words or GUTR_NAMES.get(name) in words
    return "model_set" in runtime.plugin or INIT_NAMES.get(name, name) in runtime.plugin.arguments("model_init")


def _structure_at(sizes: Sizes, runtime: Runtime, settings: Mapping[str, Setting]) -> object:
    """None where the model refuses these sizes. It is only traced, and takes no memory for weights."""
    try:
        with open_runtime(runtime.source, runtime.backend) as other:
            other.start(sizes, settings, seed=0)
            return _structure(other)
    except UzaleatError:
        return None


def _structure(runtime: Runtime) -> object:
    """Equal for two models that start alike and compute the same."""
    trace = runtime.require_engine("tracing").trace
    starts = [weight.initial for weight in trace.own_weights]
    results = [*trace.for_training(), *(start.values for start in starts)]
    steps = Body.between([], [result for result in results if result is not None]).steps
    return (
        runtime.plugin.defaults,
        [replace(start, values=None) for start in starts],
        [((op.array.shape, op.array.tobytes()) if isinstance(op, Constant) else op, inputs) for op, inputs in steps],
    )
