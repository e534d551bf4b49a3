"""Matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.folding import MAX_ADDENDS
from uzaleat.backends.vulkan.kernels.fused_programs import add_parts
from uzaleat.backends.vulkan.launch import (
    OCTET,
    Launch,
    Length,
    Setting,
    ceil_div,
    in_quads,
    is_half,
    length_of,
    scratch,
    with_padding,
)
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
    on_matrices: bool = False
    cut_as: "Kernel | None" = None  # the one whose parts it takes, and so whose order of sums


class Factor(NamedTuple):
    """A matrix as lines that run along the depth."""

    view: View
    strides: tuple[int, ...]  # between lines, and along one
    along_depth: bool  # which way its neighbours in memory lie
    in_quads: bool
    in_octets: bool = False  # of fp16


def axis_names(view: View, leading: str, last: str) -> str:
    return (leading + "-" * len(view.shape))[: len(view.shape) - 1] + last


def _row_stride(view: View) -> int:
    """Of a view whose leading axes count as one."""
    return min((stride for length, stride in zip(view.shape[:-1], view.strides, strict=False) if length > 1), default=0)


def factor(view: View, depth_first: bool) -> Factor:
    strides = _row_stride(view), view.strides[-1]
    by_rows = view.strides[-1] == 1 or len(view.shape) != 2
    view = with_padding(view)
    vectors = in_quads(view, -by_rows), is_half(view) and in_quads(view, -by_rows, OCTET)
    return Factor(view, strides[::-1] if depth_first else strides, by_rows != depth_first, *vectors)


def streams(instruction: Instruction) -> bool:
    """Whether it is a matmul of so few tokens that it takes no tiles, and is in fp32 whatever the precision."""
    x = instruction.inputs[0]
    few = x.axis is not None and length_of(x, -1).most <= tuning.FEW_ROWS
    return isinstance(instruction.op, Matmul) and few and factor(x, False).along_depth


def matmul(op: Matmul, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    x, _, *results = instruction.views
    names = [axis_names(x, "m", "k"), "kn", *(axis_names(view, "m", "n") for view in results)]
    for (x, w, *addends, y), starts in windows(setting, instruction.views, names, {"k": tuning.LONGEST_DEPTH}):
        lengths = length_of(x, -1), length_of(w)
        a, kernel = factor(x, False), None
        if streams(instruction):
            rows = lengths[0].most
            constants = [rows, tuning.FEW_COLUMNS, tuning.FEW_AHEAD]
            threads = tuning.decoding_threads(setting.device)
            kernel = Kernel("matmul_few", rows, tuning.FEW_COLUMNS, 4, threads, constants, cuts_depth=False)
        yield from product(a, factor(w, True), y, *lengths, starts["k"] > 0, setting, kernel, addends)


def contract(op: Contract, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    a, b, _ = instruction.views
    names = [axis_names(a, "k", "m"), axis_names(b, "k", "n"), "mn"]
    longest = max(1, tuning.LONGEST_DEPTH // length_of(a, -1).factor)
    for (a, b, c), starts in windows(setting, instruction.views, names, {"k": longest}):
        accumulate = instruction.accumulate or starts["k"] > 0
        yield from product(factor(a, True), factor(b, True), c, length_of(c), length_of(a, -1), accumulate, setting)


def _tile_kernel(shader: str, tile: tuning.Tile) -> Kernel:
    return Kernel(shader, tile.rows, tile.columns, tile.slice, tile.threads, tile)


def tiled_kernel(sizes: tuple[int, int, int], setting: Setting) -> Kernel:
    """`sizes` are the rows, the columns and the depth."""
    device = setting.device
    own = tuning.sizes_for(device)
    if not setting.half:
        usual = _tile_kernel("matmul", tile := choose_tile(*sizes, device))
        is_large = device.tile and tile == next(one for one in own.tiles if one.fits(device))
        return _tile_kernel("matmul", tuning.Tile(*device.tile))._replace(cut_as=usual) if is_large else usual
    if not tuning.has_matrices(device):
        tile = choose_tile(*sizes, device, own.paired_tiles)
        return _tile_kernel("paired_matmul" if tile in own.paired_tiles else "matmul", tile)
    assert device.cooperative_matrix
    tiles = own.half_tiles
    half = next((one for one in tiles if one.fits(device) and _keeps_busy(one.sides(device), sizes, device)), tiles[-1])
    constants = [*device.cooperative_matrix, *half]
    return Kernel("matmul_half", *half.sides(device), half.slice, half.threads(device), constants, on_matrices=True)


def _keeps_busy(sides: tuple[int, int], sizes: tuple[int, int, int], device: DeviceInfo) -> bool:
    rows, columns, depth = sizes
    groups = round(rows / sides[0]) * round(columns / sides[1]) * ceil_div(depth, tuning.USUAL_PART)
    return groups >= tuning.busy_groups(device)


def choose_tile(
    rows: int, columns: int, depth: int, device: DeviceInfo, among: Sequence[tuning.Tile] = ()
) -> tuning.Tile:
    sizes = tuning.sizes_for(device)
    fitting = (one for one in among or sizes.tiles if one.fits(device))
    return next((one for one in fitting if _keeps_busy(one[:2], (rows, columns, depth), device)), sizes.small_tile)


def _parts(kernel: Kernel, tiles: int, depth: int, elements: int, device: DeviceInfo) -> int:
    """A weight's gradient has a small result and a long depth, which is then cut up to give the device enough to do.

    The device takes workgroups in rounds, and a round that is nearly empty lasts as long as a full one.
    """
    at_once = tuning.busy_tiles(device, kernel.rows)
    cost = tuning.HALF_PART_COST if kernel.on_matrices else tuning.PART_COST
    room = tuning.scratch_bytes(device) // (ITEM_BYTES * elements)
    most = max(1, min(tuning.PART_ROUNDS * at_once // tiles, depth // tuning.SHORTEST_PART, room))
    return min(range(1, most + 1), key=lambda parts: ceil_div(tiles * parts, at_once) * (depth / parts + cost))


def product(
    a: Factor,
    b: Factor,
    c: View,
    rows: Length,
    depth: Length,
    accumulate: bool,
    setting: Setting,
    kernel: Kernel | None = None,
    addends: Sequence[View] = (),
) -> Iterator[Launch]:
    """With `accumulate`, `c` holds the addends already."""
    columns = c.shape[-1]
    kernel = kernel or tiled_kernel((rows.most, columns, depth.most), setting)
    cut_as = kernel.cut_as or kernel
    tiles, usual_tiles = (ceil_div(rows.most, one.rows) * ceil_div(columns, one.columns) for one in (kernel, cut_as))
    parts = _parts(cut_as, usual_tiles, depth.most, rows.most * columns, setting.device) if kernel.cuts_depth else 1
    part_length = ceil_div(depth.most, parts * cut_as.slice) * cut_as.slice

    def launch(c: View, part_stride: int, addends: Sequence[View]) -> Launch:
        bound = [*addends, a.view, a.view][:MAX_ADDENDS]  # every binding needs a buffer
        sizes = [*map(_row_stride, bound), columns, _row_stride(c), part_length, part_stride, parts]
        quads = a.in_quads | b.in_quads << 1 | all(map(in_quads, [c, *addends])) << 2
        return Launch(
            kernel.shader,
            [a.view, b.view, *bound, *kernel.more_reads],
            [c],
            [rows, depth, a.strides + b.strides, *sizes],
            tiles * parts,
            [a.along_depth, b.along_depth, quads, a.in_octets | b.in_octets << 1, len(addends), *kernel.constants],
            kernel.threads,
            operations=2 * rows.most * columns * depth.most,
            on_matrices=kernel.on_matrices,
        )

    c = with_padding(c)
    if parts == 1:
        yield launch(c, 0, [c] if accumulate else addends)
    else:
        partial = scratch(parts, *c.shape)
        one_part = replace(partial, shape=c.shape, strides=partial.strides[1:])
        yield replace(launch(one_part, partial.strides[0], [] if accumulate else addends), writes=[partial])
        yield from add_parts(partial, c, accumulate, setting)
