"""What the user is told before the first step."""

import shlex
from itertools import pairwise

from uzaleat.monitor import Monitor
from uzaleat.plugins.plugin import missing_extensions
from uzaleat.training.plan import sizing
from uzaleat.training.plan.datasets import KEY_FLAGS
from uzaleat.training.plan.setup import Prepared

DATA_FLAGS = ("--data", "--encoding", *KEY_FLAGS)
SMALL_CHAT_MODEL, SMALL_ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"


def announce(prepared: Prepared, monitor: Monitor) -> None:
    stored, data = prepared.stored, prepared.data
    held = f"{data.held_out.tokens:,} held out" if data.held_out else "none held out, so validation is off"
    monitor.note(f"Data: {data.train.tokens:,} tokens, {held}.")
    for line in data.duplicate_notes():
        monitor.note(line)
    model = prepared.model
    learning = f", of which {model.engine.learning_parameters:,} learn" if model.engine and stored.adapter else ""
    size = f", {stored.parameters:,} parameters{learning}, on {model.backend.name}" if stored.parameters else ""
    monitor.note(f"Model: {stored.source.name}{size}.")
    monitor.note(f"Choices: {shlex.join(stored.runs[-1].choices)}")
    for hook, cost in ({} if model.masked else missing_extensions(model.hooks, in_training=True)).items():
        monitor.note(f"It has no {hook}, so {cost}.")
    if cut := data.train.cut_dialogues(model.context):
        fate = "shortened" if data.train.choices else "read in parts"
        monitor.note(f"{cut:,} of {len(data.train):,} records are longer than the context, and are {fate}.")
    if model.masked:
        monitor.note(f"It learns to {'choose among options' if data.train.choices else 'fill in masked tokens'}.")
    if model.masked and data.has_answers and not data.train.choices:
        monitor.warning(
            "an encoder reads prompts and answers as plain text. To learn to choose, it needs a list of options: "
            '{"prompt": "...", "options": ["...", "..."], "answer": 0}'
        )
    if 0 < data.train.choices < len(data.train):
        monitor.warning(f"{len(data.train) - data.train.choices:,} records have no options, and are not learned from")
    if data.train.tokens < sizing.LANGUAGE_TOKENS and not (stored.step or stored.origin or stored.tokenizer.bare):
        paths = [part for pair in pairwise(stored.runs[-1].flags) if pair[0] in DATA_FLAGS for part in pair]
        base = ["--from", SMALL_ENCODER if model.masked else SMALL_CHAT_MODEL, "--lora", "8", "--model", "tuned.uleat"]
        monitor.warning(
            "this is too little data to learn a language from: the model will copy its look, and may recite it. "
            f"To teach it to a model that knows English: {shlex.join(['uzaleat', 'train', *paths, *base])}"
        )
