"""In an arena a stray access only meets a neighbour. Here each block is an allocation of its exact size."""

from uzaleat.graph.plan import ITEM_BYTES


def views_of(instructions):
    for instruction in instructions:
        yield from instruction.views
        yield from views_of(getattr(instruction.op, "instructions", ()))


def loading_apart(load):
    def load_apart(backend, plan, variables, scratch=()):
        ends = [*plan.inputs.values(), *plan.outputs, *(view for view, _ in plan.constants)]
        blocks = dict.fromkeys(v.block for v in [*ends, *views_of(plan.instructions)] if v.block.variable is None)
        for number, block in enumerate(blocks):
            block.arena, block.offset = number, 0
        plan.arenas = [block.size * ITEM_BYTES for block in blocks]
        return load(backend, plan, variables)

    return load_apart
