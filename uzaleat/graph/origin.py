"""Where in a model's source a tensor was made, and the errors that point there."""

import linecache
import sys
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from uzaleat.errors import UzaleatError


class Origin(Protocol):
    """A place in a model's source. Its `str` is FILE:LINE:COLUMN."""

    def explain(self, message: str) -> str:
        """The whole diagnostic for a fault at this place."""

    def lines(self) -> str:
        """FILE:LINE, and the lines whose calls led there."""


class GraphError(UzaleatError):
    """Tensors or arguments that an op cannot take."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(origin.explain(message) if origin else message)
        self.origin = origin


current_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


class traced_at:  # a class costs a third of what a generator does, and each node enters one
    """Marks the tensors that are built inside with `origin`."""

    def __init__(self, origin: Origin | None) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = current_origin.set(self._origin)

    def __exit__(self, *exception: object) -> None:
        current_origin.reset(self._token)


class PythonLine(NamedTuple):
    filename: str
    number: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.number}"

    def lines(self) -> str:
        return str(self)

    def explain(self, message: str) -> str:
        return f"{self}: {message}\n    {linecache.getline(*self).strip()}".rstrip()


def traced_at_caller() -> traced_at:
    """At the line that called the calling function, if that is a user's. Ours keep the origin that there is."""
    caller = sys._getframe(2)
    is_ours = caller.f_globals.get("__name__", "").startswith("uzaleat.")
    return traced_at(current_origin.get() if is_ours else PythonLine(caller.f_code.co_filename, caller.f_lineno))
