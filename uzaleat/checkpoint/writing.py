"""Writes a model file so that, whatever happens, the one on disk is whole."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from errno import EDQUOT, ENOSPC
from pathlib import Path
from typing import Any, BinaryIO, Self

from uzaleat.checkpoint.container import Content, header_of, write_container
from uzaleat.checkpoint.limits import MOST_HEADER_BYTES, MOST_TENSORS
from uzaleat.checkpoint.reading import FACTS_KEY, FORMAT_VERSION, VERSION_KEY
from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array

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


class CheckpointWriter:
    """The right to write one model file, held for a whole run.

    It is a locked folder beside the file, in which drafts are made. Having it proves that the place can be written,
    and whatever a killed run left in it is cleared by the next.
    """

    def __init__(self, path: Path) -> None:
        self.shown, self.path = path, Path(os.path.realpath(path))  # through a link, so that the link stays one
        self.drafts = self.path.parent / f".{self.path.name}.drafts"
        self._new_folders: list[Path] = []

    def __enter__(self) -> Self:
        try:
            self._check_replaceable()
            self._new_folders = [folder for folder in self.path.parents if not folder.exists()]
            self._lock = self._take_lock()
            for draft in self.drafts.iterdir():
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        except BlockingIOError:
            raise UzaleatError(f"another run is training {self.shown}; wait for it, or name another --model") from None
        except OSError as error:
            self._remove_unused_folders()
            raise UzaleatError(f"cannot write {self.shown}: {error.strerror}; name another --model") from error
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self.drafts, ignore_errors=True)
        os.close(self._lock)
        self._remove_unused_folders()

    def _check_replaceable(self) -> None:
        if self.path.is_dir():
            raise UzaleatError(f"--model {self.shown} is a folder; name a file, such as {self.shown / 'model.uleat'}")
        if self.path.exists() and not self.path.is_file():
            raise UzaleatError(f"--model {self.shown} is a pipe or device; name a file")
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise UzaleatError(f"cannot write {self.shown}: it is read-only; name another --model")

    def _take_lock(self) -> int:
        while True:
            self.drafts.mkdir(exist_ok=True, parents=True)
            with suppress(FileNotFoundError), _descriptor(self.drafts) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(descriptor), self.drafts.stat()):  # else a run that ended removed it
                    return os.dup(descriptor)

    def _remove_unused_folders(self) -> None:
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Explains a failure of the disk."""
        try:
            yield
        except OSError as error:
            kept = "; the earlier checkpoint is whole" if self.path.exists() else ""
            advice = ". Free some space, and give the same command again" * (error.errno in (ENOSPC, EDQUOT))
            raise UzaleatError(f"cannot save {self.shown}: {error.strerror or error}{kept}{advice}") from error

    @contextmanager
    def drafting(self, draft: Path) -> Iterator[BinaryIO]:
        """A file in `drafts`, which is there afterwards only if it is whole."""
        try:
            with self.saving(), draft.open("wb") as file:
                yield file
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def require_room(self) -> None:
        """A plugin may not notice that the disk filled up as it wrote. Then nothing more can be written either."""
        with self.drafting(probe := self.drafts / "probe") as file:
            file.write(os.urandom(PROBE_BYTES))  # a file system may compress zeros to nothing
        probe.unlink()

    def write(self, facts: Mapping[str, Any], tensors: Mapping[str, Array | Content]) -> None:
        self.write_draft(draft := self.drafts / "model", facts, tensors)
        self.install(draft)

    def write_draft(self, draft: Path, facts: Mapping[str, Any], tensors: Mapping[str, Array | Content]) -> None:
        contents = {name: t if isinstance(t, Content) else Content.of(t) for name, t in tensors.items()}
        header = header_of({VERSION_KEY: str(FORMAT_VERSION), FACTS_KEY: json.dumps(facts)}, contents)
        if len(header) > MOST_HEADER_BYTES or len(contents) > MOST_TENSORS:
            raise UzaleatError(
                f"cannot save {self.shown}: it would have {len(contents):,} tensors and a header of {len(header):,} "
                f"bytes, and the limits are {MOST_TENSORS:,} and {MOST_HEADER_BYTES:,}"
            )
        with self.drafting(draft) as file:
            write_container(file, header, contents)

    def install(self, draft: Path) -> None:
        """Puts a finished draft in the file's place."""
        with self.saving():
            with suppress(FileNotFoundError, PermissionError):  # the first save, or a file system with no modes
                shutil.copymode(self.path, draft)
            _sync(draft)
            draft.replace(self.path)
            _sync(self.path.parent)
