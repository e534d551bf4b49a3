"""Choosing experts, and their matrix products. The weights may be larger than a binding; the rows may not."""

import math
from collections.abc import Iterator

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.launch import FAULT, Arguments, Launch, Setting, ceil_div, groups_for, lanes_for, length_of
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.ops.experts import ExpertContract, ExpertMatmul, OrderByExpert
from uzaleat.graph.ops.selection import TopK
from uzaleat.graph.origin import GraphError
from uzaleat.graph.plan import Instruction


def top_k(op: TopK, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    *leading, width = instruction.inputs[0].shape
    lanes = lanes_for(width)
    ranks = tuning.LONGEST_DEPTH // (ceil_div(width, lanes) + lanes.bit_length())  # for one launch
    for (x, *results), _ in windows(setting, instruction.views, ["t" if leading else ""] * 3):
        rows = length_of(x, -1)
        for first in range(0, op.k, ranks):
            end = min(op.k, first + ranks)
            arguments: Arguments = [rows, lanes, width, op.k, first, end]
            operations = tuning.ELEMENT_WORK * rows.most * width * (end - first)
            yield Launch("top_k", [x], results, arguments, groups_for(rows.most * lanes), operations=operations)


def order_by_expert(op: OrderByExpert, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    ids, order = instruction.views
    if (count := math.prod(ids.shape)) > tuning.MAX_ROUTED_ROWS:
        raise GraphError(
            f"a GPU can route {tuning.MAX_ROUTED_ROWS:,} rows to experts at once, not {count:,}; "
            "choose a smaller context or batch, or leave out --gpu"
        )
    arguments: Arguments = [length_of(ids, None), op.experts]
    operations = tuning.ELEMENT_WORK * count * op.experts
    yield Launch("order_by_expert", [ids], [order], arguments, op.experts + 2, operations=operations)


def product(op: ExpertMatmul | ExpertContract, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    contracts, transposed = isinstance(op, ExpertContract), isinstance(op, ExpertMatmul) and op.transposed
    weights = 4 if contracts else 1  # among the views
    names = ["e" if index == weights else "" for index in range(5)]
    tile_rows, tile_columns, _ = tuning.EXPERT_TILE
    for views, starts in windows(setting, instruction.views, names):
        a, b, ids, order, c = views
        count, inner, columns = math.prod(ids.shape), a.shape[-1], c.shape[-1]
        experts, all_experts = views[weights].shape[0], instruction.views[weights].shape[0]
        tiles = experts * ceil_div(inner, tile_rows) if contracts else experts + ceil_div(count, tile_rows)
        sizes = [inner, columns, starts["e"], experts, all_experts]
        yield Launch(
            "expert_matmul",
            [a, b, ids, order],
            [c, FAULT],
            [length_of(ids, None), sizes, instruction.accumulate, setting.number],
            tiles * ceil_div(columns, tile_columns),
            [contracts, transposed, *tuning.EXPERT_TILE],
            tile_rows * tile_columns // 16,
            2 * count * inner * columns * experts / all_experts,
        )
