"""The cache folder, all of whose content can be made again. It has small files, and entries for data and models.

An entry is a folder that is named by a hash of all it depends on, and appears only whole. Its manifest, a small file,
holds a hash of each of its other files, so an entry that is damaged counts as absent.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.system.files import install, replacing, sync

VERSION = 10  # of entries; raise it when the same files and options would give other tokens, or the layout changes
MAX_BYTES = 8 << 30
ABANDONED_SECONDS = 24 * 3600
REHASHED_BYTES = 1 << 22  # a smaller file is hashed every time
SETTLED_SECONDS = 3  # longer than a tick of any file system's clock

_MANIFEST = "manifest.bin"
_DRAFT = "draft-"
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uzaleat"


class CacheFile:
    """A small file in that folder, with a digest against damage. A folder that fails, or no home, is no error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self) -> bytes:
        """Its content; empty if it is absent or damaged."""
        try:
            stored = (cache_folder() / self._name).read_bytes()
        except (OSError, RuntimeError):
            return b""
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return data if hashlib.sha256(data).digest() == digest else b""

    def write(self, data: bytes) -> None:
        with suppress(OSError, RuntimeError):
            path = cache_folder() / self._name
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(hashlib.sha256(data).digest() + data)


def unusable(error: OSError) -> UzaleatError:
    return UzaleatError(
        f"Cannot use the cache in {cache_folder()}: {error.strerror}. Set XDG_CACHE_HOME to another folder."
    )


def key_of(*key: Any) -> str:
    return hashlib.sha256(json.dumps([VERSION, *key]).encode()).hexdigest()[:32]


def entry_path(*key: Any) -> Path:
    return cache_folder().absolute() / "data" / key_of(*key)


def read_entry(entry: Path) -> Any:
    """The facts stored with an entry, which now counts as used. None if it is absent or damaged."""
    try:
        manifest = json.loads(CacheFile(str(entry / _MANIFEST)).read())
        if not all(_is_intact(entry / name, *known) for name, known in manifest["files"].items()):
            return None
    except (OSError, ValueError):
        return None
    with suppress(OSError):
        os.utime(entry)
    return manifest["facts"]


def _is_intact(path: Path, digest: str, stamp: list[int]) -> bool:
    status = path.stat()
    return (status.st_size >= REHASHED_BYTES and _stamp(status) == stamp) or file_hash(path) == digest


def _stamp(status: os.stat_result) -> list[int]:
    """The figures of a file that any write to it changes."""
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def remembered(entry: Path, make: Callable[[Path], Any]) -> Any:
    """The facts of an entry, computed once. On a miss `make` returns them, and may fill the folder that it gets."""
    try:
        if (facts := read_entry(entry)) is None:
            with draft_folder(entry.parent) as draft:
                (folder := draft / "entry").mkdir()
                publish(folder, entry, facts := make(folder))
    except OSError as error:
        raise unusable(error) from error
    return facts


@contextmanager
def draft_folder(entries: Path | None = None) -> Iterator[Path]:
    """A place to build entries, on the cache's own file system."""
    entries = entries or entry_path().parent
    entries.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=entries, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def publish(draft: Path, entry: Path, facts: Any) -> None:
    draft.mkdir(exist_ok=True)
    files = {file.name: [_hash(file), _stamp(file.stat())] for file in draft.iterdir()}
    CacheFile(str(draft / _MANIFEST)).write(json.dumps({"files": files, "facts": facts}).encode())
    sync(*draft.iterdir())
    if entry.exists() and read_entry(entry) is None:
        shutil.rmtree(entry, ignore_errors=True)
    try:
        install(draft, entry)
    except OSError:
        if not entry.exists():  # else another run was first, with the same content
            raise


def file_hash(path: Path) -> str | None:
    """A file's SHA-256; None if it is unreadable. A large file's is cached by its ctime, which no program can set."""
    try:
        status = path.stat()
        is_settled = time.time() - status.st_ctime > SETTLED_SECONDS  # else an edit might leave the time as it is
        if status.st_size >= REHASHED_BYTES and is_settled:
            with suppress(UzaleatError):  # the cache cannot be written
                return str(remembered(entry_path("hash", *_stamp(status)), lambda _: _hash(path)))
        return _hash(path)
    except OSError:
        return None


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def evict(keep: list[Path], most_bytes: int) -> None:
    """Removes the least recently used entries beside those to `keep`. A run that has one mapped goes on reading it."""
    found = []
    for entry in keep[0].parent.iterdir():
        with suppress(OSError):  # another run may be evicting too
            used = entry.stat().st_mtime
            if not entry.name.startswith(_DRAFT):
                found.append((entry in keep, used, sum(file.stat().st_size for file in entry.iterdir()), entry))
            elif time.time() - used > ABANDONED_SECONDS:
                shutil.rmtree(entry)
    total = 0
    for kept, _, size, entry in sorted(found, reverse=True):
        total += size
        if total > most_bytes and not kept:
            shutil.rmtree(entry, ignore_errors=True)
