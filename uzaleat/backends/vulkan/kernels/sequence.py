"""Rotary positions, and the tokens before. What looks across tokens must fit one binding."""

import math
from collections.abc import Iterator
from functools import partial

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.kernels.fused_programs import add_parts
from uzaleat.backends.vulkan.launch import (
    FAULT,
    Arguments,
    Launch,
    Setting,
    ceil_div,
    groups_for,
    length_of,
    run_of,
    scratch,
)
from uzaleat.backends.vulkan.windows import require_whole, windows
from uzaleat.graph.ops.convolution import CausalConv, Shift
from uzaleat.graph.ops.sequence import Rotate
from uzaleat.graph.plan import Instruction


def shift(op: Shift, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    require_whole(setting, instruction.views)
    x, segments, *ring, y = instruction.views
    width = math.prod(x.shape[1:])
    lanes = ceil_div(width, tuning.ROW_ELEMENTS if abs(op.step) < tuning.LONGEST_LOOP else 1)
    arguments: Arguments = [length_of(x), length_of(segments), lanes, width, x.strides[0], op.step]
    arguments = [*arguments, (ring or [y])[0].shape[0], setting.number]
    writes = [y, *ring, FAULT] if ring else [y, y, y]
    yield Launch("shift", [x, segments], writes, arguments, groups_for(x.shape[0] * lanes), [op.keeps])


def causal_conv(op: CausalConv, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    require_whole(setting, instruction.views)
    x, w, segments, *others = instruction.inputs
    (tokens, width), taps, y, is_gradient = x.shape, w.shape[0], instruction.outputs[0], op.role == "gradient"
    source, run = others[0] if is_gradient else x, run_of(x, w, *others, y)
    sizes: Arguments = [length_of(x), length_of(segments), width, taps]
    arguments = [*sizes, source.strides[0], w.strides[0], -1 if is_gradient else 1, (others or [y])[0].shape[0]]
    writes, groups = [y, *others, FAULT] if op.keeps else [y, y, y], groups_for(tokens * width // run)
    launch = partial(Launch, constants=[run, op.keeps], operations=2 * tokens * width * taps)
    yield launch("causal_conv", [source, w, segments], writes, [*arguments, setting.number], groups)
    if is_gradient:
        length = tuning.CONV_PART * taps
        parts = scratch(ceil_div(tokens, length), taps, width)
        arguments, groups = [*sizes, x.strides[0], source.strides[0], length], groups_for(math.prod(parts.shape) // run)
        yield launch("causal_conv_taps", [x, source, segments], [parts], arguments, groups)
        yield from add_parts(parts, instruction.outputs[1], False, setting)


def rotate(op: Rotate, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for views, _ in windows(setting, instruction.views, "r" * len(instruction.views)):
        (tokens, heads, width), pairs, strides = views[0].shape, views[1].shape[1], [x.strides[0] for x in views]
        arguments: Arguments = [length_of(views[0]), strides, heads, width, pairs, float(op.direction)]
        yield Launch("rotate", views[:3], views[3:], arguments, groups_for(tokens * heads * (width - pairs)))
