"""A plugin's mistakes, told so that its author can find them."""

import sysconfig
import traceback
from pathlib import Path

from uzaleat.errors import UzaleatError

_HOST = Path(__file__).parents[1]
_LIBRARIES = [
    Path(sysconfig.get_path("stdlib")),
    *(Path(sysconfig.get_path("purelib"), n) for n in ("numpy", "pluggy")),
]


class PluginError(UzaleatError):
    def __init__(self, plugin: str, where: str, what: str) -> None:
        super().__init__(f"the plugin {plugin}, {where}, {what}")


def _is_the_plugins(filename: str) -> bool:
    path = Path(filename)
    installed = "site-packages" in path.parts
    libraries = _LIBRARIES[1:] if installed else _LIBRARIES  # site-packages may lie within the standard library
    return not filename.startswith("<") and not any(path.is_relative_to(folder) for folder in [_HOST, *libraries])


def blame(plugin: str, where: str, error: BaseException) -> PluginError:
    """With the last line of the plugin's own Python that the exception went through."""
    reason = str(error) if isinstance(error, UzaleatError) else traceback.format_exception_only(error)[-1].strip()
    lines = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno, (error.text or "").strip()))
    places = [f"\n  {file}:{number}: {text}" for file, number, text in lines if _is_the_plugins(file)]
    return PluginError(plugin, where, f"failed: {reason}{''.join(places[-1:])}")
