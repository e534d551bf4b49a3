"""Writes a model file so that, whatever happens, the one on disk is whole."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from errno import EDQUOT, ENOSPC
from pathlib import Path
from typing import Any, BinaryIO, Self

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.modelfile.container import MAX_HEADER_BYTES, MAX_TENSORS, Content, header_of, write_container
from uzaleat.modelfile.reading import FACTS_KEY, FORMAT_VERSION, VERSION_KEY
from uzaleat.options import size_text
from uzaleat.system.files import FolderLock, allocate, install, new_parents, sync

PROBE_BYTES = 2**16


def drafts_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.drafts")


class CheckpointWriter:
    """The right to write one model file, held for a whole run.

    It is a locked folder beside the file, in which drafts are made. Having it proves that the place can be written,
    and whatever a killed run left in it is cleared by the next.
    """

    def __init__(self, path: Path) -> None:
        self._typed, self._path = path, Path(os.path.realpath(path))  # through a link, so that the link stays one
        self._lock: FolderLock | None = None

    def __enter__(self) -> Self:
        try:
            self._check_replaceable()
            with ExitStack() as stack:
                stack.enter_context(new_parents(self.path))
                self._take_lock()
                stack.callback(self._release)
                for draft in self.drafts.iterdir():
                    shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
                self._held = stack.pop_all()
        except OSError as error:
            raise UzaleatError(f"cannot write {self.shown}: {error.strerror}; name another --model") from error
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    @property
    def path(self) -> Path:
        """Where the file is now, which follows its folder through a rename."""
        if self._lock and (folder := self._lock.parent()):
            self._path = folder / self._path.name
        return self._path

    @property
    def shown(self) -> Path:
        """As the user typed it, while that leads to the file."""
        with suppress(FileNotFoundError):  # the working folder is gone
            if Path(os.path.realpath(self._typed)) == self.path:
                return self._typed
        return self.path

    @property
    def drafts(self) -> Path:
        """It is made again if it was deleted, as a move to another disk does."""
        if self._lock and not self._lock.holds(drafts_of(self.path)):
            with self.saving():
                self._take_lock()
        return drafts_of(self.path)

    def sibling(self, name: str) -> Path:
        """A file in the same folder, by a path like the user's."""
        return (self.path if self.shown.is_symlink() else self.shown).with_name(name)

    def _check_replaceable(self) -> None:
        if (self.path / "config.json").is_file():
            raise UzaleatError(f"--model is the file to write; to tune the checkpoint {self.shown}, give it as --from")
        if self.path.suffix.lower() == ".gguf" and not self.path.exists():
            ours = self.shown.with_suffix(".uleat")
            raise UzaleatError(
                f"--model {self.shown} would be no GGUF; name it {ours}, and then run `uzaleat export --format gguf`"
            )
        if self.path.is_dir():
            raise UzaleatError(f"--model {self.shown} is a folder; name a file, such as {self.shown / 'model.uleat'}")
        if self.path.exists() and not self.path.is_file():
            raise UzaleatError(f"--model {self.shown} is a pipe or device; name a file")
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise UzaleatError(f"cannot write {self.shown}: it is read-only; name another --model")

    def _take_lock(self) -> None:
        try:
            lock = FolderLock(drafts_of(self.path))
        except BlockingIOError:
            raise UzaleatError(f"another run is training {self.shown}; wait for it, or name another --model") from None
        if self._lock:
            self._lock.release()
        self._lock = lock

    def _release(self) -> None:
        assert self._lock
        if self._lock.holds(drafts := drafts_of(self.path)):
            shutil.rmtree(drafts, ignore_errors=True)
        self._lock.release()
        self._lock = None

    @contextmanager
    def saving(self, size: int = 0) -> Iterator[None]:
        """Explains a failure of the disk. `size` is the bytes that are needed, if that is known."""
        try:
            yield
        except OSError as error:
            kept = "; the earlier checkpoint is whole" if self.path.exists() else ""
            room = size_text(size) if size else "some space"
            advice = f". Free {room}, and give the same command again" * (error.errno in (ENOSPC, EDQUOT))
            raise UzaleatError(f"cannot save {self.shown}: {error.strerror or error}{kept}{advice}") from error

    @contextmanager
    def drafting(self, draft: Path, size: int = 0) -> Iterator[BinaryIO]:
        """A file in `drafts`, which is there afterwards only if it is whole."""
        try:
            with self.saving(size), draft.open("wb") as file:
                yield file
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def reserve(self, size: int) -> None:
        """Holds that many bytes of the disk, in place of any that were held. Reserve 0 to use them."""
        with self.drafting(self.drafts / "reserve", size) as file:
            allocate(file, size)

    def require_room(self) -> None:
        """A plugin may not notice that the disk filled up as it wrote. Then nothing more can be written either."""
        with self.drafting(probe := self.drafts / "probe") as file:
            file.write(os.urandom(PROBE_BYTES))  # a file system may compress zeros to nothing
        probe.unlink()

    def write(self, facts: Mapping[str, Any], tensors: Mapping[str, Array | Content]) -> None:
        self.write_draft("model", facts, tensors)
        self.install(self.drafts / "model")

    def header(self, facts: Mapping[str, Any], contents: Mapping[str, Content]) -> bytes:
        """Refuses a file that could not be opened again."""
        header = header_of({VERSION_KEY: str(FORMAT_VERSION), FACTS_KEY: json.dumps(facts)}, contents)
        if len(header) > MAX_HEADER_BYTES or len(contents) > MAX_TENSORS:
            raise UzaleatError(
                f"cannot save {self.shown}: it would have {len(contents):,} tensors and a header of {len(header):,} "
                f"bytes, and the limits are {MAX_TENSORS:,} and {MAX_HEADER_BYTES:,}"
            )
        return header

    def write_draft(self, name: str, facts: Mapping[str, Any], tensors: Mapping[str, Array | Content]) -> None:
        contents = {key: t if isinstance(t, Content) else Content.of(t) for key, t in tensors.items()}
        header = self.header(facts, contents)
        with self.drafting(self.drafts / name) as file:
            write_container(file, header, contents)

    def install(self, draft: Path) -> None:
        """Puts a finished draft in the file's place."""
        with self.saving():
            sync(draft)
            install(draft, self.path)
            sync(self.path.parent)
