"""A checkpoint's files, in a folder or on the hub."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path

from uzaleat.errors import UzaleatError
from uzaleat.interop.config import Config

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
HUB_FILE = re.compile(r"(\w[\w.-]*/){2,}\w[\w.+-]*", re.ASCII)
SINGLE_ENDINGS = ".pth", ".st"


class Repository(ABC):
    """If it is `single`, it is named by one file of RWKV, and has the files beside that too."""

    title: str
    single: str | None = None  # that file's name

    @abstractmethod
    def names(self) -> list[str]:
        """Those of its files, as far as they can be found out."""

    @abstractmethod
    def file(self, name: str) -> Path | None:
        """The file's local path, fetched if need be; None if there is no such file."""

    def has(self, name: str) -> bool:
        """Whether the file exists, without fetching it."""
        return self.file(name) is not None

    def title_of(self, name: str) -> str:
        return self.title.removesuffix(self.single) + name if self.single else f"{self.title}/{name}"

    def lacks(self, what: str, advice: str = "") -> UzaleatError:
        return UzaleatError(f"{self.title} has no {what}" + f"; {advice}" * bool(advice))

    def config(self, name: str) -> Config:
        """A JSON file's options; empty if there is no such file."""
        path, title = self.file(name), self.title_of(name)
        return Config.from_file(path, title) if path else Config({}, title)


class Folder(Repository):
    def __init__(self, path: Path, is_single: bool = False) -> None:
        self.title = str(path)
        self._path, self.single = (path.parent, path.name) if is_single else (path, None)

    def names(self) -> list[str]:
        return [path.name for path in self._path.glob("*")]

    def file(self, name: str) -> Path | None:
        return self._path / name if os.path.isfile(self._path / name) else None  # noqa: PTH113, for it never raises


def local_folder(name: str) -> Folder | None:
    """The local checkpoint of that name; None if it can only be a name on the hub."""
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if name and os.path.isdir(path):  # noqa: PTH112
        return Folder(path)
    if os.path.isfile(path):  # noqa: PTH113
        if path.suffix in SINGLE_ENDINGS:
            return Folder(path, is_single=True)
        beside = f", such as {path.parent}" * (path.parent / "config.json").is_file()
        raise UzaleatError(f"{name} is a file; name a folder with a config.json and safetensors weights{beside}")
    if name.startswith(("http://", "https://")):
        raise UzaleatError(f"{name} is an address; give the model's name, such as openai-community/gpt2")
    if name.endswith(SINGLE_ENDINGS):
        if not HUB_FILE.fullmatch(name) or os.path.isdir(path.parent):  # noqa: PTH112
            raise UzaleatError(f"{name} does not exist here; a file on the hub is named as OWNER/REPOSITORY/FILE.pth")
    elif name.endswith(".gguf"):
        raise UzaleatError(f"{name} does not exist here; a file on the hub is named as OWNER/REPOSITORY/FILE.gguf")
    elif not HUB_NAME.fullmatch(name) or name.endswith((".uleat", ".safetensors")):
        raise UzaleatError(f"{name!r} does not exist here, and is no model's name, such as openai-community/gpt2")
    return None
