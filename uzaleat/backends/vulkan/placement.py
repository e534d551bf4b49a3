"""Where on the device each view of a program lies."""

from collections.abc import Mapping, Sequence

from uzaleat.backends.vulkan.launch import FAULT, Launch
from uzaleat.backends.vulkan.memory import ALIGNMENT, Memory, Region, VulkanBuffer, aligned
from uzaleat.backends.vulkan.windows import span
from uzaleat.graph.plan import ITEM_BYTES, Block, Buffer, Plan, View

SCRATCH_TURNS = 4  # scratch is used in turn, so that launches which share nothing else can run side by side


def _launch_blocks(launches: Sequence[Launch]) -> dict[Block, int]:
    """Those that last for one instruction's launches, with their bytes."""
    blocks = [view.block for launch in launches for view in launch.writes if view is not FAULT]
    return {block: aligned(block.size * block.item_bytes) for block in blocks if block.arena < 0 and not block.variable}


def ring_bytes(launches: Sequence[Launch]) -> int:
    sizes = _launch_blocks(launches).values()
    return min(sum(sizes), max(SCRATCH_TURNS * max(sizes, default=0), 2**20))


class Placement:
    def __init__(
        self,
        memory: Memory,
        plan: Plan,
        variables: Mapping[str, Buffer],
        scratch: Sequence[Buffer],
        launches: Sequence[Launch],
    ) -> None:
        def region_of(buffer: Buffer) -> Region:
            assert isinstance(buffer, VulkanBuffer) and buffer.memory is memory
            return buffer.region

        own = plan.arenas[: len(plan.arenas) - len(scratch)]
        self._arenas = [*map(memory.take, own), *map(region_of, scratch)]
        self._variables = {name: region_of(variables[name]) for name in plan.variables}
        self._others = {FAULT.block: memory.take(ITEM_BYTES)}
        if sizes := _launch_blocks(launches):
            ring, used = memory.take(ring_bytes(launches)), 0
            for block, size in sizes.items():
                used = used if used + size <= ring.size else 0
                self._others[block] = ring.part(used, size)
                used += size

    def _block(self, block: Block) -> Region:
        if block.variable is not None:
            return self._variables[block.variable]
        return self._others.get(block) or self._arenas[block.arena].part(block.offset, block.size * block.item_bytes)

    def region(self, view: View) -> Region:
        """From its first element to its last."""
        return self._block(view.block).part(view.offset * view.block.item_bytes, span(view))

    def binding(self, view: View) -> tuple[Region, int]:
        """The region stretched back to where a binding may start, and the elements that this puts before the view."""
        allocation, offset, size = self.region(view)
        slack = offset % ALIGNMENT
        return Region(allocation, offset - slack, size + slack), slack // view.block.item_bytes
