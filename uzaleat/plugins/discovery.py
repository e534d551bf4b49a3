"""Installed models. Listing them reads metadata only, so a broken pack harms no other."""

import contextlib
import difflib
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from uzaleat.errors import UzaleatError
from uzaleat.tracebacks import blame

GROUP = "uzaleat.models"


@dataclass(frozen=True, order=True)
class InstalledModel:
    name: str
    pack: str
    version: str
    module: str
    attribute: str  # a file in that package, or a class in that module; empty for the module itself

    def file(self, filename: str, package: str | None = None) -> Path | None:
        """A file of the pack. This imports its package."""
        try:
            resource = files(package or self.module) / filename
        except KeyError:  # how some editable installs say that there is no such file
            return None
        except (Exception, SystemExit) as error:
            raise blame(self.name, f"as its pack {self.pack} was imported", error) from error
        return Path(str(resource)) if resource.is_file() else None

    def module_file(self) -> Path | None:
        """Where its Python lies. What cannot be found is left for the import to explain."""
        with contextlib.suppress(Exception, SystemExit):
            return Path(origin) if (spec := find_spec(self.module)) and (origin := spec.origin) else None
        return None

    def trained_file(self) -> Path | None:
        """The weights that the pack ships for this model."""
        package = self.module.partition(".")[0]
        is_lone_module = package == self.module and "." not in self.attribute
        if is_lone_module and not ((spec := find_spec(package)) and spec.submodule_search_locations):
            return None
        return self.file(f"{self.name}.uleat", package)


def installed_models() -> list[InstalledModel]:
    """Every model that an installed pack offers, with its `name`, `pack` and `version`."""
    from importlib.metadata import entry_points  # a file that holds its own GUTR does not wait for this

    models = []
    for entry in entry_points(group=GROUP):
        if entry.dist:
            module, _, attribute = entry.value.partition(":")
            metadata = entry.dist.metadata  # parsed again on each use
            models.append(
                InstalledModel(entry.name, metadata["Name"], metadata["Version"], module.strip(), attribute.strip())
            )
    return sorted(models)


def find_model(name: str) -> InstalledModel:
    """`name` is a model's, or PACK:NAME."""
    models = installed_models()
    found = [model for model in models if name in (model.name, f"{model.pack}:{model.name}")]
    if len(found) == 1:
        return found[0]
    if found:
        choices = " or ".join(f"--arch {model.pack}:{model.name}" for model in found)
        raise UzaleatError(f"{len(found)} packs have a model called {name!r}; pick one with {choices}")
    names = [model.name for model in models]
    advice = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, names, 1))
    if name.endswith((".gutr", ".py", ".so")):
        advice = f"; for a file, use {'--model-so' if name.endswith('.so') else '--plugin'} {name}"
    raise UzaleatError(f"no model called {name!r} is installed (there are: {', '.join(names)}){advice}")
