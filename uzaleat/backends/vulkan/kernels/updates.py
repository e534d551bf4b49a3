"""The optimiser's step."""

import math
from collections.abc import Iterator

from uzaleat.backends.vulkan.launch import Launch, Setting, ceil_div, groups_for
from uzaleat.backends.vulkan.memory import ALIGNMENT
from uzaleat.backends.vulkan.windows import MAX_BYTES, windows
from uzaleat.graph.ops.quantized_adamw import BLOCK, QuantizedAdamW
from uzaleat.graph.ops.updates import AdamW
from uzaleat.graph.plan import ITEM_BYTES, Instruction, View

_LARGEST_REAL = 3e38


def _flat(view: View) -> View:
    return View(view.block, (math.prod(view.shape),), (1,), view.dtype, offset=view.offset)


def _reals(op: AdamW) -> list[float]:
    return list(map(float, [1 - op.beta1, 1 - op.beta2, min(op.clip, _LARGEST_REAL), op.lr, op.decay, op.eps]))


def adamw(op: AdamW, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    *state, schedule, norm = instruction.views
    for views, starts in windows(setting, list(map(_flat, state)), ["e"] * len(state)):
        (count,) = views[0].shape
        yield Launch("adamw", [schedule, norm], views, [count, starts["e"], *_reals(op)], groups_for(count))


def packed_adamw(op: QuantizedAdamW, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    weight, grad, codes, scales, schedule, norm = instruction.views
    elements = math.prod(weight.shape)
    most = (min(setting.device.binding_bytes, MAX_BYTES) - ALIGNMENT) // ITEM_BYTES // BLOCK * BLOCK
    for first in range(0, elements, most):
        last = min(first + most, elements)
        blocks = first // BLOCK, ceil_div(last, BLOCK)
        views = [_flat(view).sliced(0, first, last) for view in (weight, grad)]
        views += [view.sliced(0, *blocks) for view in (codes, scales)]
        arguments = [last - first, first, *_reals(op)]
        yield Launch("packed_adamw", [schedule, norm], views, arguments, blocks[1] - blocks[0], threads=BLOCK // 2)
