"""Finds the GGUF file that a name stands for: a path, a folder, a file or a quantization on the hub, or Ollama's."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.interop.gguf.container import SHARD_NAME, GgufFile, is_gguf, shard_paths
from uzaleat.interop.hf.repository import Folder, Repository
from uzaleat.interop.hf.weight_files import weight_file_names
from uzaleat.interop.ollama.store import OllamaModel, find_in_store, is_ollama_name
from uzaleat.monitor import Monitor
from uzaleat.untrusted import visible

ENDING, USUAL_TAG, MAX_LISTED = ".gguf", "Q4_K_M", 30
HUB_TAG = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w.-]*)", re.ASCII)
HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[\w.-]*/)*\w[\w.+-]*\.gguf)", re.ASCII)
AS_IN_OLLAMA = re.compile(r"(?!ollama:)(hf\.co/[\w.-]+/[\w.-]+(:[\w.-]+)?|\w[\w.-]*:[\w.-]+)(?<!\.uleat)", re.ASCII)
NO_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)


class NamedGguf(NamedTuple):
    path: Path  # of the file, or of one of its shards
    title: str  # a name that finds it again
    manifest: OllamaModel | None = None  # if it is in Ollama's store

    @property
    def paths(self) -> list[Path]:
        return shard_paths(self.path)


def local_gguf(name: str, monitor: Monitor) -> NamedGguf | None:
    """None unless it is on this machine."""
    if is_ollama_name(name):
        manifest = find_in_store(name)
        return NamedGguf(manifest.path, manifest.title, manifest)
    path = Path(os.path.expanduser(name))  # noqa: PTH111, for it never raises
    if is_gguf(path):
        return NamedGguf(path, name)
    if name and os.path.isdir(path):  # noqa: PTH112
        return gguf_in(Folder(path), monitor)
    if path.suffix == ENDING and os.path.isfile(path):  # noqa: PTH113
        with suppress(OSError), path.open("rb") as file:
            if file.read(12) == b"version http":
                raise UzaleatError(f"{name} is only a pointer of Git LFS; fetch it with `git lfs pull`")
        return NamedGguf(path, name)  # whose reader says what is wrong with it
    return None


def is_on_hub(name: str) -> bool:
    """Whether it has the form OWNER/REPOSITORY:TAG or OWNER/REPOSITORY/FILE.gguf, and no sign of a mistyped path."""
    found = HUB_TAG.fullmatch(name) or HUB_FILE.fullmatch(name)
    return bool(found) and not os.path.lexists(name) and not os.path.isdir(Path(name).parent)  # noqa: PTH112


def find_gguf(name: str, monitor: Monitor) -> NamedGguf | None:
    """None for a name that says nothing of GGUF. A repository on the hub may still hold one, which `gguf_in` finds."""
    if AS_IN_OLLAMA.fullmatch(name) and not os.path.lexists(name):
        on_hub = f", and for the hub's, {name.removeprefix('hf.co/')}" * ("/" in name)
        raise UzaleatError(f"{name} does not exist here; for Ollama's model of that name, give ollama:{name}{on_hub}")
    if not is_on_hub(name):
        return local_gguf(name, monitor)
    from uzaleat.interop.hf.hub import Hub

    if found := HUB_FILE.fullmatch(name):
        return _fetched(Hub(found[1], monitor), found[2])
    repository, _, tag = name.partition(":")
    hub = Hub(repository, monitor)
    if not (names := _models(hub.names())):
        raise hub.lacks("GGUF file", f"if it is a checkpoint, leave out :{tag}")
    if len(tagged := _tagged(names, tag)) != 1:
        raise _choice(hub, tagged or names, f"{'several GGUF files' if tagged else 'no GGUF file'} of the type {tag}")
    return _fetched(hub, tagged[0])


def gguf_in(repository: Repository, monitor: Monitor) -> NamedGguf | None:
    """The model of a folder or repository that has GGUF files, and no checkpoint. Of several, the Q4_K_M."""
    if repository.single or _has_checkpoint(repository) or not (names := _models(repository.names())):
        return None
    if len(names) > 1 and isinstance(repository, Folder):
        names = [name for name in names if not _is_adapter(repository.file(name))] or names
    if len(names) > 1:
        if isinstance(repository, Folder) or len(tagged := _tagged(names, USUAL_TAG)) != 1:
            raise _choice(repository, names, "several GGUF files")
        names = tagged
        monitor.note(f"Taking {names[0]} of {repository.title}; for another, add its type to the name, as in :Q8_0.")
    return _fetched(repository, names[0])


def _is_adapter(path: Path | None) -> bool:
    with suppress(UzaleatError):
        return path is not None and str(GgufFile(path, path.name).keys.get("general.type")) == "adapter"
    return False


def _has_checkpoint(repository: Repository) -> bool:
    """A config.json proves nothing, since many publish one beside their GGUF files."""
    with suppress(UzaleatError):
        return bool(repository.file("config.json") and weight_file_names(repository))
    return False


def _models(names: Iterable[str]) -> list[str]:
    """Each model's file, or its first shard."""
    files = (name for name in names if name.lower().endswith(ENDING) and not NO_MODEL.search(PurePosixPath(name).name))
    return sorted({str(shard_paths(Path(name))[0]) for name in files})


def _tagged(names: list[str], tag: str) -> list[str]:
    """Those whose names end with it, or failing that have it as a word. Q4_0 is not Q4_0_4_4, nor F16 BF16."""
    stems = {name: (found[1] if (found := SHARD_NAME.fullmatch(name)) else name[: -len(ENDING)]) for name in names}
    for end in "$", "[-./]":
        pattern = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix(ENDING))}{end}", re.IGNORECASE)
        if tagged := [name for name, stem in stems.items() if pattern.search(stem)]:
            plain = [name for name in tagged if not re.search(rf"(^|[-.])UD-{re.escape(tag)}", name, re.IGNORECASE)]
            return plain or tagged
    return []


def _choice(repository: Repository, names: list[str], has: str) -> UzaleatError:
    listed = [visible(repository.title_of(name)) for name in names[:MAX_LISTED]]
    listed += [f"and {len(names) - MAX_LISTED:,} more"] * (len(names) > MAX_LISTED)
    return UzaleatError(f"{repository.title} has {has}; name one of these:\n  " + "\n  ".join(listed))


def _fetched(repository: Repository, name: str) -> NamedGguf:
    """With all its shards."""
    paths = []
    for shard in map(str, shard_paths(Path(name))):
        if not (path := repository.file(shard)):
            others = _models(repository.names())
            if others and str(shard_paths(Path(name))[0]) not in others:
                raise _choice(repository, others, f"no {shard}")
            raise repository.lacks(shard, "a split model needs all its shards" * (shard != name))
        paths.append(path)
    return NamedGguf(paths[0], repository.title_of(name))
