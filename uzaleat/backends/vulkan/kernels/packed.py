"""Products with, and rows of, a matrix that is held in fewer bits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.kernels.matmul import (
    Factor,
    Kernel,
    axis_names,
    choose_tile,
    factor,
    product,
    tiled_kernel,
)
from uzaleat.backends.vulkan.launch import (
    FAULT,
    OCTET,
    Arguments,
    Launch,
    Length,
    Setting,
    ceil_div,
    groups_for,
    length_of,
)
from uzaleat.backends.vulkan.memory import ALIGNMENT
from uzaleat.backends.vulkan.windows import MAX_BYTES, windows
from uzaleat.graph.formats import BLOCK
from uzaleat.graph.ops.quantized import Quantize, QuantizedGather, QuantizedMatmul
from uzaleat.graph.plan import ITEM_BYTES, Instruction, View
from uzaleat.graph.quantization import PANEL


def quantize(op: Quantize, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for (x, *results), _ in windows(setting, instruction.views, [axis_names(instruction.inputs[0], "m", "-")] * 4):
        arguments: Arguments = [length_of(x, -1), x.shape[-1]]
        yield Launch("quantize", [x], results, arguments, groups_for(math.prod(results[0].shape)))


def _cut(view: View, axis: int, span: range, unit: int) -> View:
    """The entries of an axis that hold `span`, if each holds `unit` of it."""
    axis %= len(view.shape)
    return view.sliced(axis, span.start // unit, min(ceil_div(span.stop, unit), view.shape[axis]))


def _spans(length: int, longest: int) -> list[range]:
    return [range(start, min(start + longest, length)) for start in range(0, length, longest)]


def suits_matrices(instruction: Instruction) -> bool:
    """Whether it is a product in bf16 that under half takes the kernel of any other matmul of so many tokens."""
    op = instruction.op
    is_bf16 = isinstance(op, QuantizedMatmul) and op.layout.form == "bf16" and op.layout.columns % OCTET == 0
    return is_bf16 and length_of(instruction.outputs[0], -1).most > tuning.FEW_ROWS


def packed_matmul(op: QuantizedMatmul, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    """`windows` cuts the tokens. It cannot cut the matrix, whose parts count its rows and columns in other units."""
    (y,), layout = instruction.outputs, op.layout
    parts, per_word = instruction.inputs[-len(layout.panel_parts) :], 4 if layout.form == "int8" else 2
    activations = list(zip(instruction.inputs, [4, BLOCK] if op.rounds else [1], strict=False))
    panels = (min(setting.device.binding_bytes, MAX_BYTES) - ALIGNMENT) // (ITEM_BYTES * parts[0].strides[0])
    most_rows = max(panels, 1) * PANEL
    multiply = _half_product if setting.half and suits_matrices(instruction) else _product
    for rows in _spans(layout.rows, min(most_rows, tuning.LONGEST_DEPTH) if op.transposed else most_rows):
        for columns in _spans(layout.columns, tuning.LONGEST_DEPTH):
            depth, made = (rows, columns) if op.transposed else (columns, rows)
            units = zip(parts, [per_word, BLOCK], strict=False)
            matrix = [_cut(_cut(part, 0, rows, PANEL), 1, columns, unit) for part, unit in units]
            by_token = [*(_cut(x, -1, depth, unit) for x, unit in activations), _cut(y, -1, made, 1)]
            names = [axis_names(y, "m", "-")] * len(by_token) + [""] * len(matrix)
            for views, _ in windows(setting, [*by_token, *matrix], names):
                yield from multiply(op, views[: len(by_token)], matrix, depth, setting)


def _half_product(
    op: QuantizedMatmul, by_token: Sequence[View], matrix: Sequence[View], depth: range, setting: Setting
) -> Iterator[Launch]:
    (x, y), (codes,) = by_token, matrix
    tokens = length_of(y, -1)
    kernel = tiled_kernel((tokens.most, y.shape[-1], len(depth)), setting)
    kernel = kernel._replace(constants=[*kernel.constants, True])
    a = factor(x, False)._replace(along_depth=True)
    b = Factor(codes, (codes.strides[0], 0), not op.transposed, in_quads=False, in_octets=True)
    yield from product(a, b, y, tokens, Length(None, 0, len(depth), 1), depth.start > 0, setting, kernel)


def _product(
    op: QuantizedMatmul, by_token: Sequence[View], matrix: Sequence[View], depth: range, setting: Setting
) -> Iterator[Launch]:
    """A form that has no scales or no steps binds something else in their place."""
    x, steps, y, codes, scales = by_token[0], by_token[-2], by_token[-1], matrix[0], matrix[-1]
    tokens, device = length_of(y, -1), setting.device
    # Its stream has shared memory of its own, and its rounded tile has twice the sums.
    device = replace(device, shared_bytes=device.shared_bytes - tuning.STREAM_SHARED_BYTES)
    device = replace(device, workgroup_threads=tuning.THREADS) if op.rounds else device
    tile = choose_tile(tokens.most, y.shape[-1], len(depth) if op.transposed else 1, device)
    constants = [*tile, op.layout.form == "int8", op.rounds, tuning.STREAMED_TOKENS, tuning.FEW_ROWS]
    kernel = Kernel("packed_matmul", *tile[:3], tile.threads, constants, [scales, steps], op.transposed)
    a = factor(x, False)._replace(along_depth=True)
    b = Factor(codes, (codes.strides[0], scales.strides[0]), not op.transposed, False)
    for launch in product(a, b, y, tokens, Length(None, 0, len(depth), 1), depth.start > 0, setting, kernel):
        yield launch if op.transposed else replace(launch, groups=max(launch.groups, codes.shape[0]))


def packed_gather(op: QuantizedGather, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    (ids, *parts), layout = instruction.inputs, op.layout
    by_id = "i" if ids.shape else ""
    views = [ids, parts[0], parts[-1], *instruction.outputs]
    for (ids, codes, scales, rows), starts in windows(setting, views, [by_id, "t", "t", by_id]):
        arguments: Arguments = [
            *(length_of(ids, None), layout.form == "int8", layout.rows, layout.columns),
            *(starts["t"] * PANEL, codes.shape[0] * PANEL, codes.strides[0], scales.strides[0], setting.number),
        ]
        yield Launch("packed_gather", [ids, codes, scales], [rows, FAULT], arguments, groups_for(math.prod(rows.shape)))
