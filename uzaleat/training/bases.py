"""A trained model that another is made from: a model file, or one from Hugging Face."""

from dataclasses import dataclass, replace
from pathlib import Path

from uzaleat.checkpoint import Checkpoint
from uzaleat.engine.trace import SCORER
from uzaleat.graph.tensor import Array
from uzaleat.monitor import Monitor
from uzaleat.options import FilePath
from uzaleat.training.stored import StoredModel
from uzaleat.training.weights import Read


@dataclass(frozen=True)
class Base:
    stored: StoredModel  # with no history, and no adapter
    read: Read  # with any adapter merged


def origin_of(name: FilePath) -> str:
    """As a file stores it, so that `./base/` and `base` are one."""
    return str(Path(name))


def open_base(name: FilePath, monitor: Monitor) -> Base:
    if Path(name).is_file() or Path(name).suffix == ".uleat":
        stored = StoredModel.read(file := Checkpoint(Path(name)))
        weights = stored.weights_in(file)
        plain = replace(stored, parameters=None, runs=[], best=None, adapter=None, origin=origin_of(name))
        return Base(plain, lambda weight: weights.merged(weight) if _has(plain, weight) else None)

    from uzaleat.interop import open_pretrained

    found = open_pretrained(name, monitor)
    plain = StoredModel(found.source, found.sizes, found.settings, None, found.tokenizer, found.knows_turns)
    plain.origin = origin_of(name)

    def read(weight: str) -> Array | None:
        return found.read(weight) if _has(plain, weight) else None

    return Base(plain, read)


def _has(base: StoredModel, weight: str) -> bool:
    return base.has_scorer if weight == SCORER else not weight.endswith((":left", ":right"))
