"""Makes a plugin from a Python module, class or file."""

import ast
import importlib.util
import inspect
import itertools
import linecache
import re
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from uzaleat.errors import UzaleatError
from uzaleat.options import PLUGIN_MODULE

_NUMBERS = itertools.count()


def file_and_class(name: str) -> tuple[str, str | None]:
    """Of `FILE.py:CLASS`, or of a file's name alone."""
    match = re.fullmatch(r"(.+\.py):(\w+)", name)
    return (match[1], match[2]) if match else (name, None)


def class_text(file: str, name: str) -> str | None:
    """Without comments or layout, so that it is the same in a notebook's cell, which is a `file` too, and in a file."""
    linecache.checkcache(file)
    with suppress(SyntaxError, ValueError):  # running it will say what is wrong
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        return (
            "".join(ast.unparse(node) for node in nodes if isinstance(node, ast.ClassDef) and node.name == name) or None
        )
    return None


def file_of(cls: type) -> str:
    """A notebook's module has no file, and only the class's own methods know their cell."""
    files = (member.__code__.co_filename for member in vars(cls).values() if inspect.isfunction(member))
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or next(files, "")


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
        choose = f"; name one, as in --plugin {module.__file__}:{models[0].__name__}" if models else ""
        raise UzaleatError(
            f"expected functions such as model_forward, or one class that has them, and found {found}{choose}"
        )
    return models[0]()


def plugin_from_file(path: Path, class_name: str | None = None) -> object:
    """The file's neighbours can be imported, as for a script."""
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    module = _fresh_module(importlib.util.spec_from_file_location(f"{PLUGIN_MODULE}{next(_NUMBERS)}", path))
    if class_name is None:
        return _plugin_in(module)
    if not inspect.isclass(found := getattr(module, class_name, None)):
        raise UzaleatError(f"{path} has no class {class_name} at its top level")
    return found()


def plugin_from_entry(module: str, attribute: str) -> object:
    if not attribute:
        return _plugin_in(_fresh_module(importlib.util.find_spec(module)))
    plugin: object = importlib.import_module(module)
    for name in attribute.split("."):
        plugin = getattr(plugin, name)
    return plugin() if inspect.isclass(plugin) else plugin
