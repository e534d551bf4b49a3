"""How each op is put to its C kernel: which one, its operands' shapes, and its fixed arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from uzaleat.graph.formats import FORMATS
from uzaleat.graph.fusion import FusedProgram, Map, MapReduce, MapSum
from uzaleat.graph.int8 import Int8Matmul
from uzaleat.graph.loops.kernels import MapLoop, Repeat
from uzaleat.graph.ops.dropout import Dropout, Noise
from uzaleat.graph.ops.experts import ExpertContract, ExpertMatmul, OrderByExpert
from uzaleat.graph.ops.indexing import Gather, ScatterAdd
from uzaleat.graph.ops.matmul import Contract, Matmul
from uzaleat.graph.ops.norms import Normalize, NormalizeGrad
from uzaleat.graph.ops.quantized import Quantize, QuantizedGather, QuantizedLayout, QuantizedMatmul
from uzaleat.graph.ops.quantized_adamw import QuantizedAdamW
from uzaleat.graph.ops.selection import TopK
from uzaleat.graph.ops.updates import AdamW
from uzaleat.graph.packs.call import PackCall, PackRecurrence
from uzaleat.graph.plan import Instruction, Precision, View
from uzaleat.graph.tensor import Op


class Operand(NamedTuple):
    """A view, with its axes regrouped as a kernel wants them. A symbolic axis stays within the first."""

    view: View
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    kernel: str
    operands: Sequence[Operand]
    ints: Sequence[int] = ()
    reals: Sequence[float] = ()
    fused: FusedProgram | None = None
    recipe_operands: int = 0
    body: Sequence[Instruction] = ()


def _as_is(view: View) -> Operand:
    return Operand(view, view.shape, view.strides)


def _merged(view: View) -> Operand:
    """The fewest axes that walk the view in the same order."""
    axes: list[tuple[int, int]] = []
    for index, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if axes and length > 1 and (axes[-1][1] == length * stride or axes[-1][0] == 1):
            axes[-1] = (axes[-1][0] * length, stride)
        elif length > 1 or index == 0:
            axes.append((length, stride))
    return Operand(view, *zip(*axes or [(1, 1)], strict=True))


def _table(view: View, row_axes: int) -> Operand:
    """A dense view as [rows, width]."""
    width = math.prod(view.shape[row_axes:])
    return Operand(view, (math.prod(view.shape[:row_axes]), width), (width, 1))


def _matrix(view: View) -> Operand:
    if len(view.shape) != 2 or view.shape[1] == 1:
        rows = _table(view, len(view.shape) - 1)
        return rows if len(view.shape) != 2 else Operand(view, rows.shape, (view.strides[0], 1))
    return _as_is(view)


def _groups(view: View, width_axes: int) -> Operand:
    """A view with dense rows as [rows, groups, width]."""
    leading = view.shape[: len(view.shape) - width_axes] or (1,)
    width = view.shape[-1] if width_axes else 1
    stride = view.strides[0] if len(view.shape) > width_axes else 0
    return Operand(view, (leading[0], math.prod(leading[1:]), width), (stride, width, 1))


def _map(op: Map, *views: View) -> Call:
    return Call("map", [_merged(view) for view in views], fused=op.fused, recipe_operands=len(views) - 1)


def _reduce(op: MapReduce, *views: View) -> Call:
    shape, (first, last) = views[0].shape, (op.reduce.first, op.reduce.last)
    length = 0 if views[0].axis and first == 0 else math.prod(shape[first:last])
    ints = [op.reduce.kind == "max", length, math.prod(shape[last:])]
    return Call("reduce", [_merged(view) for view in views], ints, fused=op.fused, recipe_operands=len(views) - 1)


def _map_loop(op: MapLoop, *views: View) -> Call:
    operands = views[0].shape[0] + views[1].shape[0]
    return Call("map_loop", [_as_is(view) for view in views], [op.reverse], fused=op.fused, recipe_operands=operands)


def _repeat(op: Repeat, *views: View) -> Call:
    return Call("repeat", [], [len(op.turns), op.turns.step < 0], body=op.instructions)


def _matmul(op: Matmul | Contract, *views: View) -> Call:
    return Call("matmul", [_matrix(view) for view in views], [isinstance(op, Contract)])


def _by_token(view: View) -> Operand:
    return _table(view, len(view.shape) - 1)


def _packing(layout: QuantizedLayout) -> list[int]:
    return [list(FORMATS).index(layout.form), layout.rows, layout.columns]


def _quantize(op: Quantize, *views: View) -> Call:
    return Call("quantize", [*map(_matrix, views)])


def _packed_matmul(op: QuantizedMatmul, *views: View) -> Call:
    first_part = -1 - len(op.layout.panel_parts)
    operands = [*map(_matrix, views[:first_part]), *map(_as_is, views[first_part:-1]), _matrix(views[-1])]
    kernel = "int8_matmul" if isinstance(op, Int8Matmul) else "rounded_matmul" if op.rounds else "packed_matmul"
    return Call(kernel, operands, [*_packing(op.layout), op.transposed])


def _packed_gather(op: QuantizedGather, ids: View, *views: View) -> Call:
    return Call("packed_gather", [_merged(ids), *map(_as_is, views[:-1]), _by_token(views[-1])], _packing(op.layout))


def _top_k(op: TopK, *views: View) -> Call:
    return Call("top_k", [*map(_by_token, views)])


def _order_by_expert(op: OrderByExpert, ids: View, order: View) -> Call:
    return Call("order_by_expert", [_merged(ids), _merged(order)], [op.experts])


def _expert_matmul(op: ExpertMatmul, x: View, w: View, ids: View, order: View, y: View) -> Call:
    axes = len(ids.shape)
    operands = [_table(x, axes), _as_is(w), _merged(ids), _merged(order), _table(y, axes)]
    return Call("expert_matmul", operands, [op.transposed])


def _expert_contract(op: ExpertContract, a: View, b: View, ids: View, order: View, w: View) -> Call:
    axes = len(ids.shape)
    return Call("expert_contract", [_table(a, axes), _table(b, axes), _merged(ids), _merged(order), _as_is(w)])


def _gather(op: Gather, table: View, ids: View, rows: View) -> Call:
    return Call("gather", [_table(table, 1), _merged(ids), _table(rows, len(ids.shape))])


def _scatter_add(op: ScatterAdd, rows: View, ids: View, table: View) -> Call:
    return Call("scatter_add", [_table(rows, len(ids.shape)), _merged(ids), _table(table, 1)])


def _normalize(op: Normalize, x: View, y: View, factor: View) -> Call:
    return Call("normalize", [_groups(x, 1), _groups(y, 1), _groups(factor, 0)], [op.center], [op.eps])


def _normalize_grad(op: NormalizeGrad, grad: View, y: View, factor: View, out: View) -> Call:
    return Call("normalize_grad", [_groups(grad, 1), _groups(y, 1), _groups(factor, 0), _groups(out, 1)], [op.center])


def _dropout(op: Dropout, *views: View) -> Call:
    return Call("dropout", [_merged(v) for v in views], [op.per_token, op.salt, op.threshold], [1 / (1 - op.rate)])


def _noise(op: Noise, *views: View) -> Call:
    return Call("noise", [_merged(view) for view in views], [op.per_token, op.salt])


def _adamw(op: AdamW, *views: View) -> Call:
    kernel = "packed_adamw" if isinstance(op, QuantizedAdamW) else "adamw"
    return Call(kernel, [_merged(view) for view in views], [op.decay], [op.beta1, op.beta2, op.clip, op.lr, op.eps])


def _pack_op(op: PackCall, *views: View) -> Call:
    pairs = zip(views, (*op.shared, False), strict=True)
    return Call("pack_op", [_table(view, 0 if shared else len(view.shape) - 1) for view, shared in pairs])


def _pack_recurrence(op: PackRecurrence, *views: View) -> Call:
    operands = [_table(view, not shared) for view, shared in zip(views, (*op.shared, *[False] * 3), strict=False)]
    return Call("pack_recurrence", operands, [op.keeps, math.prod(op.state)])


def _plain(op: Op, *views: View) -> Call:
    return Call(op.kernel, [_as_is(view) for view in views], *op.numbers_for_kernel())


# For the ops that name no `kernel` themselves, since theirs wants the axes regrouped.
_CALLS: dict[type[Op], Callable[..., Call]] = {
    Map: _map,
    MapReduce: _reduce,
    MapSum: _reduce,
    MapLoop: _map_loop,
    Repeat: _repeat,
    Matmul: _matmul,
    Contract: _matmul,
    Quantize: _quantize,
    QuantizedMatmul: _packed_matmul,
    Int8Matmul: _packed_matmul,
    QuantizedGather: _packed_gather,
    TopK: _top_k,
    OrderByExpert: _order_by_expert,
    ExpertMatmul: _expert_matmul,
    ExpertContract: _expert_contract,
    Gather: _gather,
    ScatterAdd: _scatter_add,
    Normalize: _normalize,
    NormalizeGrad: _normalize_grad,
    Dropout: _dropout,
    Noise: _noise,
    PackCall: _pack_op,
    PackRecurrence: _pack_recurrence,
    AdamW: _adamw,
    QuantizedAdamW: _adamw,
}


def call_for(instruction: Instruction, precision: Precision) -> Call:
    op: Any = instruction.op
    call = _CALLS.get(type(op), _plain)(op, *instruction.views)
    takes_half = call.kernel in ("matmul", "packed_matmul")
    return replace(call, ints=[*call.ints, precision == "half"]) if takes_half else call
