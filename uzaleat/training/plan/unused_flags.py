"""Refuses the flags that would do nothing for this model or this data."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from uzaleat.data import Source, prepare
from uzaleat.errors import UzaleatError
from uzaleat.graph.loops.body import Body
from uzaleat.graph.ops.leaves import Constant
from uzaleat.legacy.model_file import ForeignModel
from uzaleat.modelfile.header import StoredModel
from uzaleat.monitor import Monitor
from uzaleat.options import ModelOptions, Setting, TrainOptions, flag
from uzaleat.plugins.runtime import LiveModel, check_settings
from uzaleat.plugins.sizes import GUTR_NAMES, INIT_NAMES, Sizes
from uzaleat.training.plan.memory import MemoryBudget

SHAPE = {"hidden", "layers", "vocab", "context"}
PLUGIN_SIZES = [name for name in vars(Sizes()) if name not in ("vocab", "context")]  # the host itself uses those two
KEYS = ("text_key", "input_key", "output_key")

Reasons = Iterator[tuple[str, str]]  # an option's name, and why it would do nothing


def check_sizes(model: LiveModel, options: ModelOptions, monitor: Monitor) -> None:
    """Of a new model, for a command that takes no data."""
    _refuse(dict(_of_sizes(model, options)), _excused(model, options), options, monitor)


def check_flags(
    stored: StoredModel,
    model: LiveModel,
    source: Source,
    options: TrainOptions,
    loaded_tokenizer: bool,
    monitor: Monitor,
) -> None:
    """Of a run that is ready. `loaded_tokenizer` says that the --tokenizer file was there before it."""
    check_settings(model.source.name, options.settings, stored.settings)
    reasons = dict([*_of_data(source, options), *_of_learning(model, options)])
    excused = _excused(model, options, bool(stored.origin))
    if (run := stored.runs[-1]).step:  # the command that began a run resumes it
        excused |= {name for name in reasons if flag(name) in run.flags}
    if isinstance(stored, ForeignModel):
        reasons |= dict.fromkeys(PLUGIN_SIZES, f"{model.source.name} takes its sizes from its own file")
        excused |= set(PLUGIN_SIZES)
    elif not (stored.origin or stored.step):  # else the sizes have been held to those of the file
        reasons.update(_of_sizes(model, options))
        if options.vocab and options.vocab > stored.sizes.vocab:
            if loaded_tokenizer and (
                "vocab" in excused or _fillable_vocab(model, source, options) > stored.sizes.vocab
            ):
                reasons["vocab"] = f"{options.tokenizer} has {stored.sizes.vocab:,} tokens"
            else:
                monitor.note(f"The data fills only {stored.sizes.vocab:,} tokens of --vocab {options.vocab}.")
    _refuse(reasons, excused, options, monitor)


def _fillable_vocab(model: LiveModel, source: Source, options: TrainOptions) -> int:
    """What a new tokenizer would reach. If the same command wrote the --tokenizer file, the cache has the answer."""
    memory, masked = MemoryBudget(options, model.backend).spare, bool(model.masked)
    corpus = prepare(source, tokenizer=None, vocab=options.vocab, threads=options.threads, memory=memory, masked=masked)
    return corpus.tokenizer.vocab_size


def _given(options: ModelOptions) -> set[str]:
    return {name for name, value in vars(options).items() if value is not None and value is not False}


def _refuse(reasons: Mapping[str, str], excused: Collection[str], options: ModelOptions, monitor: Monitor) -> None:
    for name in filter(_given(options).__contains__, reasons):
        if name not in excused:
            raise UzaleatError(f"{flag(name)} would do nothing, since {reasons[name]}; leave it out")
        monitor.note(f"{flag(name)} does nothing, since {reasons[name]}.")


def _excused(model: LiveModel, options: ModelOptions, is_pretrained: bool = False) -> set[str]:
    """The flags of commands that are written alike for every model. They are accepted, with a note."""
    given = _given(options)
    if given >= {"context", "batch", "lr", "seed"} and (is_pretrained or given >= SHAPE):  # as `Repeat` prints it
        return given
    if model.declares_nothing and model.source.language == "native":  # a command of the C++ uzaLEAT
        return {*vars(Sizes()), *KEYS, "holdout"}
    return {"hidden", "layers"} if given >= SHAPE else set()


def _of_sizes(model: LiveModel, options: ModelOptions) -> Reasons:
    for name in PLUGIN_SIZES:
        if getattr(options, name) and not uses_size(model, name, options.settings):
            yield name, f"{model.source.name} does not use that size"


def _of_data(source: Source, options: TrainOptions) -> Reasons:
    if _given(options) & {*KEYS, "encoding"}:
        paths = (*source.paths, *[str(options.holdout)] * (options.holdout is not None))
        formats = {file.format for file in replace(source, paths=paths).find()[0]}
        if formats == {"text"}:
            yield from dict.fromkeys(KEYS, "the data is plain text, which has no columns").items()
        if formats == {"parquet"}:
            yield "encoding", "the text in Parquet is always UTF-8"


def _of_learning(model: LiveModel, options: TrainOptions) -> Reasons:
    name, hooks = model.source.name, model.hooks
    if model.learns_by_own_rule:
        rule = "model_train_batch" if model.takes_batches else "model_train_step"
        if options.weight_decay:
            yield "weight_decay", f"it is for the host's optimiser, and {name} has its own"
        if "learning_rate" not in hooks.arguments(rule):
            yield "lr", f"{rule} of {name} takes no learning_rate"
    if not (model.is_forward_pass or hooks.own & {"model_score", "model_load_holdout"}):
        yield "holdout", f"{name} has neither model_score nor model_load_holdout"
    if options.precision == "half" and not (model.engine or "model_attach" in hooks):
        yield "precision", f"{name} does its own arithmetic"


def uses_size(model: LiveModel, name: str, settings: Mapping[str, Setting]) -> bool:
    """Of a model that has started, with the user's `settings`. True where only the plugin could tell."""
    source = model.source
    if source.pack == "uzaleat" and name in GUTR_NAMES:  # they all do, and a trace would delay the first step
        return True
    if model.is_only_forward_pass:
        given = _structure(model)
        others = (replace(model.sizes, **{name: size}) for size in (1, 2 * getattr(model.sizes, name)))
        return any(_structure_at(sizes, model, settings) != given for sizes in others if sizes != model.sizes)
    if source.gutr and not source.imported_models:
        words = re.findall(r"\w+", "\n".join([source.gutr, *source.imports.values()]))
        return name in words or GUTR_NAMES.get(name) in words
    return "model_set" in model.hooks or INIT_NAMES.get(name, name) in model.hooks.arguments("model_init")


def _structure_at(sizes: Sizes, model: LiveModel, settings: Mapping[str, Setting]) -> object:
    """None where the model refuses these sizes. It is only traced, and takes no memory for weights."""
    try:
        with LiveModel(model.source, model.backend, lambda line: None) as other:
            other.start(sizes, settings, seed=0)
            return _structure(other)
    except UzaleatError:
        return None


def _structure(model: LiveModel) -> object:
    """Equal for two models that start alike and compute the same."""
    trace = model.require_engine("tracing").trace
    starts = [weight.initial for weight in trace.own_weights]
    results = [*trace.for_training(), *(start.values for start in starts)]
    steps = Body.between([], [result for result in results if result is not None]).steps
    return (
        model.defaults,
        [replace(start, values=None) for start in starts],
        [((op.array.shape, op.array.tobytes()) if isinstance(op, Constant) else op, inputs) for op, inputs in steps],
    )
