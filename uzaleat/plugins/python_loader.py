"""Makes a plugin from a Python module, class or file."""

import importlib.util
import inspect
import itertools
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from uzaleat.errors import UzaleatError

_NUMBERS = itertools.count()


def _has_hooks(thing: object) -> bool:
    return any(name.startswith("model_") and callable(getattr(thing, name)) for name in dir(thing))


def _fresh_module(spec: ModuleSpec | None) -> ModuleType:
    """Run anew, so that two live models do not share its globals."""
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("its module does not exist")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)  # dataclasses and pickle look a class's module up there
    spec.loader.exec_module(module)
    return module


def _plugin_in(module: ModuleType) -> object:
    if _has_hooks(module):
        return module
    own = [
        c for _, c in inspect.getmembers(module, inspect.isclass) if c.__module__ == module.__name__ and _has_hooks(c)
    ]
    models = [c for c in own if not any(other is not c and issubclass(other, c) for other in own)]
    if len(models) != 1:
        found = ", ".join(model.__name__ for model in models) or "none"
        raise UzaleatError(f"expected functions such as model_forward, or one class that has them, and found {found}")
    return models[0]()


def plugin_from_file(path: Path) -> object:
    """The file's neighbours can be imported, as for a script."""
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    name = f"uzaleat_plugin_{next(_NUMBERS)}"
    return _plugin_in(_fresh_module(importlib.util.spec_from_file_location(name, path)))


def plugin_from_entry(module: str, attribute: str) -> object:
    if not attribute:
        return _plugin_in(_fresh_module(importlib.util.find_spec(module)))
    plugin: object = importlib.import_module(module)
    for name in attribute.split("."):
        plugin = getattr(plugin, name)
    return plugin() if inspect.isclass(plugin) else plugin
