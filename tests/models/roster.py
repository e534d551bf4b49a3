"""Every forward-pass model of the repository. A new one joins by itself."""

from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from tests.engine.samples import module_of
from tests.native.building import library_of
from uzaleat.backends.cpu import CpuBackend
from uzaleat.options import ModelOptions
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

EXAMPLES = Path(__file__).parents[2] / "examples"
BUILT_IN = [model.name for model in entry_points(group="uzaleat.models") if model.module == "uzaleat.models"]
ENCODERS = [name for name in BUILT_IN if "masked" in module_of(name).defaults]
FORWARD_PASS = {".gutr": "fn forward(", ".py": "def model_forward(", ".cpp": "UZALEAT_FORWARD("}

CHOICES = {name: {"arch": name} for name in BUILT_IN} | {
    "/".join(path.relative_to(EXAMPLES).parts[:2]): {"plugin": path}
    for pattern in ("gutr/*", "*/*/*", "*/*/uzaleat_*/*")
    for path in sorted(EXAMPLES.glob(pattern))
    if path.suffix in FORWARD_PASS and FORWARD_PASS[path.suffix] in path.read_text()
}
DECODERS = [name for name in CHOICES if name not in ENCODERS]


@cache
def started(name, sizes: Sizes):
    """One under ops/ needs its pack to be installed."""
    options = CHOICES[name]
    if str(options.get("plugin")).endswith(".cpp"):
        options = {"model_so": library_of(options["plugin"])}
    model = open_runtime(PluginSource.chosen_by(ModelOptions(**options)), CpuBackend(1), print)
    model.start(sizes, {}, seed=0)
    return model
