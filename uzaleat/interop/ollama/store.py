"""Finds a model in Ollama's store on disk. Ollama itself need not run, and nothing is fetched or written."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from uzaleat.config import OLLAMA_PREFIX
from uzaleat.errors import UzaleatError
from uzaleat.interop.config import read_text
from uzaleat.options import CUTS

HOST, NAMESPACE, TAG = "registry.ollama.ai", "library", "latest"  # where a name leaves them out
SERVICE_STORES = "/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama/models"
MAX_LAYER_BYTES, MAX_LISTED = 2**20, 20
PARAMETERS = {name: name for name in ("temperature", *CUTS)} | {"repetition_penalty": "repeat_penalty"}  # by our names
_LAYER = "application/vnd.ollama.image."
_NAME = re.compile(r"(?:https?://)?(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")

Value = TypeVar("Value")


class _Layer(msgspec.Struct, rename="camel"):
    digest: str = ""
    media_type: str = ""
    size: int | None = None


class _Manifest(msgspec.Struct):
    config: _Layer = msgspec.field(default_factory=_Layer)
    layers: list[_Layer] | None = None


class _Config(msgspec.Struct):
    renderer: str = ""
    remote_host: str = ""


@dataclass(frozen=True)
class OllamaModel:
    title: str  # as ollama:NAME:TAG
    path: Path  # of its GGUF, which has no ending
    adapters: tuple[Path, ...]  # GGUF files of LoRA, which Ollama applies to it
    template: str  # in Go's language; may be empty
    renderer: str  # the name of Ollama's own code that makes its prompts, in place of a template
    system: str | None
    stops: tuple[str, ...]
    parameters: dict[str, Any]  # the others, by Ollama's names
    has_messages: bool  # with which Ollama begins each chat


def is_ollama_name(name: str | os.PathLike[str]) -> bool:
    """A file of that name comes first."""
    return os.fspath(name).startswith(OLLAMA_PREFIX) and not os.path.lexists(name)


def stores() -> list[Path]:
    """The folders that may hold Ollama's models, in the order in which they are searched."""
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(given))]  # noqa: PTH111, for it never raises
    return [Path(os.path.expanduser("~/.ollama/models")), *map(Path, SERVICE_STORES)]  # noqa: PTH111


def _shortest(host: str, namespace: str, model: str, tag: str) -> str:
    owner = f"{host}/{namespace}/" if host != HOST else f"{namespace}/" * (namespace != NAMESPACE)
    return f"{owner}{model}:{tag}"


def _manifests(store: Path) -> dict[str, Path]:
    """By the names that `ollama list` shows."""
    paths = sorted((store / "manifests").glob("*/*/*/*"))
    return {_shortest(*path.parts[-4:]): path for path in paths if not path.name.startswith(".")}


def find_in_store(name: str) -> OllamaModel:
    """For ollama:NAME[:TAG], where NAME may begin with USER/ or HOST/USER/. As in Ollama, case does not count."""
    if not (parts := _NAME.fullmatch(name.removeprefix(OLLAMA_PREFIX))):
        raise UzaleatError(f"{name!r:.200} is no name of Ollama's; write ollama:NAME or ollama:NAME:TAG")
    wanted = _shortest((parts[1] or HOST).lower(), (parts[2] or NAMESPACE).lower(), parts[3], parts[4] or TAG)
    there, closed = list[str](), list[Path]()
    for store in stores():
        try:
            os.scandir(store / "manifests").close()
            manifests = _manifests(store)
        except OSError as error:
            closed += [store] * isinstance(error, PermissionError)
            continue
        for own, path in manifests.items():
            if own.lower() == wanted.lower():
                return _read(OLLAMA_PREFIX + own, store, path)
        there += manifests
    raise _missing(wanted, there, closed)


def _missing(wanted: str, there: list[str], closed: list[Path]) -> UzaleatError:
    if closed:
        advice = f"you may not read {closed[0]}, so join the group that owns it, which is usually ollama"
    elif there:
        advice = f"`ollama pull {wanted}` fetches it"
    else:
        looked = " or ".join(map(str, stores()))
        advice = f"there are none in {looked}, so run `ollama pull {wanted}`, or set OLLAMA_MODELS to their folder"
    nearest = difflib.get_close_matches(wanted, dict.fromkeys(there), MAX_LISTED, cutoff=0)
    more = f" and {len(set(there)) - len(nearest)} more" * (len(set(there)) > len(nearest))
    return UzaleatError(
        f"Ollama has no model {wanted}; {advice}" + f". It has {', '.join(nearest)}{more}" * bool(there)
    )


def _parsed(path: Path, kind: type[Value], title: str) -> Value:
    try:
        return msgspec.json.decode(read_text(path, title, MAX_LAYER_BYTES), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UzaleatError(f"{title} is damaged ({error!s:.200}); pull or create the model again") from error


def _blob(store: Path, layer: _Layer, title: str) -> Path:
    if not (digest := _DIGEST.fullmatch(layer.digest)):
        raise UzaleatError(f"the manifest of {title} is damaged: {layer.digest!r:.80} is no digest")
    path = store / "blobs" / f"sha256-{digest[1]}"
    try:
        size = path.stat().st_size
    except OSError as error:
        raise UzaleatError(
            f"cannot read {path}, a part of {title}: {error.strerror}; pull or create it again"
        ) from error
    if layer.size not in (None, size):
        raise UzaleatError(f"{path}, a part of {title}, has {size:,} of its {layer.size:,} bytes; pull it again")
    return path


def _read(title: str, store: Path, path: Path) -> OllamaModel:
    manifest = _parsed(path, _Manifest, f"the manifest of {title}")
    layers = manifest.layers or []

    def blobs(*kinds: str) -> list[Path]:
        return [_blob(store, one, title) for one in layers if one.media_type.removeprefix(_LAYER) in kinds]

    def text(*kinds: str) -> str:
        paths = blobs(*kinds)
        return _text(paths[-1], f"the {kinds[0]} of {title}") if paths else ""

    config = _Config()
    if manifest.config.digest:
        config = _parsed(_blob(store, manifest.config, title), _Config, f"the config of {title}")
    if not (models := blobs("model")):
        why = "it runs in Ollama's cloud" if config.remote_host else "its weights are in another form, or missing"
        raise UzaleatError(f"{title} has no GGUF on this machine: {why}; pull a tag that has one, such as q4_K_M")
    parameters: dict[str, Any] = {}
    for blob in blobs("params"):
        parameters |= _parsed(blob, dict[str, Any], f"the parameters of {title}")
    stops = parameters.pop("stop", None) or []
    if not (isinstance(stops, list) and all(isinstance(stop, str) for stop in stops)):
        raise UzaleatError(f"the parameters of {title} are damaged: stop is no list of texts")
    return OllamaModel(
        title=title,
        path=models[-1],
        adapters=tuple(blobs("adapter")),
        template=text("template", "prompt"),
        renderer=config.renderer,
        system=text("system") or None,
        stops=tuple(filter(None, stops)),
        parameters=parameters,
        has_messages=bool(blobs("messages")),
    )


def _text(path: Path, title: str) -> str:
    """With its own ends of lines, since they reach the prompt."""
    read_text(path, title, MAX_LAYER_BYTES)
    return path.read_bytes().decode()
