"""Keeps a model's decode state in step with a growing list of tokens."""

from collections.abc import Callable, Sequence

import numpy as np

from uzaleat.batch import Ids
from uzaleat.plugins.hookspecs import Reals


class Reader:
    def __init__(self, read: Callable[[Ids, int], Reals], context: int) -> None:
        self._read, self._context = read, context
        self._first = 0  # where in the tokens the state begins
        self._held: list[int] = []

    def logits_after(self, tokens: Sequence[int]) -> Reals:
        """Reads only what is new since the last call. Past the context, it starts again from the last half."""
        held, self._held = self._held, []  # if the model fails or is interrupted, its state is unknown
        window = list(tokens[self._first :])
        if not held or window[: len(held)] != held or len(window) == len(held):
            self._first = max(0, len(tokens) - self._context)
            held, window = [], list(tokens[self._first :])
        elif len(window) > self._context:
            self._first = len(tokens) - max(self._context // 2, min(len(window) - len(held), self._context))
            held, window = [], list(tokens[self._first :])
        logits = self._read(np.array(window[len(held) :], np.int32), len(held))
        self._held = window
        return logits

    def forget(self) -> None:
        """For when the weights have changed, or the next tokens are another text."""
        self._held = []
