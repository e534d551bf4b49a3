"""How a kind of checkpoint maps to a model. Packs add families as the built-in ones are added: by entry point."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.interop.config import Config
from uzaleat.options import ModelOptions
from uzaleat.packs import Entry, PackError, installed, lookup
from uzaleat.plugins.source import PluginSource
from uzaleat.tracebacks import explained

Values = dict[str, Any]  # hidden, layers, vocab and context, and the model's settings


class Stored(NamedTuple):
    """How a checkpoint holds one of the model's weights."""

    name: str
    transposed: bool = False
    unit_axes: int = 0  # of length 1, before the others

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        return (1,) * self.unit_axes + (ours[::-1] if self.transposed else ours)


@dataclass(frozen=True)
class Family:
    """Its entry point has the name of the checkpoints' `model_type`."""

    arch: str  # the installed model that runs them
    read_config: Callable[[Config], Values]
    write_config: Callable[[Values], dict[str, Any]] | None = None  # without it, there is no export
    stored: Callable[[str], Stored] = Stored  # from a weight's name in the model
    prefix: str = ""  # that a checkpoint's names may lack
    tie: tuple[str, str] | None = None  # the checkpoint's embedding and head, which the setting `tied` makes one
    unused: str = ""  # a pattern for the ends of names that are no weights


class InstalledFamily:
    def __init__(self, entry: Entry) -> None:
        self.model_type, self._entry, self.family = entry.name, entry, entry.load(Family)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """What a family refuses on purpose, such as a setting of a checkpoint, is no fault of its pack."""
        try:
            yield
        except UzaleatError:
            raise
        except (Exception, SystemExit) as error:
            raise PackError(f"{self._entry} failed: {explained(error)}") from error

    def source(self) -> PluginSource:
        """The model of its own pack comes before another of that name."""
        own = lookup("model", f"{self._entry.pack}:{self.family.arch}")
        return PluginSource.chosen_by(ModelOptions(arch=own.full_name if own else self.family.arch))


def find_family(model_type: str, title: str) -> InstalledFamily:
    if entry := lookup("family", model_type):
        return InstalledFamily(entry)
    raise UzaleatError(
        f"{title} has the model_type {model_type!r:.60}, and the families that can be imported are "
        f"{', '.join(entry.name for entry in installed('family'))}; a pack can add another"
    )


def working_families() -> list[InstalledFamily]:
    """A broken pack harms no other."""
    families = []
    for entry in installed("family"):
        with suppress(UzaleatError):
            families.append(InstalledFamily(entry))
    return families
