"""Installed ops. Listing them reads metadata only, and loads no NumPy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from uzaleat.errors import UzaleatError
from uzaleat.tracebacks import explained

GROUP = "uzaleat.ops"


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
