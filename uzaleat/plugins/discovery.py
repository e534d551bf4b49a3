"""Installed models. Listing them reads metadata only, so a broken pack harms no other."""

import difflib
from dataclasses import dataclass
from importlib.metadata import entry_points

from uzaleat.errors import UzaleatError

GROUP = "uzaleat.models"


@dataclass(frozen=True, order=True)
class InstalledModel:
    name: str
    pack: str
    version: str
    target: str  # PACKAGE:FILE


def installed_models() -> list[InstalledModel]:
    return sorted(
        InstalledModel(entry.name, entry.dist.name, entry.dist.version, entry.value)
        for entry in entry_points(group=GROUP)
        if entry.dist
    )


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
    if name.endswith(".gutr"):
        advice = f"; for a file, use --plugin {name}"
    raise UzaleatError(f"no model called {name!r} is installed (there are: {', '.join(names)}){advice}")
