"""Rows looked up by id, and the way back."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from uzaleat.graph.intervals import Interval
from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.views import Concat, Slice
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, ShapedOp, Tensor


def check_ids(ids: Array, count: int) -> None:
    if ids.size and not 0 <= ids.min() <= ids.max() < count:
        raise IndexError


@dataclass(frozen=True)
class Gather(Op):
    reads = Layout.DENSE

    def infer(self, table: Tensor, ids: Tensor) -> list[Spec]:
        if ids.dtype != "int32" or not table.shape:
            raise GraphError(f"embedding takes a table and whole-number ids (see to_int), and got {table} and {ids}")
        return [Spec(ids.shape + table.shape[1:], table.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        table, ids = node.inputs
        return [ScatterAdd(table.shape)(grad, ids), None]

    def interval(self, node: Node, *inputs: Interval | None) -> Interval | None:
        return inputs[0]

    def reference(self, table: Array, ids: Array) -> Array:
        check_ids(ids, len(table))
        return np.asarray(table[ids])


@dataclass(frozen=True)
class ScatterAdd(ShapedOp):
    """A table of zeros, with each of `rows` added at its id."""

    reads = Layout.DENSE
    accumulates = True

    def infer(self, rows: Tensor, ids: Tensor) -> list[Spec]:
        return [Spec(self.shape)]

    def reference(self, rows: Array, ids: Array) -> Array:
        table = np.zeros(cast(tuple[int, ...], self.shape), rows.dtype)
        check_ids(ids, len(table))
        np.add.at(table, ids, rows)
        return table


@dataclass(frozen=True)
class AddToColumns(Op):
    """`x`, with each of the columns of `amounts` added to one of its own. It works in place where `x` ends here."""

    columns: tuple[int, ...]

    def infer(self, x: Tensor, amounts: Tensor) -> list[Spec]:
        return [Spec(x.shape)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        last = len(grad.shape) - 1
        return [grad, Concat(last)(*(Slice(last, column, column + 1)(grad) for column in self.columns))]

    def reference(self, x: Array, amounts: Array) -> Array:
        result = x.copy()
        np.add.at(result.T, list(self.columns), amounts.T)
        return result


@public
def embedding(table: Tensor, ids: Tensor) -> Tensor:
    """The row of `table` for each id."""
    require_float("embedding", table)
    return Gather()(table, ids)
