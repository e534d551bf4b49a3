"""What is remembered of a device between runs. All of it can be made again, so a folder that fails is no error."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from uzaleat.backends.vulkan.devices import DeviceInfo

_DIGEST_BYTES = 32


class CacheFile:
    """It carries a digest, since a driver may crash on a damaged pipeline cache."""

    def __init__(self, device: DeviceInfo, topic: str) -> None:
        key = hashlib.sha256(f"{device.name}\n{device.driver}\n{device.api_version}".encode()).hexdigest()[:16]
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "uzaleat", "vulkan")
        self._path = folder / f"{key}.{topic}"

    def read(self) -> bytes:
        """Nothing, if it is absent or damaged."""
        try:
            stored = self._path.read_bytes()
        except OSError:
            return b""
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return data if hashlib.sha256(data).digest() == digest else b""

    def write(self, data: bytes) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as aside:
                draft = Path(aside, "draft")
                draft.write_bytes(hashlib.sha256(data).digest() + data)
                draft.replace(self._path)
