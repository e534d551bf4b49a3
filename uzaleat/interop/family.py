"""How a kind of checkpoint maps to a model. Packs add families as the built-in ones are added: by entry point."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.interop.config import Config
from uzaleat.options import ModelOptions
from uzaleat.plugins.discovery import installed_models
from uzaleat.plugins.source import PluginSource
from uzaleat.tracebacks import explained

GROUP = "uzaleat.families"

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
    def __init__(self, entry: EntryPoint) -> None:
        self.model_type, self._pack = entry.name, entry.dist.name if entry.dist else ""
        with self.blamed():
            family = entry.load()
            if not isinstance(family, Family):
                raise TypeError(f"{entry.value} is no uzaleat.interop.Family")
        self.family = family

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except UzaleatError:
            raise
        except (Exception, SystemExit) as error:
            what = f"the family {self.model_type} of the pack {self._pack}"
            raise UzaleatError(f"{what} failed: {explained(error)}") from error

    def source(self) -> PluginSource:
        """The model of its own pack comes before another of that name."""
        arch = self.family.arch
        is_own = any((model.pack, model.name) == (self._pack, arch) for model in installed_models())
        return PluginSource.chosen_by(ModelOptions(arch=f"{self._pack}:{arch}" if is_own else arch))


def find_family(model_type: str, title: str) -> InstalledFamily:
    entries = entry_points(group=GROUP)
    found = list(entries.select(name=model_type))
    if not found:
        raise UzaleatError(
            f"{title} has the model_type {model_type!r:.60}, and the families that can be imported are "
            f"{', '.join(sorted(entries.names))}; a pack can add another"
        )
    if len(found) > 1:
        packs = " and ".join(sorted(entry.dist.name for entry in found if entry.dist))
        raise UzaleatError(f"the packs {packs} each import the model_type {model_type!r}; uninstall all but one")
    return InstalledFamily(found[0])


def working_families() -> list[InstalledFamily]:
    """A broken pack harms no other."""
    families = []
    for entry in entry_points(group=GROUP):
        with suppress(UzaleatError):
            families.append(InstalledFamily(entry))
    return families
