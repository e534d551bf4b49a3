"""A plugin's shared library: loading it, and calling it under guard."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from uzaleat.backends.guard import guarded
from uzaleat.errors import UzaleatError
from uzaleat.plugins.native.abi import FUNCTIONS, ffi
from uzaleat.system.files import LIBRARY_FLAGS

ffi.cdef("void omp_set_num_threads(int);")

# Libraries are never unloaded, since threads that they started may still be in their code.
_loaded: list[tuple[Path, Any]] = []


def _why_not(path: Path, error: OSError) -> UzaleatError:
    reason = str(error).partition("': ")[2].partition(".  Additionally")[0].rpartition(f"{path.name}: ")[2] or error
    advice = ""
    if "undefined symbol" in str(error):
        advice = "; link the library that defines it"
        if "vulkan" in str(reason).lower() or "uzaleat" in str(reason).lower():
            advice = "; the C++ uzaLEAT's classes do not exist here; use the host table of uzaleat.h"
    return UzaleatError(f"cannot load the plugin {path}: {reason}{advice}")


class Library:
    """`functions` has those of the ABI that it exports. Its state is its own, even if the file is already loaded."""

    def __init__(self, path: Path, name: str) -> None:
        if not path.is_file():
            raise UzaleatError(f"the plugin {path} does not exist; build it, or name another with --model-so")
        self.name = name
        try:
            self._library = self._guarded("its start-up code", self._open)(path.resolve())
        except OSError as error:
            raise _why_not(path, error) from error
        self.functions = {
            f: self._guarded(f, getattr(self._library, f)) for f in FUNCTIONS if hasattr(self._library, f)
        }

    @staticmethod
    def _open(path: Path) -> Any:
        with contextlib.ExitStack() as stack:
            place = path
            if any(path == loaded for loaded, _ in _loaded):  # the loader shares one file's globals, but not a copy's
                place = Path(shutil.copy(path, stack.enter_context(tempfile.TemporaryDirectory())))
            _loaded.append((path, ffi.dlopen(str(place), LIBRARY_FLAGS)))
        return _loaded[-1][1]

    def _guarded(self, function_name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return guarded(function, f"the plugin {self.name}", function_name)

    def use_threads(self, threads: int) -> None:
        """Reaches the OpenMP runtime, if the library links one."""
        if hasattr(self._library, "omp_set_num_threads"):
            self._library.omp_set_num_threads(threads)
