"""Errors that show where they happened.

Code that does not know its place in the program (operators, builtins, the graph) raises a plain `UzaleatError`.
The interpreter catches it at the innermost node and raises a `GutrError` instead.
"""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.gutr.source import Place, printable

_CALLS_SHOWN_AT_EACH_END = 4
_LONGEST_NAME = 60


class GutrError(UzaleatError):
    """A mistake in a GUTR program. Its text is the whole diagnostic."""


class Frame(NamedTuple):
    """A call in progress."""

    function: str
    called_at: Place | None  # None if the host called
    verb: str = "called"

    def __str__(self) -> str:
        return f"  in {self.function}" + (f", {self.verb} at {self.called_at}" if self.called_at else "")


class Origin(NamedTuple):
    """A place, and the calls that led to it, the innermost first. Tensors keep one, for faults found after tracing."""

    place: Place
    frames: tuple[Frame, ...] = ()

    def __str__(self) -> str:
        return str(self.place)

    def lines(self) -> str:
        places = [str(place).split(":")[:-1] for place in (self.place, *(f.called_at for f in self.frames)) if place]
        return " < ".join(":".join(at) if not n or at[:-1] != places[0][:-1] else at[-1] for n, at in enumerate(places))

    def explain(self, message: str) -> str:
        chain = [str(frame) for frame in self.frames]
        shown = _CALLS_SHOWN_AT_EACH_END
        if len(chain) > 2 * shown + 1:
            chain[shown:-shown] = [f"  ... {len(chain) - 2 * shown} more calls ..."]
        return printable("\n".join([f"{self.place}: {message}", self.place.excerpt(), *chain]))


def error_at(place: Place, message: str, frames: tuple[Frame, ...] = ()) -> GutrError:
    return GutrError(Origin(place, frames).explain(message))


def quoted(text: str) -> str:
    """A name or a scrap of a program, fit for a message."""
    return f"`{text}`" if len(text) <= _LONGEST_NAME else f"`{text[:_LONGEST_NAME]}...`"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to end a message with, if a known name is near `name`."""
    by_lower_case = {candidate.lower(): candidate for candidate in known if len(candidate) <= _LONGEST_NAME}
    nearest = difflib.get_close_matches(name[:_LONGEST_NAME].lower(), by_lower_case, n=1, cutoff=0.65)
    return f". Did you mean `{by_lower_case[nearest[0]]}`?" if nearest else ""


def choices(name: str, known: Iterable[str]) -> str:
    """As `suggestion`, but for a short list of names, which is given if none is near."""
    names = list(known)
    listed = ", ".join(map(quoted, names[:20])) + (", ..." if names[20:] else "")
    return suggestion(name, names) or (f". Choose from {listed}" if names else "")
