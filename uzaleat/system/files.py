"""Files: atomic writes, locks, reading at an offset, and the standard streams."""

import fcntl
import mmap
import os
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO

LIBRARY_FLAGS = os.RTLD_NOW | os.RTLD_LOCAL  # for dlopen: a missing symbol fails at once, and none is shared
PRINTED_TO = Path("/dev/stdout"), Path("/dev/stderr")  # links to the files that this process prints to


class OpenFile:
    """A file that any thread can read at any offset. It is closed when this object is collected."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        weakref.finalize(self, file.close)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, start: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, start)

    def read_into(self, start: int, memory: memoryview) -> int:
        """Returns how many bytes it read, which fill the memory unless the file ends first."""
        memory, done = memory.cast("B") if memory.nbytes else memory, 0
        while done < memory.nbytes and (count := os.preadv(self._descriptor, [memory[done:]], start + done)):
            done += count
        return done

    def write(self, start: int, memory: memoryview) -> None:
        memory, done = memory.cast("B"), 0
        while done < memory.nbytes:
            done += os.pwrite(self._descriptor, memory[done:], start + done)

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def lock_shared(self) -> None:
        """Until it is closed. It waits for any `lock_alone`."""
        with suppress(OSError):  # where there are no locks, nobody has that one either
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def lock_alone(self) -> bool:
        """Whether a change would reach nobody else: none has it locked, and it has no second name."""
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return os.fstat(self._descriptor).st_nlink == 1
        return False

    def mapped(self, copy_on_write: bool = False) -> mmap.mmap:
        return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY if copy_on_write else mmap.ACCESS_READ)


def cold_read_rate(folder: Path, size: int = 2**26) -> float:
    """The bytes a second that the disk of that folder gives, past the system's cache. It writes a file with no name."""
    with tempfile.TemporaryFile(dir=folder) as opened:
        file, piece = OpenFile(opened), memoryview(bytearray(os.urandom(2**22)))  # which no file system can compress
        for start in range(0, size, len(piece)):
            file.write(start, piece)
        file.sync()
        with suppress(AttributeError):
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.perf_counter()
        return sum(file.read_into(start, piece) for start in range(0, size, len(piece))) / (time.perf_counter() - began)


def _opened(path: Path, stack: ExitStack) -> int:
    """A descriptor of a file or folder, which the stack closes."""
    stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
    return descriptor


def sync(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    with ExitStack() as stack:
        for path in paths:
            os.fsync(_opened(path, stack))


def allocate(file: IO[bytes], size: int) -> None:
    """Reserves that many bytes of the disk for the file."""
    if size:
        os.posix_fallocate(file.fileno(), 0, size)


def keep(path: Path, kept: Path) -> None:
    """Gives a file that is about to be replaced a second name. With a hard link, `path` is never missing."""
    try:
        os.link(path, kept)
    except OSError:  # FAT has no links
        path.rename(kept)


def install(draft: Path, target: Path, earlier: Path | None = None) -> None:
    """Renames a finished file or folder over `target`, and gives it the permissions that `target` had.

    A folder that has content cannot be renamed over. It is moved to `earlier` first; without that, it is an error.
    """
    for path in (draft, *draft.rglob("*")):
        with suppress(FileNotFoundError, PermissionError):  # nothing is replaced, or the file system has no modes
            shutil.copymode(target / path.relative_to(draft), path)
    try:
        if earlier and draft.is_dir() and target.is_dir():
            target.rename(earlier)
        draft.replace(target)
    finally:
        if earlier and earlier.exists() and not target.exists():
            earlier.rename(target)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """An atomic write: yields a path to write a file or folder at, and installs that if the block succeeds."""
    with tempfile.TemporaryDirectory(prefix=".uzaleat-", dir=target.parent) as aside:
        (folder := Path(aside, "draft")).mkdir()
        yield (draft := folder / target.name)  # alone in its folder, and with the ending that a library may expect
        install(draft, target, Path(aside, "earlier"))


@contextmanager
def new_parents(path: Path) -> Iterator[None]:
    """Makes the missing folders above a path, and afterwards removes those of them that are still empty."""
    missing = [folder for folder in path.parents if not folder.exists()]
    try:
        if missing:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()


class FolderLock:
    """Makes a folder and locks it, until `release` or the end of the process. BlockingIOError if it is taken."""

    def __init__(self, folder: Path) -> None:
        while True:
            folder.mkdir(exist_ok=True, parents=True)
            with suppress(FileNotFoundError), ExitStack() as stack:  # its last holder may remove it meanwhile
                self._lock, self._parent = _opened(folder, stack), _opened(folder.parent, stack)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self.holds(folder):
                    self.release = stack.pop_all().close
                    return

    def holds(self, folder: Path) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self._lock), folder.stat())
        return False

    def parent(self) -> Path | None:
        """The present path of the folder above, which may have been renamed. None if that is gone."""
        return folder if (folder := Path(f"/proc/self/fd/{self._parent}").resolve()).is_dir() else None


def discard(stream: TextIO) -> None:
    """Silences a stream that cannot be written, or Python would try again as it exits, and change the exit status."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def open_closed_streams() -> None:
    """Opens each closed standard stream, whose number would else go to the next file, which would be printed into."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115


def take_stdout() -> TextIO:
    """Returns standard output. From here on, all that is printed, in Python or in C, goes to standard error."""
    taken = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return taken
