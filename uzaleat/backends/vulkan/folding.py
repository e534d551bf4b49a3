"""Folds an elementwise program into the matmul or the norm beside it, which saves a launch and a pass over memory.

The kernel's instruction takes the program's operands after its own:

    Matmul               x, w, up to two addends             y
    Normalize            x, a gain, perhaps a bias           y, factors, y * gain + bias
    FoldedNormalizeGrad  grad, y, factors, gain, an addend   the result; either of the last two may be absent
    QuantizedMatmul      its own, up to two addends          y

And for a few tokens, a `Quantize` goes into the products that read it, as `RoundingMatmul`.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from uzaleat.backends.vulkan.launch import length_of
from uzaleat.backends.vulkan.tuning import FEW_ROWS
from uzaleat.graph.fusion import Map
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.norms import Normalize, NormalizeGrad
from uzaleat.graph.ops.quantized import Quantize, QuantizedMatmul
from uzaleat.graph.plan import Block, Instruction, Plan, View
from uzaleat.graph.tensor import Array, Layout, Op

MAX_ADDENDS = 2  # as product.glsl has them

Operand = TypeVar("Operand")


@dataclass(frozen=True)
class FoldedNormalizeGrad(NormalizeGrad):
    has_gain: bool = False

    overwrites = ()  # so that it can run beside the sums that make the gain's gradient


@dataclass(frozen=True)
class RoundingMatmul(QuantizedMatmul):
    """It takes its activations as they are, and rounds them itself."""


def operands_of(op: QuantizedMatmul, inputs: Sequence[Operand]) -> list[Sequence[Operand]]:
    """Those that are its activations, its matrix's parts, and its addends."""
    first = 3 if op.rounds else 1
    end = first + len(op.layout.panel_parts)
    return [inputs[:first], inputs[first:end], inputs[end:]]


def folded_reference(op: Op, inputs: Sequence[Array]) -> Array | tuple[Array, ...]:
    """`op.reference`, on the operands that its instruction may have gained."""
    match op, inputs:
        case Matmul(), [x, w, *addends]:
            return np.asarray(sum(addends, op.reference(x, w)))
        case RoundingMatmul(layout=layout), [x, *rest]:
            return folded_reference(QuantizedMatmul(layout, rounds=True), [*Quantize().reference(x), *rest])
        case QuantizedMatmul() as product, _:
            activations, parts, more = operands_of(product, inputs)
            return np.asarray(sum(more, product.reference(*activations, *parts)))
        case Normalize(), [x, gain, *bias]:
            y, factors = op.reference(x)
            return y, factors, sum(bias, y * gain)
        case FoldedNormalizeGrad(has_gain=has_gain), [grad, y, factors, *rest]:
            return np.asarray(sum(rest[has_gain:], op.reference(grad * rest[0] if has_gain else grad, y, factors)))
    results: Array | tuple[Array, ...] = op.reference(*inputs)
    return results


def _operands(one: Instruction, *formulas: str) -> list[View]:
    """Of a program on matrices that takes in one more operand with each of these formulas. Else none."""
    if not isinstance(one.op, Map) or one.op.fused.numbers or len(one.inputs) != len(formulas) + 1:
        return []
    steps, count = one.op.fused.steps, len(one.inputs)
    order = [source for step in steps for source in step.sources if source < count]
    chained = all(count + i in step.sources for i, step in enumerate(steps[1:]))
    plain = all(len(view.shape) == 2 and view.strides[1] == 1 and view.dtype == "float32" for view in one.views)
    if tuple(step.formula for step in steps) != formulas or not (chained and plain and len(set(order)) == len(order)):
        return []
    return [one.inputs[source] for source in order] if one.outputs[0].lies(Layout.DENSE) else []


def _scaled(one: Instruction) -> list[View]:
    """The matrix, the gain and perhaps the bias of a program that only applies those to each row."""
    operands = _operands(one, "multiply") or _operands(one, "multiply", "add")
    operands[:2] = sorted(operands[:2], key=lambda view: view.block.variable is not None)
    by_row = all(view.block.variable and (view.shape[0] == 1 or not view.strides[0]) for view in operands[1:])
    return operands if by_row else []


