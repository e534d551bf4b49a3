"""Ops on a small matrix, or a line, within each row."""

import math
from collections.abc import Iterator

from uzaleat.backends.vulkan.launch import Arguments, Launch, Setting, ceil_div, groups_for, length_of, run_of
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.ops.cumsum import Cumsum
from uzaleat.graph.ops.matmul import BatchedMatmul
from uzaleat.graph.plan import Instruction

_ROWS = 4  # as batched_matmul.comp has it


def batched_matmul(op: BatchedMatmul, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for (a, b, c), _ in windows(setting, instruction.views, "rrr"):
        (rows, columns), count = c.shape[-2:], length_of(c, -2)
        depth, run = math.prod(a.shape[-2:]) // rows, 1 if op.b_transposed else run_of(b, c)
        strides = [*((1, rows) if op.a_transposed else (depth, 1)), *((1, depth) if op.b_transposed else (columns, 1))]
        arguments: Arguments = [count, strides, a.strides[0], b.strides[0], rows, depth, columns]
        groups = groups_for(count.most * ceil_div(rows, _ROWS) * columns // run)
        yield Launch("batched_matmul", [a, b], [c], arguments, groups, [run], operations=2 * math.prod(c.shape) * depth)


def cumsum(op: Cumsum, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for (x, y), _ in windows(setting, instruction.views, ["r" * (op.axis > 0)] * 2):
        blocks, inner = length_of(x, op.axis), math.prod(x.shape[op.axis + 1 :])
        arguments: Arguments = [blocks, x.shape[op.axis], inner, op.reverse]
        yield Launch("cumsum", [x], [y], arguments, groups_for(blocks.most * inner))
