"""A shared library as a plugin: each hook calls the C function of its name, under the crash guard."""

import contextlib
import functools
import inspect
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from uzaleat.backends.guard import guarded
from uzaleat.engine import Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.plugins import hookspecs
from uzaleat.plugins.hookspecs import Metrics
from uzaleat.plugins.native.abi import FUNCTIONS, ffi
from uzaleat.plugins.native.host_table import HostTable
from uzaleat.system.files import LIBRARY_FLAGS

ffi.cdef("void omp_set_num_threads(int);")

# Libraries are never unloaded, since threads that they started may still be in their code.
_loaded: list[tuple[Path, Any]] = []

_C_ARRAYS = {np.int32: ffi.typeof("int[]"), np.float32: ffi.typeof("float[]"), np.uint8: ffi.typeof("char[]")}


def _why_not(path: Path, error: OSError) -> UzaleatError:
    reason = str(error).partition("': ")[2].partition(".  Additionally")[0].rpartition(f"{path.name}: ")[2] or error
    advice = ""
    if "undefined symbol" in str(error):
        advice = "; link the library that defines it"
        if "vulkan" in str(reason).lower() or "uzaleat" in str(reason).lower():
            advice = "; the C++ uzaLEAT's classes do not exist here; use the host table of uzaleat.h"
    return UzaleatError(f"cannot load the plugin {path}: {reason}{advice}")


class Library:
    """A loaded library, with globals of its own. `functions` holds those of the ABI that it exports."""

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


def _text(pointer: Any) -> str | None:
    return cast(bytes, ffi.string(pointer)).decode(errors="replace") if pointer else None


def native_plugin(path: Path, name: str, threads: int | None) -> SimpleNamespace:
    """An object with a hook for each function that the library exports."""
    library = Library(path, name)
    if threads:
        library.use_threads(threads)
    calls = _Calls(library.functions)
    return SimpleNamespace(**{function: calls.hook(function) for function in library.functions})


class _Calls:
    """Most hooks only convert their arguments, as their hookspecs name them. Those that do more are methods here."""

    def __init__(self, functions: dict[str, Callable[..., Any]]) -> None:
        self._c = functions
        self._metrics: Any = ffi.new("ModelMetrics *")
        self._table: HostTable | None = None

    def hook(self, name: str) -> Any:
        if hasattr(self, name):
            return getattr(self, name)
        spec = getattr(hookspecs, name)
        parameters = list(inspect.signature(spec).parameters)

        @functools.wraps(spec)  # so pluggy passes all of the hookspec's arguments, in order
        def call(*values: Any) -> Any:
            arguments = dict(zip(parameters, values, strict=True))
            result = self._c[name](*map(self._to_c, parameters, values))
            if "metrics" in arguments:
                self._copy_metrics(arguments["metrics"])
            return result

        return call

    def _to_c(self, parameter: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return ffi.from_buffer(_C_ARRAYS[value.dtype.type], value.data)
        if isinstance(value, str):
            return bytes(Path(value)) if parameter == "path" else value.encode(errors="replace")
        return self._metrics if parameter == "metrics" else value

    def _copy_metrics(self, metrics: Metrics) -> None:
        c = self._metrics
        metrics.step, metrics.loss, metrics.ppl, metrics.fl_updates = c.step, c.loss, c.ppl, c.fl_updates
        metrics.gpu_calls, metrics.cpu_fallbacks = c.gpu_calls, c.cpu_fallbacks
        metrics.custom_info = _text(c.custom_info) or ""  # as an array, it is read no further than its end
        if self._table:
            self._table.raise_interrupt()

    def model_last_error(self) -> str | None:
        if self._table:
            self._table.raise_interrupt()
        return _text(self._c["model_last_error"]())

    def model_describe(self) -> Any:
        text = _text(self._c["model_describe"]())
        try:
            return json.loads(text or "{}")
        except ValueError as error:
            raise UzaleatError(f"it gave text that is not JSON ({error})") from error

    def model_attach(self, host: Workspace) -> None:
        self._table = HostTable(host)
        self._c["model_attach"](self._table.struct)

    def model_forward(self, tokens: Tensor, extra_loss: list[Tensor]) -> Tensor | None:
        if not (table := self._table):
            raise UzaleatError("it needs the host table, so the plugin must also export model_attach")
        extra = ffi.new("UzTensor *")
        logits = self._c["model_forward"](table.lend(tokens), extra)
        table.raise_interrupt()
        if not logits and table.last_error and "model_last_error" not in self._c:
            raise UzaleatError(table.last_error)
        extra_loss += [table.tensor(extra[0])] if extra[0] else []
        return table.tensor(logits) if logits else None
