"""What is remembered between commands. All of it can be made again."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uzaleat"


class CacheFile:
    """A small file in that folder, with a digest against damage. A folder that fails, or no home, is no error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self) -> bytes:
        """Nothing, if it is absent or damaged."""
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
            with tempfile.TemporaryDirectory(dir=path.parent) as aside:
                draft = Path(aside, "draft")
                draft.write_bytes(hashlib.sha256(data).digest() + data)
                draft.replace(path)
