"""What a GUTR program imports: gathered once from its folder and the installed packs, and then served from memory."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePath

from uzaleat.engine import Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult, Tensor
from uzaleat.gutr import GutrError, parse, read_source
from uzaleat.gutr.imports import Finder, ForeignModel
from uzaleat.gutr.names import outside_names
from uzaleat.gutr.settings import Setting, Settings
from uzaleat.gutr.source import Source, normalise
from uzaleat.packs import Entry, installed_ops
from uzaleat.packs import find as find_pack
from uzaleat.plugins.plugin import Plugin
from uzaleat.plugins.sizes import GUTR_NAMES, Sizes


def gather_imports(text: str, filename: str, folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """By their keys: the texts of GUTR files, and the PACK:NAME of other models. Nothing is run."""
    texts: dict[str, str] = {}
    models: dict[str, str] = {}
    folders = {"": folder}

    def find(key: str) -> Source | ForeignModel:
        name, _, path = key.rpartition(":")
        if path:
            texts[key] = _read_within(folders[name], path)
        elif not (model := find_pack("model", name)).attribute.endswith(".gutr"):
            models[key] = model.full_name
        elif file := model.file(model.attribute):
            texts[key], folders[name] = read_source(file), file.parent
        else:
            raise UzaleatError(f"the pack {model.pack} lacks the file {model.attribute}")
        return stored_finder(filename, texts, models, _never_opened)(key)

    if "import" in text:
        parse(text, filename, find)
    return texts, models


def _never_opened(name: str) -> Plugin:
    raise AssertionError(f"gathering imports runs no model, and so not {name}")


def _read_within(folder: Path, path: str) -> str:
    file = folder / path
    try:
        if not file.is_file():
            raise UzaleatError(f"there is no file {file}")
        if not file.resolve().is_relative_to(folder.resolve()):
            raise UzaleatError(f"{file} is a link that leaves the program's folder")
    except OSError as error:
        raise UzaleatError(error.strerror) from None
    return read_source(file)


def stored_finder(
    filename: str, texts: Mapping[str, str], models: Mapping[str, str], open_model: Callable[[str], Plugin]
) -> Finder:
    """It opens no file, whatever the program asks for."""

    def find(key: str) -> Source | ForeignModel:
        if key in models:
            return lambda sizes, settings, workspace: _start(open_model(models[key]), sizes, settings, workspace)
        if key not in texts:
            raise UzaleatError("the model file does not hold it")
        shown = key.removesuffix(":") if ":" in key else str(PurePath(filename).parent / key)
        return Source(shown, normalise(texts[key]))

    return find


def _start(
    plugin: Plugin, globals: Mapping[str, int], settings: Settings, workspace: Workspace
) -> Callable[[Tensor], ForwardResult]:
    if "model_forward" not in plugin:
        raise UzaleatError(f"{plugin.name} has the five functions and no forward pass, so it cannot be imported")
    sizes = Sizes(**{name: globals[GUTR_NAMES.get(name, name)] for name in vars(Sizes())})
    plugin.call("model_attach", host=workspace)
    plugin.configure(vars(sizes), {})

    def declare_new() -> dict[str, Setting]:
        """Gives those whose values are not the model's own."""
        known = plugin.settings
        values = {name: settings.declare(name, own) for name, own in known.items() if name not in settings.declared}
        return {name: value for name, value in values.items() if value != known[name]}

    # A setting that is declared in the forward pass, as is usual in C++, must have its value before that runs.
    given = declare_new() | settings.unclaimed
    plugin.configure({}, {name: value for name, value in given.items() if name not in vars(sizes)})
    plugin.call("model_seed", seed=workspace.seed)
    plugin.call("model_init", **sizes.for_init())

    def forward(tokens: Tensor) -> ForwardResult:
        result = plugin.forward(tokens)
        declare_new()
        return result

    weakref.finalize(forward, plugin.call, "model_cleanup")
    return forward


def _named_in(text: str, op: Entry) -> bool:
    with contextlib.suppress(GutrError):  # running it will say what is wrong
        return op.name in text and op.name in outside_names(text)
    return False


def ops_called_by(texts: Collection[str]) -> dict[str, tuple[str, str]]:
    """The pack and its version, by the op's name."""
    return {op.name: (op.pack, op.version) for op in installed_ops() if any(_named_in(text, op) for text in texts)}


def is_callable(op: Entry) -> bool:
    """It is not, if the language has a use of its own for the name, or cannot spell it."""
    return _named_in(f"{op.name}();", op)
