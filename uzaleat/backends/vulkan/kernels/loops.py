"""Recurrences: a turn's share of a sequence, and whole loops that are elementwise."""

import math
from collections.abc import Iterator

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.kernels.fused_programs import encoded
from uzaleat.backends.vulkan.launch import Launch, Setting, groups_for, zero_filled
from uzaleat.backends.vulkan.windows import require_whole
from uzaleat.graph.loops.kernels import MAX_LOOP_VALUES, MapLoop, Put, Take
from uzaleat.graph.plan import Instruction


def share(op: Take | Put, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    require_whole(setting, instruction.views)
    source, target = instruction.views
    count = math.prod((target if isinstance(op, Take) else source).shape)
    advances = (count, 0) if isinstance(op, Take) else (0, count)
    yield Launch("share", [source], [target], [count], groups_for(count), advances=advances)


def map_loop(op: MapLoop, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    require_whole(setting, instruction.views)
    starts, sequences, *results = instruction.views
    fixed, (count, turns, n) = starts.shape[0], sequences.shape
    steps = encoded([("load", [0])] * fixed + [("load", [index]) for index in range(count)], op.fused)
    numbers = zero_filled(op.fused.numbers, MAX_LOOP_VALUES)
    constants = [op.states, fixed, len(steps), op.outputs, *steps]
    for first in range(0, turns, tuning.LONGEST_LOOP):
        arguments = (numbers, n, turns, op.reverse, first, min(turns, first + tuning.LONGEST_LOOP))
        yield Launch("map_loop", [starts, sequences], results, arguments, groups_for(n), constants)
