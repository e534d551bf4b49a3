"""An exception from a pack's Python, told so that its author can find it."""

import sysconfig
import traceback
from itertools import dropwhile
from pathlib import Path

from uzaleat.errors import UzaleatError

_HOST = Path(__file__).parent
_LIBRARIES = [
    Path(sysconfig.get_path("stdlib")),
    *(Path(sysconfig.get_path("purelib"), n) for n in ("click", "msgspec", "numpy", "pluggy")),
]


def _is_the_packs(filename: str) -> bool:
    path = Path(filename)
    installed = "site-packages" in path.parts
    libraries = _LIBRARIES[1:] if installed else _LIBRARIES  # site-packages may lie within the standard library
    return not filename.startswith("<") and not any(path.is_relative_to(folder) for folder in [_HOST, *libraries])


def _is_place(line: str) -> bool:
    """Python opens a SyntaxError with its file and line, indented."""
    return line.startswith(" ")


def explained(error: BaseException) -> str:
    """With the last line of the pack's own Python that the exception went through."""
    told = traceback.format_exception_only(error)  # with its notes, which may hold a compiler's words
    reason = str(error) if isinstance(error, UzaleatError) else "".join(dropwhile(_is_place, told)).strip()
    lines = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno, (error.text or "").strip()))
    places = [f"\n  {file}:{number}: {text}" for file, number, text in lines if _is_the_packs(file)]
    return reason + "".join(places[-1:])


class PluginError(UzaleatError):
    def __init__(self, plugin: str, where: str, what: str) -> None:
        super().__init__(f"the plugin {plugin}, {where}, {what}")


def blame(plugin: str, where: str, error: BaseException) -> PluginError:
    return PluginError(plugin, where, f"failed: {explained(error)}")
