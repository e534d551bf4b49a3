"""The token before. It looks across tokens, so each tensor must fit one binding."""

import math
from collections.abc import Iterator

from uzaleat.backends.vulkan.launch import FAULT, Arguments, Launch, Setting, ceil_div, groups_for, length_of
from uzaleat.backends.vulkan.tuning import ROW_ELEMENTS
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.ops.shift import KeptShift, Shift
from uzaleat.graph.plan import Instruction


def shift(op: Shift | KeptShift, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for (x, segments, *kept, y), _ in windows(setting, instruction.views, [""] * len(instruction.views)):
        width, step = math.prod(x.shape[1:]), op.step if isinstance(op, Shift) else 1
        lanes, slots = ceil_div(width, ROW_ELEMENTS), kept[0].shape[0] if kept else 0
        arguments: Arguments = [length_of(x), length_of(segments), lanes, width, x.strides[0], step, slots]
        writes = [y, *kept, FAULT] if kept else [y, y, y]
        groups = groups_for(x.shape[0] * lanes)
        yield Launch("shift", [x, segments], writes, [*arguments, setting.number], groups, [bool(kept)])
