"""The C kernel of an op from a pack."""

import functools
from pathlib import Path
from typing import Any

import cffi
import numpy as np

from uzaleat.backends import guard
from uzaleat.graph.packs.call import PackCall
from uzaleat.graph.packs.loading import file_beside
from uzaleat.graph.tensor import Array
from uzaleat.system.files import LIBRARY_FLAGS


@functools.cache
def _library(path: Path, function: str, has_state: bool) -> tuple[Any, Any]:
    """Loads a pack's library. It is never unloaded, since plans point into it."""
    ffi = cffi.FFI()
    results = "float *, float *" if has_state else "float *"
    ffi.cdef(f"void {function}(int64_t, const float *const *, const int64_t *, const double *, {results});")
    return ffi, ffi.dlopen(str(path), LIBRARY_FLAGS)


class PackKernel:
    def __init__(self, op: PackCall) -> None:
        filename, _, name = str(op.definition.kernel).rpartition(":")
        self._op, self._culprit = op, (str(op.entry), f"its C kernel {name}")
        with op.entry.blamed("as its C kernel was loaded"):
            path = file_beside(type(op.definition), filename)
            self._ffi, library = guard.guarded(_library, str(op.entry), "its start-up code")(path, name, op.sequence)
            self.function = getattr(library, name)
        self.running, self.blame = guard.RUNNING, guard.blame(*self._culprit)

    def __call__(self, *arrays: Array) -> Array:
        """As the op's `numpy`, on dense arrays and on the calling thread."""
        op, ffi = self._op, self._ffi
        state, tensors = arrays[: op.sequence], arrays[op.sequence :]
        result = np.empty((len(tensors[op.shared.index(False)]), op.width), np.float32)
        inputs, outputs = ([ffi.from_buffer("float[]", x) for x in part] for part in (tensors, (result, *state)))
        widths = op.widths([x.shape for x in tensors])
        guard.guarded(self.function, *self._culprit)(len(result), inputs, widths, op.numbers, *outputs)
        return result
