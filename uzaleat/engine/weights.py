"""A model's weights: how they start, and how the graph uses each, which decides its quantization and its LoRA."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator, GraphError, Tensor
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.leaves import Initial, Parameter
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.views import Transpose
from uzaleat.graph.plan import ITEM_BYTES
from uzaleat.graph.shapes import DType, fixed_dims, show
from uzaleat.graph.tensor import Array, Node, nodes_behind

DEFAULT_STD = 0.02


class Holder(NamedTuple):
    """A variable, by its name on the device and in the model file."""

    name: str
    shape: tuple[int, ...]
    dtype: DType = "float32"


def bytes_in(holders: Iterable[Holder]) -> int:
    return ITEM_BYTES * sum(math.prod(holder.shape) for holder in holders)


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
        for shape in [fixed_dims(op.shape)]
    ]


class Use(Enum):
    PRODUCT = auto()  # matmul(x, w)
    TRANSPOSED = auto()  # matmul(x, transpose(w))
    TABLE = auto()  # embedding(w, ids)
    OTHER = auto()


def _matrix_behind(x: Tensor) -> tuple[str, bool] | None:
    """The name of the weight that `x` is, and whether it is transposed."""
    op = x.node.op
    if isinstance(op, Transpose) and len(x.shape) == 2 and (inner := _matrix_behind(x.node.inputs[0])):
        return inner[0], inner[1] != (op.first != op.second)
    return (op.name, False) if isinstance(op, Parameter) else None


def use_in(node: Node) -> tuple[str, Use] | None:
    """The weight's name and its use, if the node is a matmul with a weight or a look-up in one."""
    if isinstance(node.op, Matmul) and (found := _matrix_behind(node.inputs[1])):
        return found[0], Use.TRANSPOSED if found[1] else Use.PRODUCT
    if isinstance(node.op, Gather) and isinstance(op := node.inputs[0].node.op, Parameter) and len(op.shape) == 2:
        return op.name, Use.TABLE
    return None


def find_uses(results: Sequence[Tensor]) -> dict[str, set[Use]]:
    uses: dict[str, set[Use]] = defaultdict(set)
    others = list(results)
    for node in nodes_behind(x.node for x in results):
        if found := use_in(node):
            uses[found[0]].add(found[1])
            others.append(node.inputs[found[1] is Use.TABLE])
        elif not (node.inputs and _matrix_behind(node.outputs[0])):  # a transposed weight counts where it is used
            others += node.inputs
    for name, _ in filter(None, map(_matrix_behind, others)):
        uses[name].add(Use.OTHER)
    return uses
