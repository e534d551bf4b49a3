"""Weights that do not learn, held in fewer bits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.engine.weights import Holder, Use, Weight, use_in
from uzaleat.graph import Tensor
from uzaleat.graph.formats import Form
from uzaleat.graph.merging import ready_for
from uzaleat.graph.ops.leaves import Constant, Variable
from uzaleat.graph.ops.quantized import quantized_embedding, quantized_matmul
from uzaleat.graph.ops.views import transpose
from uzaleat.graph.quantization import Parts, QuantizedLayout, Rows, StoredMatrix
from uzaleat.graph.rewrite import Rule
from uzaleat.graph.rounding import rounding_of
from uzaleat.graph.shapes import fixed_dims
from uzaleat.graph.tensor import Array, Node

FORMS: dict[int, Form] = {16: "bf16", 8: "int8"}
MIN_QUANTIZED, MIN_SIDE = 4096, 32  # in smaller matrices there is little to save, and each number counts for more


@dataclass(frozen=True)
class Quantized:
    """How one weight is held: as a matrix whose columns are summed over, which is the weight or its transpose."""

    form: Form
    rows: int
    columns: int
    transposed: bool

    @property
    def layout(self) -> QuantizedLayout:
        return QuantizedLayout(self.form, self.rows, self.columns)

    def holders(self, name: str) -> dict[str, Holder]:
        return {
            part: Holder(f"weights.{name}:{part}", fixed_dims(shape), dtype)
            for part, (shape, dtype) in self.layout.parts.items()
        }

    def pack(self, values: "Values") -> Parts:
        return self.layout.pack(ready_for(self.layout, rows_of(values, self.transposed)))

    def packed_pieces(self, name: str, values: "Values") -> Iterator[tuple[str, slice, Array]]:
        with rounding_of(name):
            yield from self.layout.packed_pieces(ready_for(self.layout, rows_of(values, self.transposed)))

    def unpack(self, parts: Mapping[str, Array]) -> Array:
        matrix = self.layout.unpack(parts)
        return matrix.T if self.transposed else matrix


@dataclass(frozen=True)
class LazyWeight:
    """A matrix that is not read yet, and can be read some rows at a time. `np.asarray` gives it whole, in fp32."""

    matrix: Rows
    transposed: bool  # the weight is the transpose of that

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1] if self.transposed else self.matrix.shape

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self.matrix[:].T if self.transposed else self.matrix[:]


@dataclass(frozen=True)
class StoredWeight(LazyWeight):
    """One that a file holds in fewer bits."""

    matrix: StoredMatrix

    @property
    def held(self) -> Quantized:
        layout = self.matrix.layout
        return Quantized(layout.form, layout.rows, layout.columns, self.transposed)


Values = Array | LazyWeight


def rows_of(values: Values, transposed: bool) -> Rows:
    """Of a weight, or of its transpose. It is read whole only if it is stored the other way round."""
    if isinstance(values, LazyWeight) and values.transposed == transposed:
        return values.matrix
    return np.asarray(values).T if transposed else np.asarray(values)


def is_large_matrix(shape: Sequence[int]) -> bool:
    """Or a stack of them."""
    return len(shape) > 1 and math.prod(shape) >= MIN_QUANTIZED and min(shape[-2:]) >= MIN_SIDE


def quantized_as(form: Form, weight: Weight, uses: set[Use], vocab: int) -> Quantized | None:
    """None for one that stays in fp32: it is small, or a table of positions, or some other op needs it whole."""
    if len(weight.shape) != 2 or not is_large_matrix(weight.shape):
        return None
    rows, columns = weight.shape
    if uses == {Use.PRODUCT}:
        return Quantized(form, columns, rows, transposed=True)
    if uses <= {Use.TRANSPOSED, Use.TABLE} and (Use.TRANSPOSED in uses or rows == vocab):
        return Quantized(form, rows, columns, transposed=False)
    return None


def quantization_rule(quantized: Mapping[str, Quantized], training: bool) -> Rule:
    """Outside training, the activations are rounded to 8 bits too. Other leaves stay the nodes that they are.

    A weight that some op needs whole, as an expression does, is unpacked for it.
    """

    def parts_of(name: str) -> list[Tensor]:
        return [Variable(*holder)() for holder in quantized[name].holders(name).values()]

    def unpacked(name: str) -> Tensor:
        held = quantized[name]
        rows = quantized_embedding(held.layout, parts_of(name), Constant(np.arange(held.rows, dtype=np.int32))())
        return transpose(rows) if held.transposed else rows

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(node.op, Variable) and (name := node.op.name.removeprefix("weights.")) in quantized:
            return [unpacked(name)]
        if not (found := use_in(node)) or (name := found[0].removeprefix("weights.")) not in quantized:
            return None if node.inputs else node.outputs
        if (held := quantized[name]).transposed != (found[1] is Use.PRODUCT):
            return None
        if found[1] is Use.TABLE:
            return [quantized_embedding(held.layout, parts_of(name), inputs[1])]
        rounds = not (training or held.layout.format.is_float)
        return [quantized_matmul(inputs[0], held.layout, parts_of(name), rounds)]

    return rule
