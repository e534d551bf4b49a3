"""Runs all the work on one axis a few rows at a time, so that what lies between its ends never exists whole."""

from dataclasses import replace

from uzaleat.graph.plan import Block, Instruction, View
from uzaleat.graph.shapes import Axis


def _one_pass(body: list[Instruction], axis: Axis, start: int, rows: int, capacity: int) -> list[Instruction]:
    written = {view.block for instruction in body for view in instruction.outputs if view.axis == axis}
    short = {block: Block(block.size // capacity * rows) for block in written if not block.pinned}

    def cut(view: View) -> View:
        if view.axis != axis:
            return view
        view = replace(view, shape=(rows, *view.shape[1:]), start=start)
        if view.block in short:
            return replace(view, block=short[view.block])
        return replace(view, offset=view.offset + start * view.strides[0])

    return [replace(i, inputs=tuple(map(cut, i.inputs)), outputs=tuple(map(cut, i.outputs))) for i in body]


def in_chunks(instructions: list[Instruction], axis: Axis, capacity: int, rows: int) -> list[Instruction]:
    """The instructions that touch `axis` become a loop, unrolled. Those among them run before it if they can."""
    last = max((i for i, one in enumerate(instructions) if any(view.axis == axis for view in one.views)), default=-1)
    before: list[Instruction] = []
    body: list[Instruction] = []
    after: list[Instruction] = []
    late: set[Block] = set()  # blocks that are whole only after the loop
    for instruction in instructions[: last + 1]:
        if any(view.axis == axis for view in instruction.views):
            assert not any(view.block in late for view in instruction.inputs), "a chunk needs the sum of all chunks"
            body.append(instruction)
        elif any(view.block in late for view in instruction.views):
            after.append(instruction)
        else:
            before.append(instruction)
            continue
        late.update(view.block for view in instruction.outputs if view.axis != axis)
    passes = (_one_pass(body, axis, start, min(rows, capacity - start), capacity) for start in range(0, capacity, rows))
    return [*before, *(instruction for one in passes for instruction in one), *after, *instructions[last + 1 :]]
