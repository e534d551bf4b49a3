"""The tensor functions of docs/ops.md and the ops of installed packs, for a model that is written in Python."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from uzaleat.graph import FUNCTIONS, TOKENS, Tensor
from uzaleat.graph.origin import traced_at_caller
from uzaleat.graph.packs.definition import PackOp, SequenceOp
from uzaleat.graph.packs.functions import find_function

__all__ = ["TOKENS", "PackOp", "SequenceOp", "Tensor", *FUNCTIONS]


@functools.cache
def __getattr__(name: str) -> Callable[..., Any]:
    """Each function notes its caller's line, for faults that are found only when the whole graph is there."""
    if name.startswith("_") or not (function := find_function(name)):
        message = f"uzaleat.ops has no function {name!r}, and no installed pack has such an op"
        raise AttributeError(message, name=name, obj=sys.modules[__name__])

    @functools.wraps(function)
    def placed(*args: Any, **kwargs: Any) -> Any:
        with traced_at_caller():
            return function(*args, **kwargs)

    return placed


def __dir__() -> list[str]:
    return __all__
