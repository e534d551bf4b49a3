"""Where a model's code comes from."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from uzaleat.errors import UzaleatError
from uzaleat.gutr import read_source
from uzaleat.options import ModelOptions
from uzaleat.plugins.discovery import InstalledModel, find_model, installed_models
from uzaleat.plugins.faults import blame
from uzaleat.plugins.gutr_adapter import GutrPlugin
from uzaleat.plugins.python_loader import plugin_from_entry, plugin_from_file

DEFAULT_ARCH = "gpt"

Language = Literal["gutr", "python", "native"]


def language_of(filename: str) -> Language | None:
    if filename.endswith((".so", ".dylib")) or ".so." in filename:
        return "native"
    return "python" if filename.endswith(".py") else "gutr" if filename.endswith(".gutr") else None


@dataclass(frozen=True)
class PluginSource:
    """A model file stores all of this but `place`: code is never loaded from where a file says that it lies."""

    name: str
    pack: str | None  # None for a user's own file
    version: str | None
    filename: str
    gutr: str | None = None
    language: Language = "gutr"
    place: Path | InstalledModel | None = None

    @classmethod
    def chosen_by(cls, options: ModelOptions) -> "PluginSource":
        if options.model_so is not None:
            return cls._of_file(Path(options.model_so), "native")
        if options.plugin is not None:
            return cls._of_file(Path(options.plugin), language_of(str(options.plugin)) or "gutr")
        return cls._of_pack(find_model(options.arch or DEFAULT_ARCH))

    @classmethod
    def _of_file(cls, path: Path, language: Language) -> "PluginSource":
        if language == "gutr":
            return cls(path.stem, None, None, str(path), read_source(path))
        if not path.is_file():
            raise UzaleatError(f"the plugin {path} {'is not a file' if path.exists() else 'does not exist'}")
        return cls(path.name, None, None, str(path), None, language, path)

    @classmethod
    def _of_pack(cls, model: InstalledModel) -> "PluginSource":
        source = cls(model.name, model.pack, model.version, model.attribute, None, "python", model)
        if (language := language_of(model.attribute)) not in ("gutr", "native"):
            return source
        path = model.file(model.attribute)
        if path is None:
            raise UzaleatError(f"the pack {model.pack} lacks the file {model.attribute} of its model {model.name}")
        return replace(source, language=language, place=path, gutr=read_source(path) if language == "gutr" else None)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(replace(self, place=None)).items() if name != "place"}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "PluginSource":
        source = replace(cls(**stored), place=None)
        if not isinstance(source.gutr, str if source.language == "gutr" else type(None)):
            raise ValueError("the plugin's language and its source disagree")
        return source

    def found(self, options: ModelOptions, model_file: Path) -> "PluginSource":
        """The code that runs a stored model: its own GUTR, else the file that the user names, else its pack."""
        if self.language == "gutr":
            return self
        if options.model_so is not None or options.plugin is not None:
            return self.chosen_by(options)
        if self.pack is None:
            flag, filename = self.flags
            raise UzaleatError(f"{model_file} needs its plugin's code; add {flag} {filename}, or wherever that is now")
        for model in installed_models():
            if (model.pack, model.name) == (self.pack, self.name):
                return self._of_pack(model)
        raise UzaleatError(f"{model_file} needs the model {self.name}; install its pack, {self.pack} {self.version}")

    @property
    def flags(self) -> list[str]:
        if self.pack:
            return ["--arch", self.name]
        return ["--model-so" if self.language == "native" else "--plugin", self.filename]

    def instantiate(self, output: Callable[[str], None], threads: int | None) -> object:
        """An object with hooks. `output` is given what a GUTR model prints."""
        if self.gutr is not None:
            return GutrPlugin(self.gutr, self.filename, output)
        assert self.place is not None
        if self.language == "native":
            from uzaleat.plugins.native.adapter import native_plugin

            assert isinstance(self.place, Path)
            return native_plugin(self.place, self.name, threads)
        try:
            if isinstance(self.place, Path):
                return plugin_from_file(self.place)
            return plugin_from_entry(self.place.module, self.place.attribute)
        except (Exception, SystemExit) as error:
            raise blame(self.name, "as it was imported", error) from error
