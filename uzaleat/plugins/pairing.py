"""Two texts that one model reads side by side, as guidance needs."""

from collections.abc import Sequence
from typing import Protocol

from uzaleat.engine import Continuation
from uzaleat.engine.decoder import Decoder
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.reader import Reader, Window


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
