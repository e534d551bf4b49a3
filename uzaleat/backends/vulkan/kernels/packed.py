"""Products with, and rows of, a matrix that is held in fewer bits."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.folding import RoundingMatmul, operands_of
from uzaleat.backends.vulkan.kernels.matmul import Factor, Kernel, axis_names, choose_tile, factor, product
from uzaleat.backends.vulkan.launch import (
    FAULT,
    HALF_BYTES,
    Arguments,
    Launch,
    Length,
    Setting,
    ceil_div,
    groups_for,
    in_quads,
    length_of,
    power_of_two,
    scratch,
)
from uzaleat.backends.vulkan.memory import ALIGNMENT
from uzaleat.backends.vulkan.windows import MAX_BYTES, windows
from uzaleat.graph.formats import BLOCK, FORMATS, Form
from uzaleat.graph.int8 import Int8Matmul
from uzaleat.graph.ops.quantized import Quantize, QuantizedGather, QuantizedMatmul
from uzaleat.graph.plan import ITEM_BYTES, Instruction, View
from uzaleat.graph.quantization import PANEL

FORMAT_CONSTANTS = 16  # the number of the first specialization constant that describes a format
STRIP = 32  # columns that a thread unpacks at once


def quantize(op: Quantize, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for (x, *results), _ in windows(setting, instruction.views, [axis_names(instruction.inputs[0], "m", "-")] * 4):
        arguments: Arguments = [length_of(x, -1), x.shape[-1], factor(x, False).strides[0]]
        yield Launch("quantize", [x], results, arguments, groups_for(math.prod(results[0].shape)))


@functools.cache
def _format_constants(form: Form) -> list[int]:
    """As unpacking.glsl has them."""
    format = FORMATS[form]
    zero = -min(format.table) if format.table else format.zero
    table = np.array([level + zero for level in format.table] or [0] * 16, np.uint8).view(np.int32).tolist()
    fields = (format.fields.get(name) for name in ("minima", "factors", "minimum_factors"))
    return [
        *(format.planes[0], sum(format.planes[1:]), zero, format.group, format.block),
        *(format.scale_bits, format.scale_words, format.factor_bits, format.factor_zero),
        *(field.first_bit if field else 0 for field in fields),
        *(form == "bf16", *table),
    ]


def _with_format(launch: Launch, form: Form) -> Launch:
    own = [*launch.constants, *[0] * FORMAT_CONSTANTS][: FORMAT_CONSTANTS - 1]
    return replace(launch, constants=[*own, *_format_constants(form)])


def _cut(view: View, axis: int, span: range, unit: int, entries: int = 1) -> View:
    """The part of an axis that holds `span`, if so many `entries` hold each `unit` of it."""
    axis %= len(view.shape)
    stop = min(ceil_div(span.stop, unit) * entries, view.shape[axis])
    return view.sliced(axis, span.start // unit * entries, stop)


def _spans(length: int, longest: int, unit: int) -> list[range]:
    """Each begins at a multiple of `unit`."""
    longest = max(longest // unit, 1) * unit
    return [range(start, min(start + longest, length)) for start in range(0, length, longest)]


def suits_matrices(instruction: Instruction) -> bool:
    """Whether it is a quantized product that can take the tiles of any other matmul of so many tokens."""
    op = instruction.op
    is_unrounded = type(op) is QuantizedMatmul and not op.rounds
    return is_unrounded and length_of(instruction.outputs[0], -1).most > tuning.FEW_ROWS


def _unpacked_bytes(op: QuantizedMatmul, instruction: Instruction, setting: Setting) -> int:
    """Of a weight, if the matrix is first unpacked for the plain matmul. If the product reads it as it is, 0."""
    if isinstance(op, Int8Matmul):
        return 1
    if not suits_matrices(instruction):
        return 0
    if setting.half and tuning.has_matrices(setting.device):
        return HALF_BYTES
    is_many = length_of(instruction.outputs[0], -1).most >= tuning.UNPACKED_TOKENS
    return ITEM_BYTES if is_many and (setting.half or not op.layout.format.is_float) else 0


def _most_rows(op: QuantizedMatmul, codes: View, unpacked_bytes: int, device: DeviceInfo) -> int:
    """That one launch takes."""
    limits = [(min(device.binding_bytes, MAX_BYTES) - ALIGNMENT) // (ITEM_BYTES * codes.strides[0]) * PANEL]
    if op.transposed:
        limits.append(tuning.LONGEST_DEPTH)
    if unpacked_bytes:
        weights = tuning.UNPACKED_WEIGHTS * tuning.BREADTH[device.kind], tuning.scratch_bytes(device) // unpacked_bytes
        rows = min(weights) // min(op.layout.columns, tuning.LONGEST_DEPTH)
        limits.append(rows // tuning.LARGE_TILE_ROWS * tuning.LARGE_TILE_ROWS or rows)  # in whole tiles
    return min(limits)


def packed_matmul(op: QuantizedMatmul, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    """`windows` cuts the tokens. It cannot cut the matrix, whose parts count its rows and columns in other units."""
    (y,), layout, format = instruction.outputs, op.layout, op.layout.format
    activations, parts, addends = operands_of(op, instruction.inputs)
    units = [(BLOCK, BLOCK // 4), (BLOCK, 1)] if op.rounds else [(1, 1)]
    unpacked_bytes, in_int8 = _unpacked_bytes(op, instruction, setting), isinstance(op, Int8Matmul)
    most_rows = _most_rows(op, parts[0], unpacked_bytes, setting.device)
    for rows in _spans(layout.rows, most_rows, BLOCK if in_int8 else PANEL):
        for columns in _spans(layout.columns, tuning.LONGEST_DEPTH, max(format.block, BLOCK)):
            depth, made = (rows, columns) if op.transposed else (columns, rows)
            words = zip(parts, [format.code_words, format.scale_words], strict=False)
            matrix = [_cut(_cut(part, 0, rows, PANEL), 1, columns, format.block, count) for part, count in words]
            by_token = [_cut(x, -1, depth, *unit) for x, unit in zip(activations, units, strict=False)]
            by_token += [_cut(view, -1, made, 1) for view in (*addends, y)]
            for views, _ in windows(setting, by_token, [axis_names(y, "m", "-")] * len(by_token)):
                if in_int8:  # scratch is filled for each window, since it does not outlast the next few
                    yield from _in_int8(op, views, matrix, rows, columns, setting)
                elif unpacked_bytes:
                    yield (unpacking := _unpacking(layout.form, matrix, len(rows), len(columns), unpacked_bytes))
                    yield from _product(op, views, unpacking.writes, True, depth, setting)
                else:
                    yield from _product(op, views, matrix, False, depth, setting)


def _unpacking(form: Form, matrix: Sequence[View], rows: int, columns: int, item_bytes: int) -> Launch:
    """Here and below, something else is bound in place of scales that a form lacks, or steps that a product does."""
    codes, scales = matrix[0], matrix[-1]
    weights = scratch(columns, ceil_div(rows, PANEL) * PANEL, item_bytes=item_bytes)
    arguments = [rows, columns, codes.strides[0], scales.strides[0]]
    groups = groups_for(ceil_div(columns, STRIP) * weights.shape[1])
    return _with_format(Launch("packed_unpack", [codes, scales], [weights], arguments, groups), form)


def _in_int8(
    op: QuantizedMatmul, views: Sequence[View], matrix: Sequence[View], rows: range, columns: range, setting: Setting
) -> Iterator[Launch]:
    (x, x_steps, *addends, y), codes, scales = views, matrix[0], matrix[-1]
    depth, lines = (rows, len(columns)) if op.transposed else (columns, len(rows))
    words, steps = (scratch(ceil_div(len(depth), BLOCK), lines, count) for count in (BLOCK // 4, 1))
    arguments = [len(rows), len(columns), codes.strides[0], scales.strides[0]]
    squares = ceil_div(len(rows), BLOCK) * ceil_div(len(columns), BLOCK)
    rounding = Launch("packed_round", [codes, scales], [words, steps], arguments, squares, [op.transposed])
    yield _with_format(rounding, op.layout.form)
    tile = tuning.sizes_for(setting.device).int8_tile
    kernel = Kernel("int8_matmul", tile.rows, tile.columns, BLOCK, tile.threads, tile, [x_steps, steps])
    a = Factor(x, (factor(x, False).strides[0], factor(x_steps, False).strides[0]), True, True)
    lengths = length_of(y, -1), Length(None, 0, len(depth), 1)
    yield from product(a, Factor(words, (0, lines), True, True), y, *lengths, depth.start > 0, setting, kernel, addends)


def _kernel(op: QuantizedMatmul, y: View, depth: int, device: DeviceInfo) -> Kernel:
    """One that unpacks as it goes."""
    tokens, rounds_itself = length_of(y, -1).most, isinstance(op, RoundingMatmul)
    if rounds_itself or (tokens <= (tuning.FEW_ROUNDED_ROWS if op.rounds else tuning.FEW_ROWS) and not op.transposed):
        tokens = min(power_of_two(tokens), tuning.STREAMED_TOKENS)
        threads = tuning.stream_threads(device, tokens, ceil_div(y.shape[-1], PANEL), depth)
        return Kernel("packed_few", tokens, PANEL, BLOCK, threads, [tokens, op.rounds, rounds_itself], cuts_depth=False)
    sizes = tuning.sizes_for(device)
    tile = choose_tile(tokens, y.shape[-1], 1 if op.rounds else depth, device, [sizes.rounded_tile] * op.rounds)
    return Kernel("packed_matmul", *tile[:3], tile.threads, [*tile, op.rounds], cuts_depth=not op.rounds)


def _product(
    op: QuantizedMatmul, views: Sequence[View], matrix: Sequence[View], unpacked: bool, depth: range, setting: Setting
) -> Iterator[Launch]:
    x, steps, (*addends, y) = views[0], views[op.rounds], views[1 + op.rounds :]
    if unpacked:
        b, kernel = factor(matrix[0], not op.transposed), None
    else:
        codes, scales = matrix[0], matrix[-1]
        b = Factor(codes, (codes.strides[0], scales.strides[0]), not op.transposed, all(map(in_quads, matrix)))
        kernel = _kernel(op, y, len(depth), setting.device)._replace(more_reads=[scales, steps])
    a, lengths = factor(x, False)._replace(along_depth=True), (length_of(y, -1), Length(None, 0, len(depth), 1))
    for launch in product(a, b, y, *lengths, depth.start > 0, setting, kernel, addends):
        yield _with_format(launch, op.layout.form) if kernel and launch.shader == kernel.shader else launch


def packed_gather(op: QuantizedGather, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    (ids, *parts), layout = instruction.inputs, op.layout
    by_id = "i" if ids.shape else ""
    views = [ids, parts[0], parts[-1], *instruction.outputs]
    for (ids, codes, scales, rows), starts in windows(setting, views, [by_id, "t", "t", by_id]):
        arguments: Arguments = [
            *(length_of(ids, None), layout.rows, layout.columns),
            *(starts["t"] * PANEL, codes.shape[0] * PANEL, codes.strides[0], scales.strides[0], setting.number),
        ]
        groups = groups_for(math.prod(rows.shape))
        yield _with_format(Launch("packed_gather", [ids, codes, scales], [rows, FAULT], arguments, groups), layout.form)
