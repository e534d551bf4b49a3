"""`--precision int8`: the last stage of a plan, in which products with frozen matrices become products of integers."""

import math
from dataclasses import dataclass, replace

from uzaleat.graph.ops.quantized import Quantize, QuantizedMatmul
from uzaleat.graph.plan import Block, Instruction, Plan, View, dense_strides
from uzaleat.graph.shapes import DType

FEW_ROWS = 16  # go at the speed of memory, as in decoding, and would not repay rounding the matrix


@dataclass(frozen=True)
class Int8Matmul(QuantizedMatmul):
    """It rounds the matrix to 8 bits too, so it serves any format, and both directions. The reference does not."""

    rounds: bool = True


def _rounding(x: View, reader: Instruction) -> Instruction:
    def output(width: int, dtype: DType) -> View:
        shape = (*x.shape[:-1], width)
        return View(Block(math.prod(shape)), shape, dense_strides(shape), dtype, x.axis, start=x.start)

    outputs = tuple(map(output, Quantize.widths(x.shape[-1]), Quantize.dtypes))
    return Instruction(Quantize(), (x,), outputs, origin=reader.origin)


def use_int8(plan: Plan) -> None:
    """Products that read the same activations, as those of queries, keys and values do, share one rounding."""
    instructions: list[Instruction] = []
    roundings: dict[Block, Instruction] = {}
    for one in plan.instructions:
        if (
            isinstance(op := one.op, QuantizedMatmul)
            and not op.rounds
            and math.prod(one.inputs[0].shape[:-1]) > FEW_ROWS
        ):
            x, *parts = one.inputs
            if x.block not in roundings or roundings[x.block].inputs != (x,):
                roundings[x.block] = _rounding(x, one)
                instructions.append(roundings[x.block])
            inputs = (*roundings[x.block].outputs, *parts)
            one = replace(one, op=Int8Matmul(op.layout, transposed=op.transposed), inputs=inputs)
        instructions.append(one)
        for view in one.outputs or one.inputs:  # an effect changes its inputs
            roundings.pop(view.block, None)
    plan.instructions = instructions
