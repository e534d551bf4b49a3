"""Decides a new run's TrainConfig: the user's word first, then the model's, then the host's."""

import os
from dataclasses import replace
from typing import Any

from uzaleat.config import DATA, UNSTORED, Length, Origin, TrainConfig
from uzaleat.data import Documents, Source
from uzaleat.engine import Adapter, OptimizerSettings
from uzaleat.evaluation import Question, questions_in
from uzaleat.modelfile.header import Header
from uzaleat.monitor import Monitor
from uzaleat.objectives import Objective, objective_for
from uzaleat.optimizers import AdamW, Optimizer
from uzaleat.options import TrainOptions
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.sizes import Sizes, fixed_sizes
from uzaleat.tokenizer import Tokenizer
from uzaleat.training.general_prompts import are_general, general_prompts
from uzaleat.training.plan import sizing
from uzaleat.training.plan.components import ComponentChoice
from uzaleat.training.plan.datasets import TrainingData
from uzaleat.training.plan.prefixes import counted_share

RATE_AT_64 = 0.003  # for a forward pass that declares none; wider ones get less
LORA_RATE_AT_8 = 0.001  # a higher rank gets less, as its square root
STATE_RATE = 0.3  # docs/state-tuning.md has the sweep
TUNING_SLOWDOWN = 5  # of all the weights, beside learning from nothing
TUNING_WARMUP = 0.05
REPLAY = 0.25
MOSTLY = 0.5
ODD_RATE = 3  # times an optimiser's own default, or that share of it
SHAPE = "hidden", "layers", "vocab", "context"

# The host cannot know what a five-function plugin costs, so it gets the C++ uzaLEAT's defaults, which Sizes has too.
PLAIN_DEFAULTS = {**vars(Sizes()), "batch": 8, "lr": 0.0001}
PLAIN_LENGTH = Length("epochs", 3)

# The options that are taken as they are given.
AS_GIVEN = (
    "batch",
    "replay",
    "seed",
    "shuffle_buffer",
    "lr",
    "schedule",
    "warmup",
    "weight_decay",
    "clip",
    "eval_every",
    "patience",
)


def defaults_of(runtime: Runtime) -> dict[str, Any]:
    plugin = runtime.plugin
    return plugin.defaults if plugin.is_forward_pass else PLAIN_DEFAULTS | plugin.defaults


def default_rate(runtime: Runtime) -> float:
    return float(f"{defaults_of(runtime).get('lr', RATE_AT_64 * min(1, 64 / runtime.sizes.hidden) ** 0.5):.3g}")


def optimizer_settings(runtime: Runtime) -> OptimizerSettings:
    """The model's own, for a few steps outside a run."""
    declared = runtime.plugin.defaults
    adamw = AdamW(**{name: declared[name] for name in ("beta1", "beta2") if name in declared})
    return OptimizerSettings(adamw, declared.get("weight_decay", 0.0), declared.get("clip", 1.0))


def of_command(source: Source, options: TrainOptions) -> dict[str, Any]:
    """The fields that each command gives again, since a model file holds no folder and nothing unstored."""
    given = options.given() | {name: value for name, value in vars(source).items() if name in DATA and value}
    names = (*DATA, "continue_from", "keep_samples", "memory", *UNSTORED)
    return {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in given.items() if name in names}


def decide(
    runtime: Runtime,
    header: Header,
    source: Source,
    data: TrainingData,
    options: TrainOptions,
    budget: sizing.Budget,
    components: ComponentChoice,
    vocab: int | None,
    monitor: Monitor,
) -> TrainConfig:
    """The memory plan and the device come afterwards. `vocab` is what a new tokenizer was asked for."""
    declared, rate = runtime.plugin.defaults, default_rate(runtime)
    sizes = replace(runtime.sizes, context=runtime.context)
    falls = runtime.plugin.is_forward_pass or "lr" in declared
    values: dict[str, Any]
    if header.origin:  # a model's own defaults are for learning from nothing
        declared = {name: value for name, value in declared.items() if name == "clip"}
        usual = objective_for(budget.documents.grouped)
        budget = replace(budget, habits=usual.habits or sizing.FINE_TUNING, counted_share=_counted(runtime, data.train))
        lora = header.adapter and max(LORA_RATE_AT_8, rate) * (8 / header.adapter.rank) ** 0.5
        tuning = STATE_RATE if header.first_state == "learning" else lora or rate / TUNING_SLOWDOWN
        values = {"lr": float(f"{tuning:.2g}"), "warmup": TUNING_WARMUP, "even_rates": True}
        values |= _of_pretrained(header, options, runtime.context)
    else:
        values = {"weight_decay": sizing.weight_decay_for(budget, sizes, rate)} | _of_new_model(header, vocab)
        values |= {name: declared[name] for name in ("weight_decay", "warmup") if name in declared} | {"lr": rate}
    values |= {"length": budget.length_for(sizes), "batch": budget.batch_for(sizes), "clip": declared.get("clip", 1.0)}
    if is_tuned_to_write(header, runtime, data.train):
        values |= _of_replay(header, data, runtime.context, options, budget.counted_share, monitor)
        values |= _of_open_end(header, data, options)
    origins: dict[str, Origin] = dict.fromkeys([*declared, *header.settings], "model")
    config = TrainConfig(**values, schedule="wsd" if falls else "constant", origins=origins)
    config = config.changed(records=budget.documents.grouped)
    config = config.changed("user", freeze=options.freeze) if options.freeze else config
    config = components.apply(config, runtime, header.settings, declared)

    if header.runs or header.origin:  # from nothing, there is nothing for a high rate to spoil
        factor = config.objective.build(Objective).default_lr_factor if config.objective else 1
        config = config if factor == 1 else config.changed("default", lr=float(f"{config.lr * factor:.2g}"))
    if not (optimizer := config.optimizer):
        config = config.changed(weight_decay=0.0)
    elif (factor := optimizer.build(Optimizer).default_lr_factor) != 1:  # the weights decay as fast as before
        lr, weight_decay = (float(f"{x:.3g}") for x in (config.lr * factor, config.weight_decay / factor))
        config = config.changed("default", lr=lr, weight_decay=weight_decay)
        if options.lr and not 1 / ODD_RATE < options.lr / lr < ODD_RATE:  # as from a config that was written for AdamW
            monitor.warning(f"--lr is {options.lr:g}, and the default of {optimizer.name} here is {lr:g}")
    given = options.given()
    config = config.changed("user", **{n: given[n] for n in AS_GIVEN if n in given}, **of_command(source, options))
    config = config.changed(warmup=warmup_steps(config.warmup)) if config.open_ended else config
    return config.marked("user", *given.keys() - {"settings"}, *["length"] * bool(Length.asked_by(options)))


