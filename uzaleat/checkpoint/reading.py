"""Opens a model file. Tensors are read one at a time, when they are asked for."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array

FORMAT_VERSION = 1
VERSION_KEY, FACTS_KEY = "uzaleat.format", "uzaleat.facts"


def is_ours(path: Path) -> bool:
    """By its opening, so that one of our files that was cut short is told from a file that never was one."""
    with path.open("rb") as file:
        opening = file.read(2**16)
    return opening[8:9] == b"{" and (b'"uzaleat.' in opening or b'{"__metadata__":{"uzaleat.'.startswith(opening[8:]))


def _unreadable(path: Path) -> UzaleatError:
    if not (size := path.stat().st_size):
        return UzaleatError(f"{path} is empty, so it holds no model; delete it, or name another --model")
    if is_ours(path):
        return UzaleatError(f"{path} is cut off or damaged, at {size:,} bytes; copy it again")
    if path.suffix in (".gutr", ".py", ".so"):
        flag = "--model-so" if path.suffix == ".so" else "--plugin"
        return UzaleatError(f"{path} is not a uzaLEAT model file, but a model's code; use {flag} {path}")
    return UzaleatError(f"{path} is not a uzaLEAT model file; name another --model, or its plugin with --model-so")


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not path.is_file():
                what = "is not a file" if path.exists() else "does not exist; train it first, or name another --model"
                if path.name and (near := path.with_name(f"{path.name}.uleat")).is_file():
                    what = f"is not a model file; did you mean {near}?"
                raise UzaleatError(f"{path} {what}")
            path.open("rb").close()  # safetensors calls every file that it cannot open missing
            self._file = safe_open(path, "numpy")
        except SafetensorError as error:
            raise _unreadable(path) from error
        except OSError as error:
            raise UzaleatError(f"cannot read {path}: {error.strerror or error}") from error
        metadata = self._file.metadata() or {}
        if VERSION_KEY not in metadata:
            raise UzaleatError(f"{path} is a safetensors file, but not a uzaLEAT model; name another --model")
        if metadata[VERSION_KEY] != str(FORMAT_VERSION):
            raise UzaleatError(
                f"{path} has format version {metadata[VERSION_KEY][:20]}, and this uzaLEAT reads version "
                f"{FORMAT_VERSION}; upgrade uzaLEAT"
            )
        try:
            self.facts: dict[str, Any] = json.loads(metadata[FACTS_KEY])
        except (KeyError, ValueError, RecursionError) as error:
            raise self.damaged("its header cannot be read") from error

    def damaged(self, reason: str) -> UzaleatError:
        return UzaleatError(f"{self.path} is damaged: {reason}")

    def tensor(self, name: str, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
        try:
            values: Array = self._file.get_tensor(name)
        except (SafetensorError, TypeError) as error:
            raise self.damaged(f"it has no readable tensor {name!r}") from error
        if values.dtype != dtype or shape not in (None, values.shape):
            raise self.damaged(f"{name!r} is {values.dtype} {list(values.shape)}, not {dtype} {list(shape or [])}")
        return values
