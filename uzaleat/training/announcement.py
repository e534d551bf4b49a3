"""What the user is told before the first step."""

import shlex

from uzaleat.monitor import Monitor
from uzaleat.plugins.extensions import missing_extensions
from uzaleat.training import sizing
from uzaleat.training.setup import Prepared


def announce(prepared: Prepared, monitor: Monitor) -> None:
    stored, data = prepared.stored, prepared.data
    held = f"{data.held_out.tokens:,} held out" if data.held_out else "none held out, so validation is off"
    monitor.note(f"Data: {data.train.tokens:,} tokens, {held}.")
    size = f", {stored.parameters:,} parameters, on {prepared.model.backend.name}" if stored.parameters else ""
    monitor.note(f"Model: {stored.source.name}{size}.")
    monitor.note(f"Choices: {shlex.join(stored.runs[-1].choices)}")
    for hook, cost in missing_extensions(prepared.model.hooks, in_training=True).items():
        monitor.note(f"It has no {hook}, so {cost}.")
    if cut := data.train.cut_dialogues(stored.sizes.context):
        monitor.note(f"{cut:,} of {len(data.train):,} records are longer than the context, and are read in parts.")
    if data.train.tokens < sizing.LANGUAGE_TOKENS and not stored.step and not stored.tokenizer.bare:
        monitor.warning(
            "this is too little data to learn a language from: the model will copy its look, and may recite it"
        )
