"""Drives a plugin that has only the five functions, and catches its mistakes."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from uzaleat.batch import Batch
from uzaleat.plugins.hookspecs import Metrics
from uzaleat.plugins.plugin import Hooks
from uzaleat.tracebacks import PluginError

SLACK = 4096  # tokens after the output's end, so that a plugin that writes too many harms nothing
UNTOUCHED = -(2**31)


def checked_loss(hooks: Hooks, hook: str, loss: object) -> float:
    if not isinstance(loss, int | float | np.floating):
        raise PluginError(hooks.name, f"in {hook}", f"returned {loss!r:.40}, where the loss was expected")
    return float(loss)


def train_by_sequence(hooks: Hooks, batch: Batch, rate: float, metrics: Metrics) -> float:
    """One call for each sequence. Gives the mean loss over all their tokens."""
    total = 0.0
    for start, end in pairwise(batch.bounds.tolist()):
        loss = hooks.call(
            "model_train_step",
            input=batch.inputs[start:end],
            target=batch.targets[start:end],
            seq_len=end - start,
            learning_rate=rate,
            metrics=metrics,
        )
        total += checked_loss(hooks, "model_train_step", loss) * (end - start)
        if not math.isfinite(total):
            break
    return total / len(batch.inputs)


def generate_at_once(
    hooks: Hooks, prompt: Sequence[int], max_tokens: int, temperature: float, top_p: float, vocab: int
) -> list[int]:
    def mistake(what: str) -> PluginError:
        return PluginError(hooks.name, "in model_generate", what)

    room = np.full(max_tokens + SLACK, UNTOUCHED, np.int32)
    count = hooks.call(
        "model_generate",
        prompt=np.array(prompt, np.int32),
        prompt_len=len(prompt),
        output=room[:max_tokens],
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
    )
    if not isinstance(count, int | np.integer) or count < 0:
        raise mistake(f"returned {count!r:.40}, where the number of tokens written was expected")
    if count > max_tokens or (room[max_tokens:] != UNTOUCHED).any():
        written = max(int(count), int(np.flatnonzero(room != UNTOUCHED).max(initial=0)) + 1)
        raise mistake(f"gave too many tokens: {written:,}, where max_tokens is {max_tokens:,}")
    tokens: list[int] = room[:count].tolist()
    if UNTOUCHED in tokens:
        raise mistake(f"said that it wrote {count:,} tokens, but wrote {tokens.index(UNTOUCHED):,}")
    if outside := [token for token in tokens if not 0 <= token < vocab]:
        raise mistake(f"gave the id {outside[0]:,}, which is outside the vocabulary of {vocab:,} tokens")
    return tokens
