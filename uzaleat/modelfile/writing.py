"""Writes a model file so that, whatever happens, the one on disk is whole."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from errno import EDQUOT, ENOSPC
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.modelfile.container import MAX_HEADER_BYTES, MAX_TENSORS, Content, header_of, write_container
from uzaleat.modelfile.reading import FACTS_KEY, FORMAT_VERSION, VERSION_KEY
from uzaleat.options import size_text

PROBE_BYTES = 2**16


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _descriptor(path) as descriptor:
        os.fsync(descriptor)


def drafts_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.drafts")


class _Held(NamedTuple):
    """Descriptors of the file's folder, and of the locked one within it."""

    folder: int
    lock: int


class CheckpointWriter:
    """The right to write one model file, held for a whole run.

    It is a locked folder beside the file, in which drafts are made. Having it proves that the place can be written,
    and whatever a killed run left in it is cleared by the next.
    """

    def __init__(self, path: Path) -> None:
        self._typed, self._path = path, Path(os.path.realpath(path))  # through a link, so that the link stays one
        self._new_folders: list[Path] = []
        self._held: _Held | None = None

    def __enter__(self) -> Self:
        try:
            self._check_replaceable()
            self._new_folders = [folder for folder in self.path.parents if not folder.exists()]
            self._take_lock()
            for draft in self.drafts.iterdir():
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        except OSError as error:
            self._remove_unused_folders()
            raise UzaleatError(f"cannot write {self.shown}: {error.strerror}; name another --model") from error
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_locked():
            shutil.rmtree(drafts_of(self.path), ignore_errors=True)
        self._let_go()
        self._remove_unused_folders()

    @property
    def path(self) -> Path:
        """Where the file is now, which follows its folder through a rename."""
        if self._held and (folder := Path(f"/proc/self/fd/{self._held.folder}").resolve()).is_dir():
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
        if self._held and not self._is_locked():
            with self.saving():
                self._take_lock()
        return drafts_of(self.path)

    def sibling(self, name: str) -> Path:
        """A file in the same folder, by a path like the user's."""
        return (self.path if self.shown.is_symlink() else self.shown).with_name(name)

    def _check_replaceable(self) -> None:
        if self.path.is_dir():
            raise UzaleatError(f"--model {self.shown} is a folder; name a file, such as {self.shown / 'model.uleat'}")
        if self.path.exists() and not self.path.is_file():
            raise UzaleatError(f"--model {self.shown} is a pipe or device; name a file")
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise UzaleatError(f"cannot write {self.shown}: it is read-only; name another --model")

    def _take_lock(self) -> None:
        while not self._is_locked():
            drafts = drafts_of(self.path)
            drafts.mkdir(exist_ok=True, parents=True)
            with suppress(FileNotFoundError), _descriptor(drafts) as lock:  # a run that ended may remove it meanwhile
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    advice = "wait for it, or name another --model"
                    raise UzaleatError(f"another run is training {self.shown}; {advice}") from None
                self._let_go()
                self._held = _Held(os.open(drafts.parent, os.O_RDONLY), os.dup(lock))

    def _is_locked(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self._held and os.path.samestat(os.fstat(self._held.lock), drafts_of(self.path).stat()))
        return False

    def _let_go(self) -> None:
        for descriptor in self._held or ():
            os.close(descriptor)
        self._held = None

    def _remove_unused_folders(self) -> None:
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()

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
            if size:
                os.posix_fallocate(file.fileno(), 0, size)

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
            with suppress(FileNotFoundError, PermissionError):  # the first save, or a file system with no modes
                shutil.copymode(self.path, draft)
            _sync(draft)
            draft.replace(self.path)
            _sync(self.path.parent)
