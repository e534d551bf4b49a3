"""Products with, and rows of, a matrix that is held in fewer bits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from uzaleat.graph.formats import BLOCK, Form
from uzaleat.graph.ops.indexing import check_ids
from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.origin import GraphError
from uzaleat.graph.quantization import QuantizedLayout, padded
from uzaleat.graph.shapes import DType, Spec, fixed_length, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor

__all__ = [
    "Form",
    "Quantize",
    "QuantizedGather",
    "QuantizedLayout",
    "QuantizedMatmul",
    "quantized_embedding",
    "quantized_matmul",
]

MAX_CODE = 127
SUMMED = 16  # columns, which is the smallest group
MIN_REACH = np.float32(1e-30)


@dataclass(frozen=True)
class Quantize(Op):
    """Rounds x [..., K] in blocks of 64 along its last axis, which zeros fill. It gives:

    codes [..., blocks * 16], four signed bytes to a word; steps [..., blocks], the worth of one code; and sums
    [..., blocks * 4], of a block's first 16, 32, 48 and 64 codes, which multiply the weights' zero and minimum.

    127 steps reach the block's largest value, and also the largest sum of a pair x[2 i] + x[2 i + 1]. Then a pair's
    products with any two bytes fit 16 bits, which is what x86 without VNNI sums them in.
    """

    reads = Layout.DENSE
    on_last_axis = True
    dtypes: ClassVar[tuple[DType, ...]] = "int32", "float32", "int32"

    @staticmethod
    def widths(columns: int) -> list[int]:
        return [-(-columns // BLOCK) * count for count in (BLOCK // 4, 1, BLOCK // SUMMED)]

    def infer(self, x: Tensor) -> list[Spec]:
        widths = self.widths(fixed_length(x.shape, -1, "quantize"))
        return [Spec((*x.shape[:-1], width), dtype) for width, dtype in zip(widths, self.dtypes, strict=True)]

    def reference(self, x: Array) -> tuple[Array, Array, Array]:
        x = padded(x, BLOCK)
        blocks = x.reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK)
        reach = np.maximum(abs(blocks).max(-1), abs(blocks[..., ::2] + blocks[..., 1::2]).max(-1))
        reach = np.maximum(reach, MIN_REACH)
        codes = np.rint(blocks * (MAX_CODE / reach)[..., None]).astype(np.int8)
        sums = codes.cumsum(-1, np.int32)[..., SUMMED - 1 :: SUMMED].reshape(*x.shape[:-1], x.shape[-1] // SUMMED)
        return codes.reshape(x.shape).view(np.int32), reach / MAX_CODE, sums


def _unpacked(layout: QuantizedLayout, parts: Sequence[Array]) -> Array:
    return layout.unpack(dict(zip(layout.panel_parts, parts, strict=True)))


@dataclass(frozen=True)
class QuantizedMatmul(Op):
    """x [..., columns] and the panel parts to [..., rows]; or if `transposed`, x [..., rows] to [..., columns].

    With `rounds`, the three outputs of `Quantize` stand for x, and each group's products are summed exactly.
    """

    layout: QuantizedLayout
    rounds: bool = False
    transposed: bool = False

    reads = writes = Layout.TABLE

    @property
    def depth(self) -> int:
        return self.layout.rows if self.transposed else self.layout.columns

    def infer(self, x: Tensor, *rest: Tensor) -> list[Spec]:
        return [Spec((*x.shape[:-1], self.layout.columns if self.transposed else self.layout.rows))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        if self.rounds:
            raise GraphError("a product of rounded activations has no gradient", node.origin)
        parts = node.inputs[1:]
        return [replace(self, transposed=not self.transposed)(grad, *parts), *[None] * len(parts)]

    def reference(self, x: Array, *rest: Array) -> Array:
        if self.rounds:
            steps, _, *parts = rest
            x = (np.ascontiguousarray(x).view(np.int8) * steps.repeat(BLOCK, -1))[..., : self.depth]
        matrix = _unpacked(self.layout, parts if self.rounds else rest)
        return np.asarray(np.matmul(x, matrix if self.transposed else matrix.T, dtype=np.float64), x.dtype)


@dataclass(frozen=True)
class QuantizedGather(Op):
    """ids and the panel parts to [..., columns]."""

    layout: QuantizedLayout

    reads = Layout.DENSE

    def infer(self, ids: Tensor, *parts: Tensor) -> list[Spec]:
        return [Spec((*ids.shape, self.layout.columns))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [None] * len(node.inputs)

    def reference(self, ids: Array, *parts: Array) -> Array:
        check_ids(ids, self.layout.rows)
        return np.asarray(_unpacked(self.layout, parts)[ids])


def _check_parts(layout: QuantizedLayout, parts: Sequence[Tensor]) -> None:
    """Kernels trust these shapes."""
    if [Spec(part.shape, part.dtype) for part in parts] != list(layout.parts.values()):
        wanted = " and ".join(f"{name} {kind} {show(shape)}" for name, (shape, kind) in layout.parts.items())
        raise GraphError(f"a matrix {[layout.rows, layout.columns]} in {layout.form} has {wanted}; got {[*parts]}")


def quantized_matmul(x: Tensor, layout: QuantizedLayout, parts: Sequence[Tensor], rounds: bool) -> Tensor:
    """`x` [..., columns] times the matrix's transpose. With `rounds`, x too is taken in 8 bits, and has no gradient."""
    require_float("matmul", x)
    _check_parts(layout, parts)
    if x.shape[-1:] != (layout.columns,):
        raise GraphError(
            f"matmul takes [..., K] and [K, N], and got {show(x.shape)} and {[layout.columns, layout.rows]}"
        )
    if rounds and layout.format.is_float:
        raise GraphError(f"activations are rounded only for a matrix of integers, not for one in {layout.form}")

    def product(x: Tensor) -> Tensor:
        return QuantizedMatmul(layout, rounds)(*(Quantize().node(x).outputs if rounds else [x]), *parts[:2])

    if "columns" not in layout.parts:
        return product(x)
    centres, factors = parts[2][0], parts[2][1]
    return product(x * factors) + sum_(x * centres, keepdims=True)


def quantized_embedding(layout: QuantizedLayout, parts: Sequence[Tensor], ids: Tensor) -> Tensor:
    """The matrix's row for each id."""
    _check_parts(layout, parts)
    if ids.dtype != "int32":
        raise GraphError(f"embedding takes whole-number ids (see to_int), and got {ids}")
    rows = QuantizedGather(layout)(ids, *parts[:2])
    return rows * parts[2][1] + parts[2][0] if "columns" in layout.parts else rows
