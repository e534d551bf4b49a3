"""A model's weights as adapters name them, by the tensors of its family's checkpoints, and the changes to those."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uzaleat.engine.weights import Use, find_uses
from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.family import InstalledFamily
from uzaleat.interop.options import Values
from uzaleat.interop.pretrained import Declared
from uzaleat.interop.weights import Reordered, Shape, Stored, Transform, Transposed, Weight
from uzaleat.tokenizer import Tokenizer

SYSTEM = "uzaleat.system"  # in an adapter's metadata: the system message that it learned with


def for_another_base(title: str, reason: str) -> UzaleatError:
    return UzaleatError(f"{title} is an adapter for another model: {reason}. Name the model that it was trained on")


def damaged(title: str, reason: str) -> UzaleatError:
    return UzaleatError(f"{title} is damaged: {reason}; fetch or export it again")


class LowRank(NamedTuple):
    """A change of `scale * up @ down` to a matrix [outputs, inputs], or to a table [ids, width]."""

    up: Array
    down: Array
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]


class TokenRows(NamedTuple):
    """Rows of an embedding or a head, which take the places of the base's."""

    ids: list[int]
    rows: Array


@dataclass
class Changes:
    """What an adapter holds. Each is by the name of a checkpoint's tensor."""

    rank: int
    alpha: float
    dropout: float = 0.0
    low_rank: dict[str, LowRank] = field(default_factory=dict)
    tokens: dict[str, TokenRows] = field(default_factory=dict)
    whole: dict[str, Array] = field(default_factory=dict)  # that learned in full, as a checkpoint lays them out
    frozen: dict[str, Array] = field(default_factory=dict)  # the base's own embeddings, as they were under the adapter
    rows: int = 0  # of the longest embedding or head that it has, or has some rows of


class AdapterFile(NamedTuple):
    changes: Changes
    path: Path  # of its weights
    metadata: dict[str, str]
    base_name: str  # as it records that
    template: str = ""  # a chat template that came with it, with no tokenizer
    tokenizer: Callable[[int], Tokenizer] | None = None  # that came with it, for a vocabulary of that size


@dataclass(frozen=True)
class Module:
    """One tensor of a checkpoint."""

    parts: list[str]  # the model's weights, which lie side by side in it
    part_shape: Shape
    stored: Stored
    row: Weight | None
    uses: set[Use]
    is_of_tokens: bool  # an embedding or a head
    settings: Values  # the model's

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def takes_lora(self) -> bool:
        """Whether it is the matrix of a linear layer or an embedding."""
        is_matrix = len(self.part_shape) == len(self.stored.shape(self.part_shape)) == 2
        return is_matrix and self.name.endswith(".weight") and Use.OTHER not in self.uses

    @property
    def is_table(self) -> bool:
        return Use.TABLE in self.uses

    @property
    def is_flipped(self) -> bool:
        """Whether the model holds it as [inputs, outputs]."""
        return Use.PRODUCT in self.uses

    @property
    def shape(self) -> tuple[int, int]:
        """Of a matrix, as [outputs, inputs] or [ids, width]."""
        rows, columns = self.part_shape[::-1] if self.is_flipped else self.part_shape
        return rows, columns * len(self.parts)

    @property
    def is_conv1d(self) -> bool:
        """Whether a checkpoint holds it as [inputs, outputs], as GPT-2's do."""
        return self.is_flipped != self.stored.transposed

    def _steps(self, gguf: bool = False) -> Sequence[Transform]:
        return self.row.transforms(self.settings, gguf) if self.row else ()

    def orders(self, gguf: bool) -> list[Array] | None:
        """For each output and each input in a file, which it is in the model. None if more is done than reordering."""
        orders, is_turned = [np.arange(length) for length in self.shape], self.is_conv1d
        for step in self._steps(gguf):
            if isinstance(step, Transposed):
                is_turned = not is_turned
            elif isinstance(step, Reordered):
                axis = step.axis % 2 ^ is_turned
                orders[axis] = orders[axis][step.order(self.shape[axis], self.settings)]
            else:
                return None
        return None if not self.takes_lora or (gguf and is_turned) else orders

    def reordered(self, change: LowRank, gguf: bool, back: bool = False) -> LowRank:
        """From the model's order to a file's, or `back`. One of another shape stays as it is."""
        if not self.takes_lora or change.shape != self.shape or not (orders := self.orders(gguf)):
            return change
        rows, columns = map(np.argsort, orders) if back else orders
        return LowRank(change.up[rows], change.down[:, columns], change.scale)

    def joined(self, parts: list[Array]) -> Array:
        """As a checkpoint holds it."""
        shape = self.stored.shape(self.part_shape)
        tensor: Array = np.concatenate([(x.T if self.stored.transposed else x).reshape(shape) for x in parts], -1)
        for step in self._steps():
            tensor = step(tensor, self.settings)
        return tensor

    def split(self, tensor: Array) -> dict[str, Array]:
        """The inverse of `joined`."""
        for step in reversed(self._steps()):
            tensor = step.inverse(tensor, self.settings)
        parts = dict(zip(self.parts, np.split(tensor, len(self.parts), -1), strict=True))
        shape, is_turned = self.part_shape, self.stored.transposed
        return {name: x.reshape(shape[::-1]).T if is_turned else x.reshape(shape) for name, x in parts.items()}


class Modules(dict[str, Module]):
    """By their names. A head that is tied to the embedding can be looked up, but is not listed."""

    def __init__(self, installed: InstalledFamily, declared: Declared, sizes: Values) -> None:
        assert declared.trace
        self.installed, self.family, self.declared, trace = installed, installed.family, declared, declared.trace
        self.settings = sizes | declared.settings
        self.tie = self.family.tie if self.settings.get("tied") else None  # the embedding, and the head that it is
        uses = find_uses([trace.for_training()[0]])
        named: dict[str, list[tuple[Stored, str]]] = defaultdict(list)
        with installed.blamed():
            for name in (weight.name for weight in trace.own_weights):
                named[(stored := self.family.stored_as(name, self.settings)).name].append((stored, name))
        for name, parts in named.items():
            (stored, first), ours = min(parts), [one for _, one in sorted(parts)]
            shape, used = declared.shapes[first], uses[f"weights.{first}"]
            is_of_tokens = first in trace.roles and shape[-(Use.PRODUCT in used)] == sizes["vocab"]
            self[name] = Module(ours, shape, stored, self.family.row_of(first), used, is_of_tokens, self.settings)

    def __missing__(self, name: str) -> Module:
        """For a tied head it gives the embedding."""
        if self.tie and name == self.tie[1]:
            return self[self.tie[0]]
        raise KeyError(name)

    def has(self, name: str) -> bool:
        return name in self or name in (self.tie or ())