def _counted(runtime: Runtime, documents: Documents) -> float:
    shares = isinstance(runtime, EngineRuntime) and runtime.engine.trace.shares_prefixes
    is_dialogue = documents.dialogue_share > MOSTLY and not documents.grouped
    return counted_share(documents, runtime.context) if shares and is_dialogue else 1.0


def is_tuned_to_write(header: Header, runtime: Runtime, documents: Documents) -> bool:
    """Whether it is a pretrained model that learns to write, and that the engine alone runs."""
    writes = objective_for(documents.grouped).output == "logits" and not runtime.plugin.masked
    return bool(header.origin) and writes and runtime.plugin.is_forward_pass and not runtime.plugin.working_hooks


def some_questions(documents: Documents, tokenizer: Tokenizer, context: int, limit: int) -> list[Question]:
    """From dialogues that fit, in a time and memory that do not grow with the data. Of little, all are looked at."""
    sample = documents.sample(2 * sizing.RECITING_TOKENS, context)
    return questions_in(sample, tokenizer, limit) if len(sample) else []


def warmup_steps(warmup: float) -> float:
    """For an open-ended run, which has no length to take a share of."""
    return warmup if warmup >= 1 else round(warmup * sizing.USUAL_STEPS)


def _of_replay(
    header: Header, data: TrainingData, context: int, options: TrainOptions, counted: float, monitor: Monitor
) -> dict[str, Any]:
    is_as_published = data.train.grouped and options.objective
    if options.replay is not None or is_as_published or not (data.train.dialogue_share > MOSTLY and header.knows_turns):
        return {}
    questions = some_questions(data.train, data.tokenizer, context, len(general_prompts().replayed))
    if not are_general([question.text for question in questions], data.tokenizer):
        return {"replay": float(f"{REPLAY * counted / (1 - REPLAY + REPLAY * counted):.2g}")}
    monitor.note(
        "These prompts are about anything, so their answers will set how it replies to all, and nothing is replayed; "
        f"--replay {REPLAY} would hold it to its old ways."
    )
    return {"replay": 0.0}


def _of_open_end(header: Header, data: TrainingData, options: TrainOptions) -> dict[str, Any]:
    """Preferences are never learned by heart, and nor is a little plain text; so those keep a length."""
    can_tell = data.train.dialogue_share > MOSTLY or (data.held_out and not data.is_for_reciting)
    if Length.asked_by(options) or data.train.grouped or not can_tell:
        return {}
    last = header.runs[-1] if header.runs else None
    goes_on = last and last.config.open_ended and data.is_same_as(last.fingerprint)  # it may have seen only a part
    seed = (last.config.seed + 1) % 2**31 if last and goes_on else 0
    return {"open_ended": True, "length": Length("time", sizing.FINE_TUNING.seconds), "seed": seed}


def _of_new_model(header: Header, vocab: int | None) -> dict[str, Any]:
    sizes = vars(header.sizes) | {"vocab": max(vocab or 0, header.sizes.vocab)}  # small data may not have filled it
    is_stored = header.runs and header.source.language == "gutr" and not header.source.pack  # its file may be gone
    return dict([header.source.option] * (not is_stored)) | {
        "sizes": {name: size for name, size in sizes.items() if name in SHAPE or size != getattr(Sizes, name)},
        "settings": dict(header.settings),
    }


def _of_lora(adapter: Adapter) -> dict[str, Any]:
    """A dropout of 0 is shown only where it overrules that of an adapter that was read."""
    dropout = adapter.dropout if adapter.dropout or adapter.origin else None
    return {
        "lora": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_targets": (*adapter.targets,),
        "lora_dropout": dropout,
    }


def _of_pretrained(header: Header, options: TrainOptions, context: int) -> dict[str, Any]:
    is_first = options.from_ is not None and options.start_path is None
    tunes_state = header.first_state == "learning"
    is_edited = is_first and options.names_code
    needs_code = is_edited or (header.source.language != "gutr" and not header.source.pack)
    return dict([header.source.option] * needs_code) | {
        "from_": str(options.from_) if is_first else None,
        "adapter": str(options.adapter) if is_first and options.adapter is not None else None,
        "sizes": fixed_sizes(replace(options, context=None, vocab=None), {}) if is_edited else {},
        **(_of_lora(header.adapter) if header.adapter and not tunes_state else {}),
        "state_tuning": tunes_state,
        "context": context,
        "settings": {name: value for name, value in options.settings.items() if name in header.settings},
    }
