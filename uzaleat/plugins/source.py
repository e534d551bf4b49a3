"""Where a model's code comes from. This is what a model file stores of it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import as_file, files
from pathlib import Path

from uzaleat.errors import UzaleatError
from uzaleat.gutr import read_source
from uzaleat.options import ModelOptions
from uzaleat.plugins.discovery import find_model
from uzaleat.plugins.gutr_adapter import GutrPlugin

DEFAULT_ARCH = "gpt"


@dataclass(frozen=True)
class PluginSource:
    name: str
    pack: str | None  # None for a user's own file
    version: str | None
    filename: str
    gutr: str

    @classmethod
    def chosen_by(cls, options: ModelOptions) -> "PluginSource":
        if options.plugin is not None:
            path = Path(options.plugin)
            return cls(path.stem, None, None, str(path), read_source(path))
        model = find_model(options.arch or DEFAULT_ARCH)
        package, _, filename = model.target.partition(":")
        try:
            resource = files(package) / filename
        except Exception as error:  # importing a stranger's package may fail in any way
            raise UzaleatError(f"the pack {model.pack} {model.version} is broken ({error!r}); reinstall it") from error
        with as_file(resource) as path:
            return cls(model.name, model.pack, model.version, filename, read_source(path))

    @property
    def flags(self) -> list[str]:
        return ["--arch", self.name] if self.pack else ["--plugin", self.filename]

    def instantiate(self, output: Callable[[str], None]) -> object:
        """An object with hooks. `output` is given what the model prints."""
        return GutrPlugin(self.gutr, self.filename, output)
