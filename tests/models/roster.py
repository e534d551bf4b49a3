"""Every forward-pass model of the repository, but those that must be built or installed. A new one joins by itself."""

import tomllib
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from uzaleat.backends.cpu import CpuBackend
from uzaleat.options import ModelOptions
from uzaleat.plugins.live import LiveModel
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

EXAMPLES = Path(__file__).parents[2] / "examples"
BUILT_IN = [model.name for model in entry_points(group="uzaleat.models") if model.module == "uzaleat.models"]


def example_files():
    yield from sorted(EXAMPLES.glob("gutr/*.gutr"))
    for project in sorted(EXAMPLES.glob("plugins/*/pyproject.toml")):
        if tomllib.loads(project.read_text())["project"]["entry-points"].keys() == {"uzaleat.models"}:
            yield from sorted([*project.parent.glob("uzaleat_*/*.gutr"), *project.parent.glob("uzaleat_*/*.py")])


CHOICES = {name: {"arch": name} for name in BUILT_IN} | {
    "/".join(path.relative_to(EXAMPLES).parts[:2]): {"plugin": path}
    for path in example_files()
    if any(words in path.read_text() for words in ("fn forward(", "def model_forward("))
}


@cache
def started(name, sizes: Sizes):
    model = LiveModel(PluginSource.chosen_by(ModelOptions(**CHOICES[name])), CpuBackend(1), print)
    model.start(sizes, {}, seed=0)
    return model
