"""Makes a plugin from a Python module, class or file."""

import ast
import hashlib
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
from uzaleat.tracebacks import blame

_NUMBERS = itertools.count()


def file_and_class(name: str) -> tuple[str, str | None]:
    """Of `FILE.py:CLASS`, or of a file's name alone."""
    match = re.fullmatch(r"(.+\.py):(\w+)", name)
    return (match[1], match[2]) if match else (name, None)


def _class_text(cls: type) -> str:
    """Without comments or layout, so that it is the same in a notebook's cell and in a file."""
    linecache.checkcache(file := _file_of(cls))
    with suppress(SyntaxError, ValueError):  # the file has been edited since it ran
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        return "".join(ast.unparse(x) for x in nodes if isinstance(x, ast.ClassDef) and x.name == cls.__name__)
    return ""


def _file_of(cls: type) -> str:
    """A notebook's module has no file, and only the class's own methods know their cell."""
    files = (member.__code__.co_filename for member in vars(cls).values() if inspect.isfunction(member))
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or next(files, "")


def _is_the_users(cls: type) -> bool:
    is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    return not is_standard and {"site-packages", "dist-packages"}.isdisjoint(Path(_file_of(cls)).parts)


def class_digest(cls: type) -> str | None:
    """Of the class and the user's own base classes alone, since the script around them changes with each run."""
    texts = [_class_text(one) for one in cls.__mro__ if one is cls or _is_the_users(one)]
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16] if texts[0] else None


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


def _run_file(path: Path) -> ModuleType:
    """The file's neighbours can be imported, as for a script."""
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    return _fresh_module(importlib.util.spec_from_file_location(f"{PLUGIN_MODULE}{next(_NUMBERS)}", path))


def plugin_from_file(path: Path) -> object:
    return _plugin_in(_run_file(path))


def class_from_file(path: Path, name: str) -> type:
    try:
        found = getattr(_run_file(path), name, None)
    except (Exception, SystemExit) as error:
        raise blame(name, "as it was imported", error) from error
    if not inspect.isclass(found):
        raise UzaleatError(f"{path} has no class {name} at its top level")
    return found


def plugin_from_entry(module: str, attribute: str) -> object:
    if not attribute:
        return _plugin_in(_fresh_module(importlib.util.find_spec(module)))
    plugin: object = importlib.import_module(module)
    for name in attribute.split("."):
        plugin = getattr(plugin, name)
    return plugin() if inspect.isclass(plugin) else plugin
