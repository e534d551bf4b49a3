"""Installed ops. Listing them reads metadata only, and only one that is used is imported."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name

from uzaleat.errors import UzaleatError
from uzaleat.graph.packs.definition import MOST_NUMBERS, MOST_TENSORS, PackOp
from uzaleat.tracebacks import explained

GROUP = "uzaleat.ops"
NUMBER_KINDS = {key: kind for kind in (float, int, bool) for key in (kind, kind.__name__)}  # by annotation


@dataclass(frozen=True, order=True)
class InstalledOp:
    name: str
    pack: str
    version: str
    target: str  # MODULE:CLASS

    def __str__(self) -> str:
        return f"the op {self.name} of the pack {self.pack}"

    def fault(self, where: str, what: str) -> UzaleatError:
        return UzaleatError(f"{self}, {where}, {what}")

    @contextmanager
    def blamed(self, where: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self.fault(where, f"failed: {explained(error)}") from error

    def load(self) -> type[PackOp]:
        with self.blamed("as it was imported"):
            definition = resolve_name(self.target)
        if not (isinstance(definition, type) and issubclass(definition, PackOp)):
            raise self.fault("as it loaded", f"is {self.target}, which is no subclass of uzaleat.ops.PackOp")
        if mistake := next(_mistakes(definition), None):
            raise self.fault("as it loaded", mistake)
        return definition


def _mistakes(definition: type[PackOp]) -> Iterator[str]:
    yield from (f"lacks the method `{name}`" for name in ("width", "numpy") if not hasattr(definition, name))
    parameters = inspect.signature(definition.numpy).parameters.values()
    if any(one.kind is not one.POSITIONAL_OR_KEYWORD or one.default is not one.empty for one in parameters):
        yield "must give `numpy` one plain parameter for each tensor; a fixed number is a field of the class"
    tensors, numbers = definition.tensors(), dataclasses.fields(definition)
    if len(tensors) > MOST_TENSORS or len(numbers) > MOST_NUMBERS:
        yield f"takes more than {MOST_TENSORS} tensors or {MOST_NUMBERS} numbers"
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


def installed_ops() -> list[InstalledOp]:
    """Every op that an installed pack offers, with its `name`, `pack` and `version`."""
    from importlib.metadata import entry_points  # a model that uses no op does not wait for this

    entries = entry_points(group=GROUP)
    return sorted(InstalledOp(one.name, one.dist.name, one.dist.version, one.value) for one in entries if one.dist)


def find_op(name: str) -> InstalledOp | None:
    found = [op for op in installed_ops() if op.name == name]
    if len(found) > 1:
        packs = " and ".join(op.pack for op in found)
        raise UzaleatError(f"the packs {packs} each have an op called {name!r}; uninstall all but one")
    return found[0] if found else None
