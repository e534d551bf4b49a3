"""Rotary positions, and the tokens before. What looks across tokens must fit one binding."""

import math
from collections.abc import Iterator

from uzaleat.backends.vulkan.launch import FAULT, Arguments, Launch, Setting, ceil_div, groups_for, length_of
from uzaleat.backends.vulkan.tuning import ROW_ELEMENTS
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.ops.sequence import Rotate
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


def rotate(op: Rotate, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for views, _ in windows(setting, instruction.views, "r" * len(instruction.views)):
        (tokens, heads, width), pairs, strides = views[0].shape, views[1].shape[1], [x.strides[0] for x in views]
        arguments: Arguments = [length_of(views[0]), strides, heads, width, pairs, float(op.direction)]
        yield Launch("rotate", views[:3], views[3:], arguments, groups_for(tokens * heads * (width - pairs)))
