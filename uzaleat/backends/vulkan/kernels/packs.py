"""Ops from packs: a launch of their own shader, or else a pause in which the host computes them."""

from collections.abc import Iterator

from uzaleat.backends.vulkan.foreign import check_shader
from uzaleat.backends.vulkan.launch import Arguments, Launch, Setting, groups_for, length_of
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.packs.call import PackCall
from uzaleat.graph.packs.definition import MAX_NUMBERS, MAX_TENSORS
from uzaleat.graph.packs.loading import file_beside
from uzaleat.graph.plan import Instruction

_UNIFORMS = (8, 9)  # the bindings of the arguments and the counts


def pack_op(op: PackCall, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    if not op.definition.shader:
        yield Launch(op.entry.name, instruction.inputs, instruction.outputs, [0], 1, on_host=op)
        return
    with op.entry.blamed("as its shader was loaded"):
        spirv = file_beside(type(op.definition), op.definition.shader).read_bytes()
        check_shader(spirv, len(instruction.views), setting.device.push_constant_bytes, setting.device, _UNIFORMS)
    in_rows = "r" if len(instruction.outputs[0].shape) > 1 else ""
    names = ["" if shared else in_rows for shared in (*op.shared, False)]
    for (*inputs, result), _ in windows(setting, instruction.views, names):
        rows, widths = length_of(result, -1), op.widths([view.shape for view in inputs])
        arguments: Arguments = [rows, [*widths, *[0] * MAX_TENSORS][: MAX_TENSORS + 1]]
        arguments = [*arguments, [*op.numbers, *[0.0] * MAX_NUMBERS][:MAX_NUMBERS]]
        operations = rows.most * op.width * max(widths[:-1])  # a guess: each element may read whole rows
        yield Launch(
            op.entry.name,
            inputs,
            [result],
            arguments,
            groups_for(rows.most * op.width),
            operations=operations,
            spirv=spirv,
        )
