"""The least that an instruction must do, which a profile sets beside the time that it took."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from uzaleat.graph.loops.kernels import Put, Repeat, Take
from uzaleat.graph.ops.experts import ExpertContract, ExpertMatmul
from uzaleat.graph.ops.indexing import Gather, ScatterAdd
from uzaleat.graph.ops.matmul import Contract, Matmul
from uzaleat.graph.ops.quantized import QuantizedMatmul
from uzaleat.graph.ops.updates import AdamW
from uzaleat.graph.plan import Instruction, View
from uzaleat.graph.shapes import Axis


class Cost(NamedTuple):
    operations: float  # multiplications and additions, in products; elementwise maths is not counted
    bytes: float  # read and written


def _elements(view: View, counts: Mapping[Axis, int]) -> int:
    """A broadcast reads each of its elements once."""
    return math.prod(
        n if stride else min(n, 1) for n, stride in zip(view.live_shape(counts), view.strides, strict=True)
    )


def _operations(instruction: Instruction, counts: Mapping[Axis, int], lengths: list[int]) -> float:
    shapes = [view.live_shape(counts) for view in instruction.views]
    if isinstance(op := instruction.op, QuantizedMatmul):
        return 2 * math.prod(shapes[0][:-1]) * op.layout.rows * op.layout.columns
    if isinstance(op, Matmul | ExpertMatmul | Contract | ExpertContract):
        return 2 * math.prod(shapes[0]) * shapes[-1][-1]
    return op.operations(shapes, lengths)


def cost_of(instruction: Instruction, counts: Mapping[Axis, int], lengths: list[int]) -> Cost:
    """`lengths` are those of the run's segments."""
    op = instruction.op
    if isinstance(op, Repeat):
        turn = [cost_of(inner, counts, lengths) for inner in op.instructions]
        return Cost(*(len(op.turns) * sum(parts) for parts in zip(*turn, strict=True)))
    sizes = [_elements(view, counts) * view.block.item_bytes for view in instruction.views]
    if isinstance(op, Take | Put):
        moved = 2 * min(sizes)
    elif isinstance(op, Gather):
        moved = 2 * sizes[-1]
    elif isinstance(op, ScatterAdd):
        moved = 3 * sizes[0]
    else:
        moved = sum(sizes) * (2 if isinstance(op, AdamW) else 1) + sizes[-1] * instruction.accumulate
    return Cost(_operations(instruction, counts, lengths), moved)
