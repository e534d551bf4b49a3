"""A model's weights, and how they start."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator, GraphError
from uzaleat.graph.ops.leaves import Initial, Parameter
from uzaleat.graph.shapes import DType, show
from uzaleat.graph.tensor import Array, Node

DEFAULT_STD = 0.02


class Holder(NamedTuple):
    """A variable, by its name on the device and in the model file."""

    name: str
    shape: tuple[int, ...]
    dtype: DType = "float32"


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    initial: Initial

    @property
    def variable(self) -> str:
        return f"weights.{self.name}"

    def first_values(self, seed: int, evaluator: Evaluator) -> Array:
        """Its noise follows from the seed and its own name, so adding a weight to a model changes no other."""
        std, fill = self.initial.std, self.initial.fill
        try:
            if self.initial.values is not None:
                return evaluator.read(self.initial.values)
            if fill is not None or std == 0:
                return np.broadcast_to(np.float32(fill or 0), self.shape)
            noise = np.random.default_rng([seed % 2**64, zlib.crc32(self.name.encode())])
            values = noise.standard_normal(self.shape, np.float32)
        except MemoryError:
            raise UzaleatError(f"no memory is left to start {self.name!r}; choose a smaller model") from None
        values *= DEFAULT_STD if std is None else std
        return values


def find_weights(nodes: Sequence[Node]) -> list[Weight]:
    declared: dict[str, Parameter] = {}
    for node in nodes:
        if not isinstance(op := node.op, Parameter):
            continue
        first = declared.setdefault(op.name, op)
        if first.shape != op.shape:
            raise GraphError(
                f"{op.name!r} has shape {show(op.shape)} here, and {show(first.shape)} before", node.origin
            )
        if first.initial is None:
            declared[op.name] = op
    return [
        Weight(name, shape, op.initial or Initial(None, None, None, 1.0, len(shape) > 1))
        for name, op in declared.items()
        for shape in [tuple(dim for dim in op.shape if isinstance(dim, int))]
    ]
