"""Ops from packs: a launch of their own shader, or else a pause in which the host computes them."""

import math
from collections.abc import Iterator, Sequence

from uzaleat.backends.vulkan.foreign import check_shader
from uzaleat.backends.vulkan.launch import Arguments, Launch, Setting, groups_for, length_of, zero_filled
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.packs.call import PackCall, PackRecurrence
from uzaleat.graph.packs.definition import MAX_NUMBERS, MAX_TENSORS
from uzaleat.graph.packs.loading import file_beside
from uzaleat.graph.plan import Instruction, View

_UNIFORMS = (8, 9)  # the bindings of the arguments and the counts


def _launch(op: PackCall, spirv: bytes, views: Sequence[View]) -> Launch:
    """A sequence op's segments are bound before its result, and its kept states, or the result again, after."""
    *inputs, result = views
    rows, widths = length_of(result, -1), op.widths([view.shape for view in inputs])
    operations = rows.most * op.width * max(widths[:-1])  # a guess: each element may read whole rows
    writes, items, slots = [result], rows, 0
    if isinstance(op, PackRecurrence):
        writes, slots = [result, inputs.pop() if op.keeps else result], views[-2].shape[0] * op.keeps
        widths, items = [*widths[:-1], 4, op.width, math.prod(op.state)], length_of(inputs[-1])
    arguments: Arguments = [
        rows,
        zero_filled(widths, MAX_TENSORS + 1),
        zero_filled(op.numbers, MAX_NUMBERS),
        items,
        slots,
    ]
    groups = groups_for(items.most * op.width)
    return Launch(op.entry.name, inputs, writes, arguments, groups, operations=operations, spirv=spirv)


def pack_op(op: PackCall, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    if not op.definition.shader:
        writes = [*instruction.outputs, *instruction.inputs[-1:] * op.keeps]
        yield Launch(op.entry.name, instruction.inputs, writes, [0], 1, on_host=op)
        return
    with op.entry.blamed("as its shader was loaded"):
        spirv = file_beside(type(op.definition), op.definition.shader).read_bytes()
        buffers = len(op.shared) + (3 if op.sequence else 1)
        check_shader(spirv, buffers, setting.device.push_constant_bytes, setting.device, _UNIFORMS)
    in_rows = "r" if len(instruction.outputs[0].shape) > 1 and not op.sequence else ""
    names = ["" if shared else in_rows for shared in (*op.shared, False, False, False)][: len(instruction.views)]
    for views, _ in windows(setting, instruction.views, names):
        yield _launch(op, spirv, views)
