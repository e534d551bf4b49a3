"""What --model names outside training: a model file, or a checkpoint or GGUF file, which is imported into the cache.

An entry there is named by the checkpoint and by its version, which covers its files and the code that read them.
"""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from uzaleat.config import HUB_PREFIX
from uzaleat.errors import UzaleatError
from uzaleat.importing import is_model_file, is_single_checkpoint, open_base, write_base
from uzaleat.modelfile import CheckpointWriter
from uzaleat.monitor import Monitor
from uzaleat.options import DEFAULT_MODEL, FilePath, LoadOptions
from uzaleat.packs import HOST, installed
from uzaleat.system import cache

if TYPE_CHECKING:
    from uzaleat.interop.gguf.naming import NamedGguf

MAX_BYTES = 16 << 30  # of all the entries; the one in use stays, whatever its size
HUB_NAME = re.compile(r"(?:(\w[\w.-]*)/)?\w[\w.-]*", re.ASCII)
HUB_FILE = re.compile(r"(\w[\w.-]*)/(?:\w[\w.-]*/)+\w[\w.+-]*\.(?:pth|st)", re.ASCII)
FILE_SUFFIXES = ".uleat", ".gguf", ".gutr", ".py", ".so", ".json", ".safetensors", ".bin", ".pth", ".st"
BESIDE_WEIGHTS = "*.json", "*.jinja", "*.txt", "*.model"
IN_A_FOLDER = *BESIDE_WEIGHTS, "*/*.json", "*/*.jinja", "*.safetensors", "*.bin"
IN_MODULES = "*/*.safetensors", "*/*.bin"  # of sentence-transformers; elsewhere those may be earlier checkpoints


def model_file_of(name: FilePath, monitor: Monitor) -> Path:
    """A name that is no checkpoint's is given back as a path, which need not exist."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111, for it never raises
    if is_model_file(path):
        return Path(name)

    from uzaleat.interop.gguf.naming import find_gguf, gguf_in, local_gguf

    find = find_gguf if isinstance(name, str) else local_gguf
    if gguf := find(os.fspath(name).removeprefix(HUB_PREFIX), monitor):
        return _imported_gguf(gguf, monitor)
    if os.path.isfile(path / "config.json"):  # noqa: PTH113, likewise
        patterns = IN_A_FOLDER + IN_MODULES * (path / "modules.json").is_file()
        return _imported(str(path), str(path.resolve()), [_hashes(path, patterns)], monitor)
    if is_single_checkpoint(path):
        return _imported(
            str(path), str(path.resolve()), [[cache.file_hash(path), _hashes(path.parent, BESIDE_WEIGHTS)]], monitor
        )
    if not (on_hub := _hub_name(name)):
        _refuse_near_miss(os.fspath(name), path)
        return Path(name)

    from uzaleat.interop.hf.hub import Hub

    hub = Hub(on_hub, monitor)
    if gguf := gguf_in(hub, monitor):
        return _imported_gguf(gguf, monitor)
    versions: list[object] = [hub.revision]
    if hub.unreachable and (first := hub.file(hub.single or "config.json")):
        # Now a file that was never fetched passes for absent, so what is made is not trusted once the hub answers.
        versions.append([hub.revision, sorted(map(str, first.parent.rglob("*")))])
    return _imported(on_hub, on_hub, versions, monitor)


def _imported_gguf(gguf: "NamedGguf", monitor: Monitor) -> Path:
    """The file's content is a part of the model's identity, so no export of the model can replace the file."""
    hashes = [*map(cache.file_hash, gguf.paths)]
    place = gguf.title if gguf.manifest else str(gguf.paths[0].resolve())  # several of Ollama's may share a file
    return _imported(gguf.title, place, [[hashes, repr(gguf.manifest)]], monitor, cache.key_of(place, hashes))


def _refuse_near_miss(name: str, path: Path) -> None:
    """What people give in a checkpoint's place."""
    if found := re.match(r"https?://[^/]+/([\w.-]+/[\w.-]+)", name):
        raise UzaleatError(f"{name} is an address; give the model's name, {found[1]}")
    if os.path.isfile((path.parent if path.stem == "adapter_model" else path) / "adapter_config.json"):  # noqa: PTH113
        raise UzaleatError(
            f"{name} is a PEFT adapter, and no model; give its base as --model, and add --adapter {name}"
        )
    if os.path.isdir(path):  # noqa: PTH112
        inner = [
            *(file.parent for file in path.glob("snapshots/*/config.json")),
            *path.glob("*.pth"),
            *path.glob("*.st"),
        ]
        if inner:
            raise UzaleatError(f"{name} has no config.json; name what is in it, such as {min(inner)}")


def _hub_name(name: FilePath) -> str | None:
    """OWNER/NAME or OWNER/NAME/FILE.pth, as text, and with no sign of a mistyped path; or any name after hf://."""
    if not isinstance(name, str):
        return None
    if name.startswith(HUB_PREFIX):
        if os.path.lexists(bare := name.removeprefix(HUB_PREFIX)):
            raise UzaleatError(f"{bare} is here too, and hides {name}; rename it, or give --model {bare}")
        return bare
    found = (HUB_FILE if name.endswith(FILE_SUFFIXES) else HUB_NAME).fullmatch(name)
    if not found or os.path.lexists(name) or os.path.lexists(f"{name}.uleat"):
        return None
    if found[1] and not os.path.lexists(found[1]):
        return name
    on_hub = f"{HUB_PREFIX}{name}" if found[1] else "its owner too, as in openai-community/gpt2"
    raise UzaleatError(f"{name} does not exist; train it first, or for a model on the Hugging Face hub, give {on_hub}")


def _hashes(folder: Path, patterns: tuple[str, ...]) -> dict[str, str | None]:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {str(file.relative_to(folder)): cache.file_hash(file) for file in files}


def _code() -> list[object]:
    """Ours, and that of the packs with families or models. Its hashes, since an editable install keeps its version."""
    entries = [entry for kind in ("family", "model") for entry in installed(kind) if entry.pack != HOST]
    code: list[object] = [_hashes(Path(__file__).parent, ("**/*.py", "**/*.gutr")), *map(repr, entries)]
    for spec in map(find_spec, sorted({entry.module.partition(".")[0] for entry in entries})):
        if spec and spec.origin:
            patterns = ("**/*.py", "**/*.gutr") if spec.submodule_search_locations else (Path(spec.origin).name,)
            code.append(_hashes(Path(spec.origin).parent, patterns))
    return code


def _imported(name: str, place: str, versions: list[object], monitor: Monitor, identity: str = "") -> Path:
    """The file of any of those `versions`. If there is none, that of the last is made, in place of all others."""
    folder, prefix, code = cache.cache_folder().absolute() / "models", cache.key_of(place), _code()
    entries = [folder / f"{prefix}-{cache.key_of(version, code)}" for version in versions]
    if found := next((entry for entry in entries if cache.read_entry(entry)), None):
        return found / DEFAULT_MODEL

    def make(draft: Path) -> bool:
        base = open_base(name, monitor)
        base.header.identity = identity or prefix  # so an export of it may replace an earlier one
        for stale in set(folder.glob(f"{prefix}-*")) - {*entries}:
            shutil.rmtree(stale, ignore_errors=True)
        with CheckpointWriter(draft / DEFAULT_MODEL) as writer:
            write_base(base, name, writer, None, LoadOptions(), monitor)
        monitor.note(f"Imported {name} into {folder}, so its next start is quick.")
        return True

    cache.remembered(entries[-1], make)
    cache.evict([entries[-1]], MAX_BYTES)
    return entries[-1] / DEFAULT_MODEL
