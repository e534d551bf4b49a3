"""What a plugin's own model_save writes, as tensors of bytes, and the way back."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.plugins.hooks import Hooks

FILENAME = "state"


@contextmanager
def saved_files(hooks: Hooks, scratch: Path | None) -> Iterator[dict[str, Array]]:
    """By name: the file that it was asked to write, and any that it put beside it. Empty if it wrote no byte."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        hooks.call("model_save", path=str(Path(folder, FILENAME)))
        sizes = {path: path.stat().st_size for path in sorted(Path(folder).rglob("*")) if path.is_file()}
        yield {
            path.relative_to(folder).as_posix(): np.memmap(path, np.uint8, "r") if size else np.zeros(0, np.uint8)
            for path, size in sizes.items()
            if any(sizes.values())
        }


def load_files(hooks: Hooks, names: Sequence[str], read: Callable[[str], Array]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                raise UzaleatError(f"the model file is damaged: it names the file {name!r}, outside its own folder")
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            read(name).tofile(Path(folder, name))
        hooks.call("model_load", path=str(Path(folder, FILENAME)))
