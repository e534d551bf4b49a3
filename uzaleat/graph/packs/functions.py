"""An op from a pack, as the function that a model calls."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from numbers import Integral
from typing import Any

from uzaleat.graph.ops.views import broadcast_to
from uzaleat.graph.origin import GraphError
from uzaleat.graph.packs.call import PackCall, PackRecurrence
from uzaleat.graph.packs.definition import MAX_STATE, PackOp, SequenceOp
from uzaleat.graph.packs.loading import NUMBER_KINDS, load_op
from uzaleat.graph.public import checked
from uzaleat.graph.shapes import broadcast_shapes, show
from uzaleat.graph.tensor import FUNCTIONS, Tensor
from uzaleat.packs import Entry, lookup

_loaded: dict[str, Callable[..., Any]] = {}


def _with_the_same_rows(name: str, tensors: Mapping[str, Tensor], definition: PackOp) -> list[Tensor]:
    for parameter, x in tensors.items():
        if parameter in definition.shared and x.axis:
            raise GraphError(f"{name}: `{parameter}` is shared by all tokens, so it cannot have shape {show(x.shape)}")
        if parameter not in definition.shared and not (x.shape and isinstance(x.shape[-1], int)):
            raise GraphError(f"{name}: `{parameter}` has shape {show(x.shape)}, and needs a last axis of fixed length")
    in_rows = [x for parameter, x in tensors.items() if parameter not in definition.shared]
    try:
        rows = broadcast_shapes(*(x.shape[:-1] for x in in_rows))
    except GraphError:
        shapes = " and ".join(show(x.shape) for x in in_rows)
        raise GraphError(f"{name}: shapes {shapes} must broadcast in all but their last axis") from None
    given = [x if name in definition.shared else broadcast_to(x, (*rows, x.shape[-1])) for name, x in tensors.items()]
    return [x if x.dtype == "float32" else x * 1.0 for x in given]


def _along_tokens(call: PackCall, definition: SequenceOp, tensors: Sequence[Tensor]) -> Tensor:
    entry, rows = call.entry, tensors[call.shared.index(False)]
    if len(rows.shape) != 2:
        raise GraphError(f"{entry.name} takes tensors of shape [tokens, width], and got {show(rows.shape)}")
    with entry.blamed("in `state`"):
        shape, causal = definition.state(*tensors), bool(definition.causal)
    is_shape = isinstance(shape, list | tuple) and all(isinstance(n, Integral) and int(n) > 0 for n in shape)
    if not is_shape or math.prod(shape) > MAX_STATE:
        raise entry.fault("in `state`", f"gave {shape!r:.60}, and must give a shape of {MAX_STATE:,} elements at most")
    return PackRecurrence(entry, definition, call.shared, call.width, tuple(map(int, shape)), causal).of(*tensors)


def function_of(entry: Entry, kind: type[PackOp]) -> Callable[..., Tensor]:
    """It takes the tensors and then the numbers, by position or by name."""
    names = kind.tensors()

    def call(**arguments: Any) -> Tensor:
        given = {name: arguments.pop(name) for name in names}
        with entry.blamed("as it was given its numbers"):
            definition = kind(**arguments)
        tensors = _with_the_same_rows(entry.name, given, definition)
        with entry.blamed("in `width`"):
            width: object = definition.width(*tensors)
        if not isinstance(width, Integral) or int(width) < 1:
            raise entry.fault("in `width`", f"gave {width!r:.60}, and must give a whole number of 1 or more")
        shared = tuple(name in kind.shared for name in names)
        if isinstance(definition, SequenceOp):
            return _along_tokens(PackCall(entry, definition, shared, int(width)), definition, tensors)
        return PackCall(entry, definition, shared, int(width))(*tensors)

    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=Tensor) for name in names]
    for field in dataclasses.fields(kind):
        default = Parameter.empty if field.default is dataclasses.MISSING else field.default
        parameters.append(parameters[0].replace(name=field.name, default=default, annotation=NUMBER_KINDS[field.type]))
    with entry.blamed("as it loaded"):
        vars(call)["__signature__"] = Signature(parameters)
    call.__doc__ = kind.__doc__
    return checked(call, entry.name)


def pack_function(name: str) -> Callable[..., Any] | None:
    if name not in _loaded and (entry := lookup("op", name)):
        _loaded[name] = function_of(entry, load_op(entry))
    return _loaded.get(name)


def find_function(name: str) -> Callable[..., Any] | None:
    """The tensor function of that name, or else the op of an installed pack."""
    return FUNCTIONS.get(name) or pack_function(name)
