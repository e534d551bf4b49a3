"""Weights that do not learn, held in 16 or 8 bits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from uzaleat.engine.weights import Holder, Use, Weight, use_in
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.quantized import quantized_embedding, quantized_matmul
from uzaleat.graph.quantization import Form, QuantizedLayout
from uzaleat.graph.rewrite import Rule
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
            part: Holder(f"weights.{name}:{part}", tuple(dim for dim in shape if isinstance(dim, int)), dtype)
            for part, (shape, dtype) in self.layout.parts.items()
        }

    def pack(self, values: Array) -> dict[str, Array]:
        return self.layout.pack(values.T if self.transposed else values)

    def unpack(self, parts: Mapping[str, Array]) -> Array:
        matrix = self.layout.unpack(parts)
        return matrix.T if self.transposed else matrix


def quantized_as(form: Form, weight: Weight, uses: set[Use], vocab: int) -> Quantized | None:
    """None for one that stays in fp32: it is small, or a table of positions, or some other op needs it whole."""
    if len(weight.shape) != 2 or math.prod(weight.shape) < MIN_QUANTIZED or min(weight.shape) < MIN_SIDE:
        return None
    rows, columns = weight.shape
    if uses == {Use.PRODUCT}:
        return Quantized(form, columns, rows, transposed=True)
    if uses <= {Use.TRANSPOSED, Use.TABLE} and (Use.TRANSPOSED in uses or rows == vocab):
        return Quantized(form, rows, columns, transposed=False)
    return None


def quantization_rule(quantized: Mapping[str, Quantized], training: bool) -> Rule:
    """Outside training, the activations are rounded to 8 bits too. Leaves stay the nodes that they are."""

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not (found := use_in(node)) or (name := found[0].removeprefix("weights.")) not in quantized:
            return None if node.inputs else node.outputs
        held, parts = quantized[name], [Variable(*holder)() for holder in quantized[name].holders(name).values()]
        if found[1] is Use.TABLE:
            return [quantized_embedding(held.layout, parts, inputs[1])]
        return [quantized_matmul(inputs[0], held.layout, parts, rounds=held.form == "int8" and not training)]

    return rule
