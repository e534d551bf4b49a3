"""What the user is told before the first step."""

import shlex
from pathlib import Path

from uzaleat.config import KEYS, flags_of
from uzaleat.config_file import write_config
from uzaleat.data.labels import in_order
from uzaleat.data.labels import listed as listed_labels
from uzaleat.data.store import LABELLED
from uzaleat.monitor import Monitor
from uzaleat.objectives import BY_RECORDS
from uzaleat.options import TrainOptions, clock
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.plugins.runtime import missing_extensions
from uzaleat.training.plan import sizing
from uzaleat.training.plan.setup import Plan
from uzaleat.training.plan.weight_names import listed, matched

SMALL_CHAT_MODEL, SMALL_ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"


def announce(plan: Plan, options: TrainOptions, monitor: Monitor) -> None:
    header, data, runtime = plan.header, plan.data, plan.runtime
    task, choices = plan.objective.task, plan.run.config.options()
    kept = data.train.grouped
    learned, unseen = (part and (len(part) if kept else part.tokens) for part in (data.train, data.held_out))
    held = f"{unseen:,} held out" if unseen else "none held out, so validation is off"
    labels = f" with {len(data.train.store.labels):,} labels" * (kept == LABELLED)
    monitor.note(f"Data: {learned:,} {kept or 'tokens'}{labels}, {held}.")
    if kept == LABELLED:
        monitor.note(f"Labels: {listed_labels(in_order(data.train.store.labels))}.")
    for line in data.duplicate_notes():
        monitor.note(line)
    engine = runtime.engine if isinstance(runtime, EngineRuntime) else None
    is_partial = header.adapter or header.first_state != "zero" or plan.run.config.freeze
    learning = f", of which {engine.learning_parameters:,} learn" if engine and is_partial else ""
    size = f", {header.parameters:,} parameters{learning}, on {runtime.backend.name}" if header.parameters else ""
    monitor.note(f"Model: {header.source.name}{size}.")
    if engine and (patterns := plan.run.config.freeze):
        monitor.note(f"Frozen: {listed(matched(engine.trace, patterns))}.")
    monitor.note(f"Choices: {shlex.join(flags_of(choices))}")
    if options.write_config is not None and not (plan.resumed_from and Path(options.write_config).exists()):
        write_config(plan.run.config, Path(options.write_config))
        monitor.note(f"Wrote them all to {options.write_config}, for --config.")
    for hook, cost in missing_extensions(runtime, in_training=True).items():
        monitor.note(f"It has no {hook}, so {cost}.")
    if cut := data.train.cut_dialogues(runtime.context):
        fate, what = "shortened" if task == "choice" or kept else "read in parts", kept or "sequences"
        monitor.note(f"{cut:,} of {len(data.train):,} {what} are longer than the context, and are {fate}.")
    if plan.objective.summary:
        monitor.note(plan.objective.summary)
    if plan.run.config.open_ended:
        goal = "it knows the answers" if data.is_for_reciting or not data.held_out else "held-out data stops gaining"
        monitor.note(f"It trains until {goal}, and for {clock(plan.run.config.length.amount)} at most.")
    for warning in plan.objective.warnings(data.train):
        monitor.warning(warning)
    for kind in data.keepable if task == "next" and runtime.has_optimizer and not options.objective else ():
        if (other := BY_RECORDS[kind]).output == "logits":
            monitor.note(
                f"Of the {kind}, it learns only the good answers; --objective {other.task} compares good with bad."
            )
    if task == "masked" and data.has_answers:
        monitor.warning(
            "an encoder reads prompts and answers as plain text. To learn to choose, it needs a list of options: "
            '{"prompt": "...", "options": ["...", "..."], "answer": 0}'
            + ". If the answers are labels, give --objective classify" * (LABELLED in data.keepable)
            + ". To embed each prompt near its answer, give --objective embed"
        )
    if 0 < data.train.choices < len(data.train):
        monitor.warning(f"{len(data.train) - data.train.choices:,} records have no options, and are not learned from")
    if data.train.tokens < sizing.LANGUAGE_TOKENS and not (header.step or header.origin or header.tokenizer.bare):
        tuning = {name: value for name, value in choices.items() if name in ("data", "encoding", "system", *KEYS)}
        tuning |= {"from_": SMALL_CHAT_MODEL if task == "next" else SMALL_ENCODER, "lora": 8, "model": "tuned.uleat"}
        monitor.warning(
            "this is too little data to learn a language from: the model will copy its look, and may recite it. "
            f"To teach it to a model that knows English: {shlex.join(['uzaleat', 'train', *flags_of(tuning)])}"
        )
