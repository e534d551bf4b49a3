"""Imports an installed op when it is first used, and checks its class."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from uzaleat.errors import UzaleatError
from uzaleat.graph.packs.definition import MAX_NUMBERS, MAX_SEQUENCE_TENSORS, MAX_TENSORS, PackOp, SequenceOp
from uzaleat.packs import Entry

NUMBER_KINDS = {key: kind for kind in (float, int, bool) for key in (kind, kind.__name__)}  # by annotation


def load_op(op: Entry) -> type[PackOp]:
    definition: type[PackOp] = op.load_class(PackOp)
    if mistake := next(_mistakes(definition), None):
        raise op.fault("as it loaded", mistake)
    return definition


def _mistakes(definition: type[PackOp]) -> Iterator[str]:
    is_sequence = issubclass(definition, SequenceOp)
    methods, most = ["width", "numpy", *["state"] * is_sequence], MAX_SEQUENCE_TENSORS if is_sequence else MAX_TENSORS
    yield from (f"lacks the method `{name}`" for name in methods if not hasattr(definition, name))
    parameters = inspect.signature(definition.numpy).parameters.values()
    if any(one.kind is not one.POSITIONAL_OR_KEYWORD or one.default is not one.empty for one in parameters):
        yield "must give `numpy` one plain parameter for each tensor; a fixed number is a field of the class"
    if is_sequence and [one.name for one in parameters][1:2] != ["state"]:
        yield "must give `numpy` the parameter `state` before its tensors"
    tensors, numbers = definition.tensors(), dataclasses.fields(definition)
    if len(tensors) > most or len(numbers) > MAX_NUMBERS:
        yield f"takes more than {most} tensors or {MAX_NUMBERS} numbers"
    if isinstance(definition.shared, str) or not set(definition.shared) < set(tensors):
        yield f"has shared = {definition.shared!r}, which must list some, and not all, of its tensors {tensors}"
    for number in numbers:
        if number.type not in NUMBER_KINDS or number.name in tensors:
            yield f"has the field `{number.name}`, which must be a float, int or bool that is not named as a tensor"
    if definition.kernel is not None and ":" not in str(definition.kernel):
        yield f"has kernel = {definition.kernel!r}, which must be LIBRARY:FUNCTION"


def file_beside(definition: type[PackOp], filename: str) -> Path:
    """A file in the package that has the class."""
    module = sys.modules[definition.__module__]
    folder = files(module.__package__) if module.__package__ else Path(inspect.getfile(module)).parent
    if not any(one.name == Path(filename).parts[0] for one in folder.iterdir()):
        raise UzaleatError(f"there is no file {filename} beside {module.__name__}; the pack must install it there")
    return Path(str(folder / filename))
