"""The memory plan: blocks whose lives do not overlap share a place in an arena."""

import bisect

from uzaleat.graph.origin import GraphError
from uzaleat.graph.plan import Block, Instruction, Limits, Plan
from uzaleat.graph.tensor import Layout


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self.holes: list[tuple[int, int]] = []  # start and end, in order

    def take(self, size: int, limit: int) -> int | None:
        """An offset: in the smallest hole that fits, else at the end."""
        fitting = [(end - start, start, end) for start, end in self.holes if end - start >= size]
        if fitting:
            _, start, end = min(fitting)
        elif self.holes and self.holes[-1][1] == self.size:
            start, end = self.holes[-1]
        else:
            start = end = self.size
        if start + size > limit:
            return None
        if start < end:
            self.holes.remove((start, end))
        if start + size < end:
            bisect.insort(self.holes, (start + size, end))
        self.size = max(self.size, start + size)
        return start

    def give_back(self, start: int, end: int) -> None:
        index = bisect.bisect(self.holes, (start, end))
        if index < len(self.holes) and self.holes[index][0] == end:
            end = self.holes.pop(index)[1]
        if index and self.holes[index - 1][1] == start:
            index -= 1
            start = self.holes.pop(index)[0]
        self.holes.insert(index, (start, end))


def _donor(instruction: Instruction, dying: set[Block]) -> Block | None:
    """An input that ends here, and that the first output can overwrite element by element."""
    output = instruction.outputs[0]
    if not output.lies(Layout.DENSE) or output.offset:
        return None
    for index, view in enumerate(instruction.inputs):
        if (
            index in instruction.op.overwrites
            and view.block in dying
            and (view.block.size, view.shape, view.offset) == (output.block.size, output.shape, 0)
            and view.block.item_bytes == output.block.item_bytes
            and view.lies(Layout.DENSE)
            and all(other == view for other in instruction.inputs if other.block is view.block)
        ):
            return view.block
    return None


def place_blocks(plan: Plan, limits: Limits) -> None:
    """Gives every block that is no variable an arena and an offset, and the plan its arenas' sizes."""
    arenas: list[_Arena] = []

    def padded(block: Block) -> int:
        return -(-block.size * block.item_bytes // limits.alignment) * limits.alignment

    def place(block: Block) -> None:
        if padded(block) > limits.arena_bytes:
            raise GraphError(f"a tensor of {padded(block):,} bytes is over this device's {limits.arena_bytes:,}")
        block.arena = plan.own_arenas
        while True:
            if block.arena == len(arenas):
                arenas.append(_Arena())
            if (offset := arenas[block.arena].take(padded(block), limits.arena_bytes)) is not None:
                block.offset = offset
                return
            block.arena += 1

    for view in [*plan.inputs.values(), *plan.outputs, *(view for view, _ in plan.constants)]:
        place(view.block)
    plan.own_arenas = len(arenas)
    last_use = {view.block: index for index, instruction in enumerate(plan.instructions) for view in instruction.views}
    for index, instruction in enumerate(plan.instructions):
        blocks = dict.fromkeys(v.block for v in instruction.views if not v.block.pinned and v.block.variable is None)
        dying = {block for block in blocks if last_use[block] == index}
        for block in blocks:
            if block.arena >= 0:
                continue
            donor = _donor(instruction, dying) if block is instruction.outputs[0].block else None
            if donor is None:
                place(block)
            else:
                block.arena, block.offset = donor.arena, donor.offset
                dying.remove(donor)
        for block in dying:
            arenas[block.arena].give_back(block.offset, block.offset + padded(block))
    plan.arenas = [arena.size for arena in arenas]
