"""A checkpoint's tensors, under whichever of their names it holds them."""

import re
from collections.abc import Mapping

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.family import Family
from uzaleat.interop.hf.weight_files import WeightFile
from uzaleat.interop.pretrained import LEARNED

TEXT_MODEL = "language_model."  # in the names of a model that also sees images


def _renamed(name: str) -> str:
    """From the names that checkpoints converted from TensorFlow have."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


class CheckpointTensors:
    """They are asked for by their full names."""

    def __init__(self, files: Mapping[str, WeightFile], family: Family, title: str, is_wrapped: bool) -> None:
        self._files, self._family, self._title = files, family, title
        self._names = {_renamed(name): name for name in files}  # as they are held, by the text model's own names
        if is_wrapped:
            ours = (name for name in files if TEXT_MODEL in name or name in (family.tie or ()))
            self._names = {name.replace(TEXT_MODEL, ""): name for name in ours}
        self._aliases: dict[str, str] = {}
        self.claimed: set[str | None] = set()
        self.learned_plain_text = any(file.metadata.get(LEARNED) == "text" for file in files.values())

    def _held_as(self, name: str) -> str | None:
        names = (self._family.twins.get(name), name, name.removeprefix(self._family.prefix), self._aliases.get(name))
        return next((self._names[one] for one in names if one in self._names), None)

    def __contains__(self, name: str) -> bool:
        return self._held_as(name) is not None

    def find(self, name: str) -> tuple[WeightFile, str]:
        if not (held_as := self._held_as(name)):
            raise UzaleatError(f"{self._title} lacks the tensor {name}, which its config calls for")
        return self._files[held_as], held_as

    def claim(self, name: str, shape: tuple[int, ...]) -> None:
        file, held_as = self.find(name)
        file.check(held_as, shape)
        self.claimed |= {held_as, self._names.get(name)}  # which differ if it has a twin

    def take(self, name: str) -> Array:
        file, held_as = self.find(name)
        self.claimed.add(held_as)
        return file.read(held_as)

    def tie(self) -> bool:
        """A tied weight may be stored under either name, or under both. False if those two then differ."""
        if not self._family.tie:
            return True
        embedding, head = self._family.tie
        if not (self._held_as(embedding) and self._held_as(head)):
            self._aliases[embedding] = head
            return True
        file, held_as = self.find(embedding)
        for name in embedding, head:
            self.claim(name, file.entries[held_as].shape)
        both = (file.pieces(held_as) for file, held_as in map(self.find, (embedding, head)))
        return all(map(np.array_equal, *both))

    def unclaimed(self) -> list[str]:
        unused = re.compile(f"({self._family.unused or '(?!)'})$")
        return sorted(name for name in self._names.values() if name not in self.claimed and not unused.search(name))
