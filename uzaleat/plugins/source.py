"""Where a model's code comes from."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from uzaleat.errors import UzaleatError
from uzaleat.gutr import parse, read_source
from uzaleat.options import NO_FILE, ModelOptions, PluginClass, flag
from uzaleat.packs import HOST, Entry, find, installed, require
from uzaleat.plugins.gutr import gather_imports, gutr_plugin, ops_called_by, stored_finder
from uzaleat.plugins.plugin import Plugin
from uzaleat.plugins.python_loader import (
    class_digest,
    class_from_file,
    file_and_class,
    plugin_from_entry,
    plugin_from_file,
)
from uzaleat.tracebacks import blame

DEFAULT_ARCH = f"{HOST}:gpt"

Language = Literal["gutr", "python", "native"]


def language_of(filename: str) -> Language | None:
    filename, _ = file_and_class(filename)
    if filename.endswith((".so", ".dylib")) or ".so." in filename:
        return "native"
    return "python" if filename.endswith(".py") else "gutr" if filename.endswith(".gutr") else None


def _digest(path: Path | None) -> str | None:
    with contextlib.suppress(OSError):  # loading it will say what is wrong
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path else None
    return None


def _check_kind(path: Path, flag: str) -> None:
    """For the usual mix-ups of --arch, --plugin and --model-so."""
    if path.is_dir():
        raise UzaleatError(f"{flag} takes a file, and {path} is a folder; install a pack with pip, and use --arch NAME")
    if path.suffix in (".c", ".cc", ".cpp"):
        compiler = "cc" if path.suffix == ".c" else "g++"
        command = f"{compiler} -O3 -fPIC -shared {path} -o lib{path.stem}.so"
        raise UzaleatError(f"{path} must be compiled first, with `{command}`; give that library to --model-so")
    if flag == "--model-so" and language_of(path.name) in ("gutr", "python"):
        raise UzaleatError(f"{path} is no library; use --plugin {path}")


def find_model(name: str) -> Entry:
    option = "--model-so" if (language := language_of(name)) == "native" else "--plugin"
    return find("model", name, f"; for a file, use {option} {name}" if language else "")


def _foreign_model(name: str) -> Entry:
    """`name` is PACK:NAME, from a model file."""
    for model in installed("model"):
        if name == model.full_name and language_of(model.attribute) != "gutr":
            return model
    raise UzaleatError(f"this needs the model {name}; install its pack, {name.partition(':')[0]}")


def _module_file(model: Entry) -> Path | None:
    """Where its Python lies. What cannot be found is left for the import to explain."""
    with contextlib.suppress(Exception, SystemExit):
        return Path(origin) if (spec := find_spec(model.module)) and (origin := spec.origin) else None
    return None


def shipped_model_file(arch: str) -> Path | None:
    """The weights that a pack ships for its model."""
    package = (model := find_model(arch)).module.partition(".")[0]
    is_lone_module = package == model.module and "." not in model.attribute
    if is_lone_module and not ((spec := find_spec(package)) and spec.submodule_search_locations):
        return None
    return model.file(f"{model.name}.uleat", package)


@dataclass(frozen=True)
class PluginSource:
    """A model file stores all of this but `place`: code is never loaded from where a file says that it lies."""

    name: str
    pack: str | None  # None for a user's own file
    version: str | None
    filename: str
    gutr: str | None = None
    language: Language = "gutr"
    place: Any = None  # a Path, an Entry or a class
    imports: dict[str, str] = field(default_factory=dict)  # the text of each GUTR file that it imports, by its key
    imported_models: dict[str, str] = field(default_factory=dict)  # PACK:NAME of those in Python or C++
    ops: dict[str, tuple[str, str]] = field(default_factory=dict)  # the pack and version of each op that its GUTR calls
    digest: str | None = None  # of the library, Python file or class, to notice that it has changed

    def check_stored(self) -> None:
        """Raises a ValueError for what no model file of ours holds."""
        if self.place is not None:
            raise ValueError("the plugin has a place")
        if (self.gutr is None) == (self.language == "gutr"):
            raise ValueError("the plugin's language and its source disagree")

    @classmethod
    def chosen_by(cls, options: ModelOptions) -> "PluginSource":
        if options.model_so is not None:
            return cls._of_file(Path(options.model_so), "native")
        if options.plugin is None:
            return cls._of_pack(find_model(options.arch or DEFAULT_ARCH))
        file, name = file_and_class(filename := str(options.plugin))
        if isinstance(options.plugin, PluginClass):
            return cls._of_class(options.plugin.cls, options.plugin.cls.__name__, filename)
        if name and file == NO_FILE and not Path(file).exists():
            raise UzaleatError(f"{name} is in no file; save the class in one, and write that in place of {NO_FILE}")
        source = cls._of_file(Path(file), language_of(file) or "gutr")
        return cls._of_class(class_from_file(source.place, name), name, filename) if name else source

    @classmethod
    def _of_class(cls, given: type, name: str, filename: str) -> "PluginSource":
        return cls(name, None, None, filename, None, "python", given, digest=class_digest(given))

    @classmethod
    def _of_file(cls, path: Path, language: Language) -> "PluginSource":
        _check_kind(path, "--model-so" if language == "native" else "--plugin")
        if language == "gutr":
            return cls(path.stem, None, None, str(path))._with_gutr(path)
        if not path.is_file():
            raise UzaleatError(f"the plugin {path} {'is not a file' if path.exists() else 'does not exist'}")
        return cls(path.name, None, None, str(path), None, language, path, digest=_digest(path))

    @classmethod
    def _of_pack(cls, model: Entry) -> "PluginSource":
        model.check_host()
        source = cls(model.name, model.pack, model.version, model.attribute, None, "python", model)
        if (language := language_of(model.attribute)) not in ("gutr", "native"):
            return replace(source, digest=_digest(_module_file(model)))
        path = model.file(model.attribute)
        if path is None:
            raise UzaleatError(f"the pack {model.pack} lacks the file {model.attribute} of its model {model.name}")
        source = replace(source, language=language, place=path)
        return source._with_gutr(path) if language == "gutr" else replace(source, digest=_digest(path))

    def _with_gutr(self, path: Path) -> "PluginSource":
        text = read_source(path)
        imports, models = gather_imports(text, self.filename, path.parent)
        ops = ops_called_by([text, *imports.values()])
        return replace(self, gutr=text, imports=imports, imported_models=models, ops=ops)

    def found(self, options: ModelOptions, model_file: Path) -> "PluginSource":
        """The code that runs a stored model: its own GUTR, else the file that the user names, else its pack."""
        if self.language == "gutr":
            for op, (pack, version) in self.ops.items():
                require("op", op, pack, version, model_file)
            return self
        file, name = file_and_class(self.filename)
        if name and str(options.plugin).endswith(".py"):
            options = replace(options, plugin=f"{options.plugin}:{name}")
        if options.model_so is not None or options.plugin is not None:
            return self.chosen_by(options)
        if self.pack is None:
            add = f"add {flag(self.option[0])} {file}, "
            add += "with a file that you have saved the class in" if file == NO_FILE else "or wherever it is now"
            add = f"give plugin={name} in Python, or {add}" if name else add
            raise UzaleatError(f"{model_file} needs its plugin's code; if you trust that, {add}")
        return self._of_pack(require("model", self.name, self.pack, self.version, model_file))

    @property
    def option(self) -> tuple[str, str]:
        """The name and value of the one that chooses it."""
        if self.pack:
            return "arch", self.name
        return "model_so" if self.language == "native" else "plugin", self.filename

    def instantiate(self, output: Callable[[str], None], threads: int | None) -> object:
        """An object with hooks. `output` is given what a GUTR model prints."""

        def open_model(name: str) -> Plugin:
            return Plugin(self._of_pack(_foreign_model(name)).instantiate(output, threads), name)

        if self.gutr is not None:
            find = stored_finder(self.filename, self.imports, self.imported_models, open_model)
            return gutr_plugin(parse(self.gutr, self.filename, find, self.ops), output)
        assert self.place is not None
        if self.language == "native":
            from uzaleat.plugins.native.adapter import native_plugin

            assert isinstance(self.place, Path)
            return native_plugin(self.place, self.name, threads)
        try:
            if isinstance(self.place, Path):
                return plugin_from_file(self.place)
            if isinstance(self.place, type):
                return self.place()
            return plugin_from_entry(self.place.module, self.place.attribute)
        except (Exception, SystemExit) as error:
            raise blame(
                self.name, f"as it was {'made' if isinstance(self.place, type) else 'imported'}", error
            ) from error
