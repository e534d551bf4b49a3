"""The tensor functions of docs/ops.md and the ops of installed packs, for a model that is written in Python."""

import functools
import linecache
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from uzaleat.graph import FUNCTIONS, TOKENS, Tensor, traced_at
from uzaleat.graph.packs.definition import PackOp
from uzaleat.graph.packs.functions import find_function

__all__ = ["TOKENS", "PackOp", "Tensor", *FUNCTIONS]


class _Line(NamedTuple):
    filename: str
    number: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.number}"

    def lines(self) -> str:
        return str(self)

    def explain(self, message: str) -> str:
        return f"{self}: {message}\n    {linecache.getline(*self).strip()}".rstrip()


@functools.cache
def __getattr__(name: str) -> Callable[..., Any]:
    """Each function notes its caller's line, for faults that are found only when the whole graph is there."""
    if name.startswith("_") or not (function := find_function(name)):
        message = f"uzaleat.ops has no function {name!r}, and no installed pack has such an op"
        raise AttributeError(message, name=name, obj=sys.modules[__name__])

    @functools.wraps(function)
    def placed(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        with traced_at(_Line(caller.f_code.co_filename, caller.f_lineno)):
            return function(*args, **kwargs)

    return placed


def __dir__() -> list[str]:
    return __all__
