"""Rows looked up by id, the way back, and positions."""

import math
from collections.abc import Iterator

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.launch import FAULT, Arguments, Launch, Setting, groups_for, length_of, power_of_two
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.ops.indexing import Gather, ScatterAdd
from uzaleat.graph.ops.sequence import Positions
from uzaleat.graph.plan import Instruction, View


def _look_up(ids: View, whole: View, table: View, first_row: int, setting: Setting) -> Arguments:
    """For `table`, which is a window of `whole`."""
    width = math.prod(whole.shape[1:])
    return [length_of(ids, None), length_of(whole), width, first_row, table.shape[0], setting.number]


def gather(op: Gather, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    whole, ids, _ = instruction.views
    by_id = "i" if ids.shape else ""
    for (table, ids, rows), starts in windows(setting, instruction.views, ["t", by_id, by_id]):
        arguments = _look_up(ids, whole, table, starts["t"], setting)
        yield Launch("gather", [table, ids], [rows, FAULT], arguments, groups_for(math.prod(rows.shape)))


def scatter_add(op: ScatterAdd, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    _, ids, whole = instruction.views
    width, by_id = math.prod(whole.shape[1:]), "i" if ids.shape else ""
    longest = {"i": max(1, tuning.LONGEST_SCATTER // math.prod(ids.shape[1:]))}
    for (rows, ids, table), starts in windows(setting, instruction.views, [by_id, by_id, "t"], longest):
        owners = min(power_of_two(table.shape[0]), tuning.SCATTER_OWNERS, 4 * tuning.busy_groups(setting.device))
        arguments = [*_look_up(ids, whole, table, starts["t"], setting), owners]
        run = 4 if width % 4 == rows.offset % 4 == table.offset % 4 == 0 else 1
        yield Launch("scatter_add", [rows, ids], [table, FAULT], arguments, owners * groups_for(width // run), [run])


def positions(op: Positions, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for (segments, result), _ in windows(setting, instruction.views, ["", ""]):
        arguments: Arguments = [length_of(result), length_of(segments)]
        yield Launch("positions", [segments], [result], arguments, groups_for(result.shape[0]))
