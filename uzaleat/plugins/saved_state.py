"""What a plugin's own model_save writes, as tensors of bytes, and the way back."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.plugins.plugin import Hooks

FILENAME = "state"


@contextmanager
def saved_files(hooks: Hooks, scratch: Path | None) -> Iterator[dict[str, Path]]:
    """By name: the file that it was asked to write, and any that it put beside it. Empty if it wrote no byte."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        hooks.call("model_save", path=str(Path(folder, FILENAME)))
        sizes = {path: path.stat().st_size for path in sorted(Path(folder).rglob("*")) if path.is_file()}
        yield {path.relative_to(folder).as_posix(): path for path in sizes} if any(sizes.values()) else {}


def load_files(hooks: Hooks, names: Sequence[str], read: Callable[[str], Iterable[Array | bytes]]) -> None:
    """`read` gives the content of a file, in pieces."""
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                raise UzaleatError(f"the model file is damaged: it names the file {name!r}, outside its own folder")
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            with Path(folder, name).open("wb") as file:
                file.writelines(map(bytes, read(name)))
        hooks.call("model_load", path=str(Path(folder, FILENAME)))
