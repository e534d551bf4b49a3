"""Between two submissions, the CPU computes an op from a pack that has no shader, or takes its turn in a plan."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from uzaleat.backends.vulkan.launch import Launch, Setting
from uzaleat.backends.vulkan.memory import Memory
from uzaleat.backends.vulkan.placement import Placement
from uzaleat.graph.plan import ITEM_BYTES, Instruction, Pause, View
from uzaleat.graph.shapes import Axis
from uzaleat.graph.tensor import Array


def pause(op: Pause, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    yield Launch("pause", [], instruction.outputs, [0], 1, on_host=op)


class OnHost:
    def __init__(self, launch: Launch, memory: Memory, placement: Placement) -> None:
        assert launch.on_host
        self._launch, self._memory, self._placement = launch, memory, placement
        self._op = launch.on_host
        if not isinstance(self._op, Pause) and self._op.definition.kernel:
            from uzaleat.backends.pack_kernel import PackKernel  # which takes over the signals of a crash

            self._op = replace(self._op, native=PackKernel(self._op))

    def run(self, counts: Mapping[Axis, int]) -> bool:
        """Whether it has computed any rows in the GPU's place."""
        if isinstance(self._op, Pause):
            self._op.turn(counts)
            return False
        result, *kept = self._launch.writes
        if not result.live_shape(counts)[0]:
            return False
        inputs = [self._read(view, counts) for view in self._launch.reads]
        self._memory.write(self._placement.region(result), self._op.result(*inputs))
        for view in kept:
            self._memory.write(self._placement.region(view), inputs[-1])
        return True

    def _read(self, view: View, counts: Mapping[Axis, int]) -> Array:
        shape = view.live_shape(counts)
        live = self._placement.region(view).part(0, math.prod(shape) * ITEM_BYTES)
        return self._memory.read(live).view(view.dtype).reshape(shape).copy()
