"""Matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.kernels.recipes import add_parts
from uzaleat.backends.vulkan.launch import Launch, Length, Setting, ceil_div, in_quads, length_of, scratch
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.ops.matmul import Contract, Matmul
from uzaleat.graph.plan import ITEM_BYTES, Instruction, View


class Kernel(NamedTuple):
    shader: str
    rows: int  # of a workgroup's tile
    columns: int
    slice: int
    threads: int
    constants: Sequence[int]
    more_reads: Sequence[View] = ()
    cuts_depth: bool = True


class Factor(NamedTuple):
    """A matrix as lines that run along the depth."""

    view: View
    strides: tuple[int, ...]  # between lines, and along one
    along_depth: bool  # which way its neighbours in memory lie
    in_quads: bool


def axis_names(view: View, leading: str, last: str) -> str:
    return (leading + "-" * len(view.shape))[: len(view.shape) - 1] + last


def _row_stride(view: View) -> int:
    """Of a view whose leading axes count as one."""
    return min((stride for length, stride in zip(view.shape[:-1], view.strides, strict=False) if length > 1), default=0)


def factor(view: View, depth_first: bool) -> Factor:
    strides = _row_stride(view), view.strides[-1]
    by_rows = view.strides[-1] == 1 or len(view.shape) != 2
    return Factor(view, strides[::-1] if depth_first else strides, by_rows != depth_first, in_quads(view, -by_rows))


def matmul(op: Matmul, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    x, _, y = instruction.views
    names = [axis_names(x, "m", "k"), "kn", axis_names(y, "m", "n")]
    for (x, w, y), starts in windows(setting, instruction.views, names, {"k": tuning.LONGEST_DEPTH}):
        lengths = length_of(x, -1), length_of(w)
        a, kernel = factor(x, False), None
        if (rows := lengths[0].most) <= tuning.FEW_ROWS and a.along_depth and x.axis:
            constants = [rows, tuning.FEW_COLUMNS, tuning.FEW_AHEAD]
            kernel = Kernel("matmul_few", rows, tuning.FEW_COLUMNS, 4, tuning.THREADS, constants, cuts_depth=False)
        yield from product(a, factor(w, True), y, *lengths, starts["k"] > 0, setting, kernel)


def contract(op: Contract, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    a, b, _ = instruction.views
    names = [axis_names(a, "k", "m"), axis_names(b, "k", "n"), "mn"]
    longest = max(1, tuning.LONGEST_DEPTH // length_of(a, -1).factor)
    for (a, b, c), starts in windows(setting, instruction.views, names, {"k": longest}):
        accumulate = instruction.accumulate or starts["k"] > 0
        yield from product(factor(a, True), factor(b, True), c, length_of(c), length_of(a, -1), accumulate, setting)


def _kernel(rows: int, columns: int, depth: int, setting: Setting) -> Kernel:
    device = setting.device
    if setting.half:
        assert device.cooperative_matrix
        (m, n, k), half = device.cooperative_matrix, tuning.HALF_TILE
        threads = half.subgroups_down * half.subgroups_across * device.subgroup_size
        sizes = half.subgroups_down * half.down * m, half.subgroups_across * half.across * n
        return Kernel("matmul_half", *sizes, half.slice, threads, [m, n, k, *half])
    tile = choose_tile(rows, columns, depth, device)
    return Kernel("matmul", tile.rows, tile.columns, tile.slice, tile.threads, tile)


def choose_tile(rows: int, columns: int, depth: int, device: DeviceInfo) -> tuning.Tile:
    def suits(tile: tuning.Tile) -> bool:
        groups = round(rows / tile.rows) * round(columns / tile.columns) * ceil_div(depth, 4 * tuning.SHORTEST_PART)
        fits = tile.threads <= device.workgroup_threads and tile.shared_bytes <= device.shared_bytes
        return fits and groups >= tuning.busy_groups(device)

    return next(filter(suits, tuning.TILES), tuning.SMALL_TILE)


def product(
    a: Factor,
    b: Factor,
    c: View,
    rows: Length,
    depth: Length,
    accumulate: bool,
    setting: Setting,
    kernel: Kernel | None = None,
) -> Iterator[Launch]:
    columns = c.shape[-1]
    kernel = kernel or _kernel(rows.most, columns, depth.most, setting)
    tiles = ceil_div(rows.most, kernel.rows) * ceil_div(columns, kernel.columns)
    # A weight's gradient has a small result and a long depth, which is then cut up to give the device enough to do.
    room = setting.device.binding_bytes // (2 * ITEM_BYTES * rows.most * columns) if kernel.cuts_depth else 1
    parts = max(1, min(tuning.busy_groups(setting.device) // tiles, depth.most // tuning.SHORTEST_PART, room))
    part_length = ceil_div(depth.most, parts * kernel.slice) * kernel.slice

    def launch(c: View, part_stride: int, accumulate: bool) -> Launch:
        sizes = [columns, _row_stride(c), part_length, part_stride, parts, accumulate]
        return Launch(
            kernel.shader,
            [a.view, b.view, *kernel.more_reads],
            [c],
            [rows, depth, a.strides + b.strides, *sizes],
            tiles * parts,
            [a.along_depth, b.along_depth, a.in_quads, b.in_quads, in_quads(c), *kernel.constants],
            kernel.threads,
            operations=2 * rows.most * columns * depth.most,
        )

    if parts == 1:
        yield launch(c, 0, accumulate)
    else:
        partial = scratch(parts, *c.shape)
        one_part = replace(partial, shape=c.shape, strides=partial.strides[1:])
        yield replace(launch(one_part, partial.strides[0], False), writes=[partial])
        yield from add_parts(partial, c, accumulate, setting)