class _Folding:
    def __init__(self, plan: Plan) -> None:
        self.instructions = dict(enumerate(plan.instructions))
        self.reads = Counter(view.block for one in plan.instructions for view in one.inputs)
        self.writers: defaultdict[Block, list[int]] = defaultdict(list)
        for index, one in self.instructions.items():
            for view in one.outputs or one.inputs:  # an effect changes its inputs
                self.writers[view.block].append(index)

    def maker(self, view: View, reader: int, alone: bool = True) -> int | None:
        """The instruction whose first result is `view`, if it could as well run where `reader` does.

        With `alone`, nothing else may need that result.
        """
        block = view.block
        if len(self.writers[block]) != 1 or block.variable or (alone and (block.pinned or self.reads[block] > 1)):
            return None
        (index,) = self.writers[block]
        one = self.instructions[index]
        stable = not any(index < writer < reader for x in one.inputs for writer in self.writers[x.block])
        # A program's views have a stride of 0 along an axis of length 1.
        made, wanted = (x.broadcast(x.shape, x.axis) for x in ((one.outputs or one.inputs)[0], view))
        return index if stable and made == wanted and not one.accumulate else None

    def merge(self, dropped: int, kept: int, merged: Instruction) -> None:
        """Two instructions become one, which runs in the place of `kept`."""
        for view in self.instructions.pop(dropped).outputs:
            self.writers[view.block] = [kept if index == dropped else index for index in self.writers[view.block]]
        self.instructions[kept] = merged

    def fold_sum(self, index: int, one: Instruction) -> None:
        """The kernel that makes one term moves to the sum's place, and adds the others."""
        terms = _operands(one, "add") or _operands(one, "add", "add")
        makers = {maker: term for term in terms if (maker := self.maker(term, index)) is not None}
        for maker in sorted(makers, reverse=True):
            kernel, addends = self.instructions[maker], [term for term in terms if term is not makers[maker]]
            op, room = kernel.op, 0
            if isinstance(op, Matmul):
                room = 2 + MAX_ADDENDS - len(kernel.inputs)
            elif isinstance(op, QuantizedMatmul):
                room = MAX_ADDENDS - len(operands_of(op, kernel.inputs)[2])
            elif isinstance(op, NormalizeGrad):
                op = op if isinstance(op, FoldedNormalizeGrad) else FoldedNormalizeGrad(op.center)
                room = 4 + op.has_gain - len(kernel.inputs)
            inputs = (*kernel.inputs, *addends)
            if len(addends) <= room and all(view.block is not one.outputs[0].block for view in inputs):
                self.merge(maker, index, replace(kernel, op=op, inputs=inputs, outputs=one.outputs))
                return

    def fold_rounding(self, index: int, one: Instruction, op: QuantizedMatmul) -> None:
        """Each of its workgroups then rounds the activations again, which costs less than a launch."""
        (codes, *_), parts, _ = operands_of(op, one.inputs)
        if length_of(codes, -1).most > FEW_ROWS or (maker := self.maker(codes, index, alone=False)) is None:
            return
        rounding = self.instructions[maker]
        if isinstance(rounding.op, Quantize) and not any(view.block.pinned for view in rounding.outputs):
            folded = replace(one, op=RoundingMatmul(op.layout), inputs=(*rounding.inputs, *parts))
            self.reads.subtract(view.block for view in one.inputs)
            self.reads.update(view.block for view in folded.inputs)
            self.instructions[index] = folded
            if not any(self.reads[view.block] for view in rounding.outputs):
                del self.instructions[maker]

    def fold_gain(self, index: int, one: Instruction) -> None:
        """The norm stays where it is, since others read its own result."""
        if not (operands := _scaled(one)) or (maker := self.maker(operands[0], index, alone=False)) is None:
            return
        kernel, weights, (result,) = self.instructions[maker], operands[1:], one.outputs
        is_fresh = not result.block.variable and self.writers[result.block] == [index]
        settled = not any(self.writers[view.block] for view in weights)
        if isinstance(kernel.op, Normalize) and len(kernel.inputs) == 1 and is_fresh and settled:
            merged = replace(kernel, inputs=(*kernel.inputs, *weights), outputs=(*kernel.outputs, result))
            self.merge(index, maker, merged)

    def fold_gain_of_gradient(self, index: int, one: Instruction, op: NormalizeGrad) -> None:
        maker = self.maker(one.inputs[0], index)
        if maker is not None and len(operands := _scaled(self.instructions[maker])) == 2:
            inputs = (operands[0], *one.inputs[1:], operands[1])
            self.merge(maker, index, replace(one, op=FoldedNormalizeGrad(op.center, True), inputs=inputs))


def fold(plan: Plan) -> None:
    folding = _Folding(plan)
    for index, one in enumerate(plan.instructions):
        if isinstance(one.op, NormalizeGrad):
            folding.fold_gain_of_gradient(index, one, one.op)
        elif isinstance(one.op, QuantizedMatmul) and one.op.rounds:
            folding.fold_rounding(index, one, one.op)
        elif isinstance(one.op, Map):
            folding.fold_sum(index, one)
            folding.fold_gain(index, one)
    plan.instructions = list(folding.instructions.values())
