"""A model's weights from the tensors of a GGUF file: the family's table of weights, read backwards."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from uzaleat.engine.quantization import StoredWeight, is_large_matrix
from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.family import Family
from uzaleat.interop.gguf.container import GgufTensor, damaged
from uzaleat.interop.gguf.dialects import split_fused
from uzaleat.interop.gguf.matrices import GgufMatrix, form_of
from uzaleat.interop.options import Values
from uzaleat.interop.weights import Reordered, Shape, Stored, Transform, Transposed, Weight


def _shapes(shape: Shape, stored: Stored, steps: Sequence[Transform], values: Values) -> list[Shape]:
    """Before each step, and after the last."""
    return [*accumulate(steps, lambda before, step: step.shape(before, values), initial=stored.whole_shape(shape))]


@dataclass(frozen=True)
class GgufWeight:
    tensor: GgufTensor
    shape: Shape  # in the model
    stored: Stored  # in a checkpoint
    steps: Sequence[Transform]  # from there to GGUF
    values: Values
    place: int = 0  # among so many that are stacked
    places: int = 1

    @property
    def shapes(self) -> list[Shape]:
        return _shapes(self.shape, self.stored, self.steps, self.values)

    def check(self) -> None:
        """Axes of length 1 do not count."""
        found, expected = self.tensor.shape, (self.places,) * (self.places > 1) + self.shapes[-1]
        if [n for n in found if n != 1] != [n for n in expected if n != 1]:
            raise damaged(
                self.tensor.title, f"the tensor {self.tensor.name} is {list(found)}, and its keys need {list(expected)}"
            )
        self.tensor.values(slice(1))  # a type that cannot be read is refused now

    def as_stored(self) -> StoredWeight | None:
        """None unless it is a large matrix in fewer bits, whose blocks stay whole on the way to the model."""
        tensor, stored, form = self.tensor, self.stored, form_of(self.tensor)
        if not form or len(self.shape) != 2 or not is_large_matrix(self.shape) or stored.dims or self.places > 1:
            return None
        if tensor.shape != self.shapes[-1] or len(tensor.shape) != 2:
            return None
        is_turned, order = False, None
        for step in reversed(self.steps):
            if isinstance(step, Transposed):
                is_turned = not is_turned
            elif isinstance(step, Reordered) and step.axis % 2 == is_turned:
                back = np.argsort(step.order(tensor.rows, self.values))
                order = back if order is None else order[back]
            else:
                return None
        width = tensor.shape[1] // stored.parts
        if stored.parts > 1 and (is_turned or width % GgufMatrix.block_of(tensor)):
            return None
        matrix = GgufMatrix(tensor, form, order, range(stored.part * width, (stored.part + 1) * width))
        return StoredWeight(matrix.stored, is_turned != stored.transposed)

    @np.errstate(all="ignore")
    def read(self) -> Array:
        """Whole, in fp32."""
        if lazy := self.as_stored():
            return np.asarray(lazy)
        *before, last = self.shapes
        tensor = self.tensor.values().reshape(self.places, *last)[self.place]
        for step, shape in zip(reversed(self.steps), reversed(before), strict=True):
            tensor = step.inverse(tensor, self.values).reshape(shape)
        if not np.isfinite(tensor).all():
            raise damaged(self.tensor.title, f"the tensor {self.tensor.name} has numbers that it cannot have")
        width = math.prod(self.stored.shape(self.shape)[-1:])
        tensor = np.atleast_1d(tensor)[..., self.stored.part * width : (self.stored.part + 1) * width]
        tensor = tensor.reshape(self.shape[::-1]).T if self.stored.transposed else tensor.reshape(self.shape)
        return np.asarray(tensor, np.float32)


def weights_in(
    tensors: dict[str, GgufTensor], family: Family, values: Values, shapes: Mapping[str, Shape], title: str
) -> dict[str, GgufWeight]:
    """Each is there and has its shape, but none is read."""
    named: dict[str, list[tuple[str, Weight]]] = defaultdict(list)
    needed: dict[str, Shape] = {}
    for name, shape in shapes.items():
        if not (row := family.row_of(name)) or not row.gguf:
            raise UzaleatError(f"{title} cannot be read, since the family of {family.arch} has no GGUF name for {name}")
        named[gguf_name := row.gguf_name(name)].append((name, row))
        needed[gguf_name] = _shapes(shape, row.stored(name, values), row.transforms(values, gguf=True), values)[-1]
    split_fused(tensors, needed)
    weights = {}
    for gguf_name, some in named.items():
        if gguf_name not in tensors:
            raise UzaleatError(f"{title} lacks the tensor {gguf_name}, which its keys call for")
        stacked = sorted({family.weights.index(row) for _, row in some})
        for name, row in some:
            steps = row.transforms(values, gguf=True)
            if one_way := next((step for step in steps if type(step).inverse is Transform.inverse), None):
                raise UzaleatError(
                    f"{title} cannot be read, since in the family of {family.arch}, "
                    f"{type(one_way).__name__} has no method `inverse`"
                )
            place = stacked.index(family.weights.index(row)), len(stacked)
            weights[name] = GgufWeight(
                tensors[gguf_name], shapes[name], row.stored(name, values), steps, values, *place
            )
            weights[name].check()
    return weights
