"""Keeps a model's decode state, such as its KV cache, in step with a growing text, or with two for guidance."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from uzaleat.batch import Ids
from uzaleat.engine import Continuation
from uzaleat.engine.decoder import Decoder
from uzaleat.plugins.hookspecs import Reals


class Window:
    """The tokens that a decode state holds."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._skipped = 0  # tokens that the state leaves out
        self._held: list[int] = []

    @contextmanager
    def moving(self, tokens: Sequence[int], kept: int = 0) -> Iterator[tuple[int, Ids]]:
        """The position to read from, and what is new there. Past the context, it starts again from the last half.

        The first `kept` tokens always stay, as far as they fit in half the context.
        """
        held, self._held = self._held, []  # if the model fails or is interrupted, its state is unknown
        kept, excess = min(kept, self._context // 2), max(0, len(tokens) - self._context)

        def skipping(count: int) -> list[int]:
            self._skipped = count
            return [*tokens[:kept], *tokens[kept + count :]]

        window = skipping(self._skipped if excess else 0)
        if not held or window[: len(held)] != held or len(window) == len(held):
            held, window = [], skipping(excess)
        elif len(window) > self._context:
            room = self._context - kept
            recent = max(room // 2, min(len(window) - len(held), room))
            held, window = [], skipping(len(tokens) - kept - recent)
        yield len(held), np.array(window[len(held) :], np.int32)
        self._held = window

    def forget(self) -> None:
        """For when the weights have changed, or the next tokens are another text."""
        self._held = []


class Reader(Window):
    def __init__(self, read: Callable[[Ids, int], Reals], context: int) -> None:
        super().__init__(context)
        self._read = read

    def logits_after(self, tokens: Sequence[int], kept: int = 0) -> Reals:
        with self.moving(tokens, kept) as (position, new):
            return self._read(new, position)


class Pair(Protocol):
    def logits_after(self, first: Sequence[int], second: Sequence[int], kept: int) -> Sequence[Reals] | Reals:
        """As Reader's, for each. `kept` is for the first."""


class SlotPair:
    """In two of the engine's decode slots, with one pass for both."""

    def __init__(self, decoder: Decoder, reach: int) -> None:
        self._decoder, self._windows = decoder, (Window(reach), Window(reach))

    def logits_after(self, first: Sequence[int], second: Sequence[int], kept: int) -> Reals:
        with self._windows[0].moving(first, kept) as one, self._windows[1].moving(second) as other:
            return self._decoder.logits([Continuation(0, *one), Continuation(1, *other)])


class ReaderPair:
    """A plugin's own model_logits keeps one text, so a second instance of the plugin reads the other."""

    def __init__(self, reader: Reader, other: Reader) -> None:
        self._readers = reader, other

    def logits_after(self, first: Sequence[int], second: Sequence[int], kept: int) -> Sequence[Reals]:
        return self._readers[0].logits_after(first, kept), self._readers[1].logits_after(second)
