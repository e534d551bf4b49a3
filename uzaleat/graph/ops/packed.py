"""Products with, and rows of, a matrix that is held in fewer bits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from uzaleat.graph.ops.indexing import check_ids
from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.origin import GraphError
from uzaleat.graph.quantization import BLOCK, MOST_CODE, ZERO_CODE, Form, Packing, padded
from uzaleat.graph.shapes import Spec, fixed_length, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor

__all__ = ["Form", "PackedGather", "PackedMatmul", "Packing", "Quantize", "packed_embedding", "packed_matmul"]

LEAST_REACH = np.float32(1e-30)


@dataclass(frozen=True)
class Quantize(Op):
    """Rounds x [..., K] in blocks of 64 along its last axis, which zeros fill. It gives:

    codes [..., blocks * 16], four signed bytes to a word; steps [..., blocks], the worth of one code; and offsets
    [..., blocks], which take the weights' zero code back out of a block's sum of products.

    127 steps reach the block's largest value, and also the largest sum of a pair x[2 i] + x[2 i + 1]. Then a pair's
    products with any two bytes fit 16 bits, which is what x86 without VNNI sums them in.
    """

    reads = Layout.DENSE
    on_last_axis = True

    def infer(self, x: Tensor) -> list[Spec]:
        rows, blocks = x.shape[:-1], -(-fixed_length(x.shape, -1, "quantize") // BLOCK)
        return [Spec((*rows, blocks * BLOCK // 4), "int32"), Spec((*rows, blocks)), Spec((*rows, blocks), "int32")]

    def reference(self, x: Array) -> tuple[Array, Array, Array]:
        x = padded(x, BLOCK)
        blocks = x.reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK)
        reach = np.maximum(abs(blocks).max(-1), abs(blocks[..., ::2] + blocks[..., 1::2]).max(-1))
        reach = np.maximum(reach, LEAST_REACH)
        codes = np.rint(blocks * (MOST_CODE / reach)[..., None]).astype(np.int8)
        return codes.reshape(x.shape).view(np.int32), reach / MOST_CODE, -ZERO_CODE * codes.sum(-1, dtype=np.int32)


def _unpacked(packing: Packing, parts: Sequence[Array]) -> Array:
    return packing.unpack(dict(zip(packing.panel_parts, parts, strict=True)))


@dataclass(frozen=True)
class PackedMatmul(Op):
    """x [..., columns] and the panel parts to [..., rows]; or if `transposed`, x [..., rows] to [..., columns].

    With `rounds`, the three outputs of `Quantize` stand for x, and each block's products are summed exactly.
    """

    packing: Packing
    rounds: bool = False
    transposed: bool = False

    reads = Layout.DENSE

    def infer(self, x: Tensor, *rest: Tensor) -> list[Spec]:
        return [Spec((*x.shape[:-1], self.packing.columns if self.transposed else self.packing.rows))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        if self.rounds:
            raise GraphError("a product of rounded activations has no gradient", node.origin)
        parts = node.inputs[1:]
        return [replace(self, transposed=not self.transposed)(grad, *parts), *[None] * len(parts)]

    def reference(self, x: Array, *rest: Array) -> Array:
        if self.rounds:
            steps, _, *parts = rest
            x = (np.ascontiguousarray(x).view(np.int8) * steps.repeat(BLOCK, -1))[..., : self.packing.columns]
        matrix = _unpacked(self.packing, parts if self.rounds else rest)
        return np.asarray(np.matmul(x, matrix if self.transposed else matrix.T, dtype=np.float64), x.dtype)


@dataclass(frozen=True)
class PackedGather(Op):
    """ids and the panel parts to [..., columns]."""

    packing: Packing

    reads = Layout.DENSE

    def infer(self, ids: Tensor, *parts: Tensor) -> list[Spec]:
        return [Spec((*ids.shape, self.packing.columns))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [None] * len(node.inputs)

    def reference(self, ids: Array, *parts: Array) -> Array:
        check_ids(ids, self.packing.rows)
        return np.asarray(_unpacked(self.packing, parts)[ids])


def _check_parts(packing: Packing, parts: Sequence[Tensor]) -> None:
    """Kernels trust these shapes."""
    if [Spec(part.shape, part.dtype) for part in parts] != list(packing.parts.values()):
        wanted = " and ".join(f"{name} {kind} {show(shape)}" for name, (shape, kind) in packing.parts.items())
        raise GraphError(f"a matrix {[packing.rows, packing.columns]} in {packing.form} has {wanted}; got {[*parts]}")


def packed_matmul(x: Tensor, packing: Packing, parts: Sequence[Tensor], rounds: bool) -> Tensor:
    """`x` [..., columns] times the matrix's transpose. With `rounds`, x too is taken in 8 bits, and has no gradient."""
    require_float("matmul", x)
    _check_parts(packing, parts)
    if x.shape[-1:] != (packing.columns,):
        raise GraphError(
            f"matmul takes [..., K] and [K, N], and got {show(x.shape)} and {[packing.columns, packing.rows]}"
        )
    if rounds and packing.form != "int8":
        raise GraphError(f"activations are rounded only for a matrix in int8, not in {packing.form}")

    def product(x: Tensor) -> Tensor:
        return PackedMatmul(packing, rounds)(*(Quantize().node(x).outputs if rounds else [x]), *parts[:2])

    if "columns" not in packing.parts:
        return product(x)
    centres, factors = parts[2][0], parts[2][1]
    return product(x * factors) + sum_(x * centres, keepdims=True)


def packed_embedding(packing: Packing, parts: Sequence[Tensor], ids: Tensor) -> Tensor:
    """The matrix's row for each id."""
    _check_parts(packing, parts)
    if ids.dtype != "int32":
        raise GraphError(f"embedding takes whole-number ids (see to_int), and got {ids}")
    rows = PackedGather(packing)(ids, *parts[:2])
    return rows * parts[2][1] + parts[2][0] if "columns" in packing.parts else rows
