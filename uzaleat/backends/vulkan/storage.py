"""How a plan's tensors are stored. This stage comes before the memory plan, and suits them to the matmuls.

Rows of an odd length, as the logits' are, get padding, so that they move in vectors. Under half, a tensor that its
readers would round anyway is stored in fp16, and one that matmuls read many times is first copied to fp16.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.kernels.attention import half_tiles
from uzaleat.backends.vulkan.kernels.matmul import streams
from uzaleat.backends.vulkan.kernels.packed import suits_matrices
from uzaleat.backends.vulkan.launch import HALF_BYTES, OCTET, Padded, ceil_div, is_half
from uzaleat.graph.fusion import COPY, Map, MapSum
from uzaleat.graph.ops.attention import Attention, AttentionGrad
from uzaleat.graph.ops.loss import CrossEntropy, CrossEntropyGrad
from uzaleat.graph.ops.matmul import Contract, Matmul
from uzaleat.graph.ops.norms import Normalize
from uzaleat.graph.ops.sequence import Rotate
from uzaleat.graph.origin import Origin
from uzaleat.graph.plan import Block, Instruction, Plan, View, dense_strides
from uzaleat.graph.tensor import Layout


class _Use(NamedTuple):
    instruction: Instruction
    place: int  # among its views

    @property
    def view(self) -> View:
        return self.instruction.views[self.place]

    @property
    def writes(self) -> bool:
        return self.place >= len(self.instruction.inputs)


def suit_storage(plan: Plan, device: DeviceInfo, half: bool) -> None:
    _pad_logits(plan, half)
    if half:
        for block, uses in _uses(plan).items():
            if _may_be_half(uses, device):
                block.item_bytes = HALF_BYTES
        plan.instructions = list(_with_half_copies(plan.instructions, device))


def _uses(plan: Plan) -> dict[Block, list[_Use]]:
    """Of the blocks that only kernels see."""
    uses = defaultdict(list)
    for instruction in plan.instructions:
        for index, view in enumerate(instruction.views):
            if not view.block.pinned and view.block.variable is None:
                uses[view.block].append(_Use(instruction, index))
    return uses


def _pad_logits(plan: Plan, half: bool) -> None:
    """And their gradient, which in fp32 takes their place."""
    uses, padded = _uses(plan), dict[Block, Padded]()

    def can_pad(view: View) -> bool:
        return view.block in uses and all(
            isinstance(use.instruction.op, Matmul | Contract | CrossEntropy | CrossEntropyGrad)
            and use.view in (view, view.transposed(0, 1))
            and math.prod(view.shape) == view.block.size
            for use in uses[view.block]
        )

    for instruction in plan.instructions:
        if isinstance(instruction.op, CrossEntropyGrad):
            logits, grad = instruction.inputs[0], instruction.outputs[0]
            rows, columns = logits.shape
            is_odd = columns > OCTET and columns % OCTET
            if is_odd and can_pad(logits) and can_pad(grad) and uses[logits.block][-1].instruction is instruction:
                block = padded[logits.block] = Padded(rows * ceil_div(columns, OCTET) * OCTET, columns=columns)
                padded[grad.block] = replace(block) if half else block

    def moved(view: View) -> View:
        if not (block := padded.get(view.block)):
            return view
        strides = tuple(block.stride if stride == block.columns else stride for stride in view.strides)
        return replace(view, block=block, strides=strides)

    plan.instructions = [
        replace(one, inputs=tuple(map(moved, one.inputs)), outputs=tuple(map(moved, one.outputs)))
        if any(view.block in padded for view in one.views)
        else one
        for one in plan.instructions
    ]


def _is_tiled(instruction: Instruction) -> bool:
    return suits_matrices(instruction) or (isinstance(instruction.op, Matmul | Contract) and not streams(instruction))


def _may_be_half(uses: Sequence[_Use], device: DeviceInfo) -> bool:
    """Its writers' shaders must have a build with HALVES."""

    def on_matrices(use: _Use) -> bool:
        op = use.instruction.op
        if isinstance(op, Attention | AttentionGrad):
            return len(use.view.shape) == 3 and bool(half_tiles(use.instruction.views, device))
        return _is_tiled(use.instruction) and (use.place < 2 or use.writes)

    def allows(use: _Use) -> bool:
        op = use.instruction.op
        if use.writes:
            is_scaled = isinstance(op, Normalize) and use.place == len(use.instruction.inputs) + 2
            takes_half = isinstance(op, Map | Rotate | CrossEntropyGrad) or is_scaled or on_matrices(use)
            return takes_half and use.view.dtype == "float32" and not use.instruction.accumulate
        # A bias's gradient is summed from what its matrix's gradient is.
        return on_matrices(use) or (isinstance(op, MapSum) and op.fused == COPY and op.reduce.first == 0)

    return all(map(allows, uses)) and any(on_matrices(use) for use in uses if not use.writes)


def _as_it_lies(view: View) -> View:
    return view.transposed(0, 1) if len(view.shape) == 2 and view.strides[1] != 1 else view


def _with_half_copies(instructions: Sequence[Instruction], device: DeviceInfo) -> Iterator[Instruction]:
    """A matmul reads each factor again for every tile along the other, and the cache's speed is then its limit."""
    changed = {view.block for one in instructions for view in one.outputs or one.inputs}
    lines: defaultdict[View, int] = defaultdict(int)  # of all that each factor is multiplied by
    for one in instructions:
        if _is_tiled(one):
            (a, b), (*rows, columns) = map(_as_it_lies, one.inputs[:2]), one.outputs[0].shape
            lines[a] += columns
            lines[b] += math.prod(rows)
    wanted = [
        view
        for view, count in lines.items()
        if count >= tuning.HALF_COPY_LINES and count * math.prod(view.shape) >= tuning.HALF_COPY_PRODUCTS
        if view.dtype == "float32" and not is_half(view) and view.shape[-1] % OCTET == 0 and view.lies(Layout.ROWS)
    ]
    # The copies of weights are all made at once, and kept, if there is memory to spare.
    weights = [view for view in wanted if view.block.variable and view.block not in changed]
    weight_bytes = HALF_BYTES * sum(math.prod(view.shape) for view in weights)
    has_room = weight_bytes <= tuning.HALF_COPY_SHARE * device.memory_bytes
    others = {view for view in wanted if not view.block.variable}
    copies: dict[View, View] = {}

    def copy(view: View, origin: Origin | None = None) -> Instruction:
        block = Block(math.prod(view.shape), item_bytes=HALF_BYTES)
        copies[view] = replace(view, block=block, strides=dense_strides(view.shape), offset=0)
        return Instruction(Map(COPY), (view,), (copies[view],), origin=origin)

    def copied(view: View) -> View:
        if not (found := copies.get(_as_it_lies(view))):
            return view
        return found if _as_it_lies(view) is view else found.transposed(0, 1)

    yield from (copy(view) for view in weights if has_room)
    for one in instructions:
        if _is_tiled(one):
            for view in map(_as_it_lies, one.inputs[:2]):
                if view in others and view not in copies:
                    yield copy(view, one.origin)
            one = replace(one, inputs=(*map(copied, one.inputs[:2]), *one.inputs[2:]))
        yield one
        written = {view.block for view in one.outputs}
        for view in [view for view in copies if view.block in written]:
            del copies[view]
