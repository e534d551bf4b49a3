"""Every tile size and threshold. The base sizes keep to 128 threads and 16 KiB of shared memory."""

from typing import NamedTuple

from uzaleat.backends.vulkan.devices import DeviceInfo, Kind

THREADS = 128


class Tile(NamedTuple):
    """Of the fp32 matmul. A thread has `down` by `across` blocks of 4 x 4."""

    rows: int
    columns: int
    slice: int  # of the depth
    down: int
    across: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (16 * self.down * self.across)

    @property
    def shared_bytes(self) -> int:
        return 4 * self.slice * (self.rows + self.columns + 2)

    def fits(self, device: DeviceInfo) -> bool:
        return self.threads <= device.workgroup_threads and self.shared_bytes <= device.shared_bytes


class Int8Tile(NamedTuple):
    """A thread has `down` by 4 results. There must be a thread for each line, and whole rounds of their words."""

    rows: int
    columns: int
    down: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (4 * self.down)


LARGE_TILE_ROWS = 128


class HalfTile(NamedTuple):
    """Of the fp16 matmul. A subgroup has `down` by `across` cooperative matrices."""

    subgroups_down: int
    subgroups_across: int
    down: int
    across: int
    slice: int
    ahead: int  # slices that are on their way at once

    def sides(self, device: DeviceInfo) -> tuple[int, int]:
        assert device.cooperative_matrix
        m, n, _ = device.cooperative_matrix
        return self.subgroups_down * self.down * m, self.subgroups_across * self.across * n

    def threads(self, device: DeviceInfo) -> int:
        return self.subgroups_down * self.subgroups_across * device.subgroup_size

    def fits(self, device: DeviceInfo) -> bool:
        rows, columns = self.sides(device)
        slices = 2 * (self.slice + 8) * (rows + columns)
        bands = 4 * rows // self.down * (columns + 8 * self.subgroups_across)
        whole_rounds = rows * columns // self.down % (4 * self.threads(device)) == 0  # in which the bands leave
        has_room = self.threads(device) <= device.workgroup_threads and max(slices, bands) <= device.shared_bytes
        return whole_rounds and has_room


# A factor is copied to fp16 if it is multiplied by so many lines in all, in so many products.
HALF_COPY_LINES, HALF_COPY_PRODUCTS = 768, 2**30
HALF_COPY_SHARE = 1 / 16  # of the device's memory, for the copies of weights


class AttentionTile(NamedTuple):
    """Of attention in fp16. Each subgroup owns a matrix's rows of tokens."""

    subgroups: int
    others: int  # tokens that are staged at once
    step: int  # of those, whose scores exist at once

    def fits(self, device: DeviceInfo, width: int, results: int) -> bool:
        assert device.cooperative_matrix
        rows, columns, _ = device.cooperative_matrix
        own, threads = self.subgroups * rows, self.subgroups * device.subgroup_size
        staged, spaces = 4 * self.others * (width + 8), 2 * own * results * (self.step + 8)
        facts = 16 * max(own, self.others) + 4 * max(rows, columns)
        has_threads = max(own, self.others) <= threads <= device.workgroup_threads  # each token's facts need one
        return has_threads and staged + spaces + facts <= device.shared_bytes


class Sizes(NamedTuple):
    """All that depends on how many registers a thread can have."""

    tiles: tuple[Tile, ...]  # the largest that fits and leaves enough workgroups is taken; the last keeps to the floor
    candidates: tuple[Tile, ...]  # that are timed against the first of those
    paired_tiles: tuple[Tile, ...]  # for fp16 with no matrices; a slice's products are summed in that
    int8_tile: Int8Tile
    small_tile: Tile  # where even the last would leave the device idle, and waiting for memory is the cost
    rounded_tile: Tile  # for rounded activations, which need twice the sums
    half_tiles: tuple[HalfTile, ...]  # chosen likewise; a device that has half fits the last
    # The first that fits is taken: for attention, for the gradient of its queries, and for that of its keys and values.
    half_attention: tuple[tuple[AttentionTile, ...], ...]
    half_widths: tuple[int, int]  # of keys and values; a wider head would not fit a subgroup's registers
    wkv_chunk: int  # tokens that wkv7 stages at once, if they fit
    wkv_shared_floats: int
    holds_operands: bool  # a sweep of linear attention has a chunk's in registers
    linear_blocks: int  # of 16 channels, that share a pass in the gradient of linear attention


_GREATER, _LESSER = AttentionTile(8, 64, 32), AttentionTile(4, 32, 32)
ROOMY = Sizes(
    tiles=(Tile(128, 128, 32, 2, 2), Tile(128, 128, 16, 2, 2), Tile(64, 64, 16, 2, 1)),
    candidates=(Tile(128, 128, 16, 2, 4), Tile(128, 128, 16, 2, 2), Tile(128, 64, 16, 2, 2), Tile(128, 64, 16, 2, 1)),
    paired_tiles=(Tile(128, 128, 16, 2, 2), Tile(64, 64, 16, 2, 1)),
    int8_tile=Int8Tile(128, 64, 8),
    small_tile=Tile(32, 32, 32, 1, 1),
    rounded_tile=Tile(64, 64, 16, 2, 1),
    half_tiles=(HalfTile(2, 2, 4, 4, 32, 2), HalfTile(2, 2, 2, 2, 64, 1)),
    half_attention=((_GREATER, _LESSER), (_LESSER,), (_GREATER, _LESSER)),
    half_widths=(192, 128),
    wkv_chunk=8,
    wkv_shared_floats=4096,
    holds_operands=True,
    linear_blocks=4,
)
# With more than 32 sums, a thread spills on Intel. On AMD's older GPUs, 4 waves leave it 64 registers.
LEAN = Sizes(
    tiles=(Tile(128, 64, 16, 2, 1), Tile(64, 64, 16, 2, 1)),
    candidates=(Tile(64, 64, 16, 2, 1), Tile(128, 64, 8, 2, 1), Tile(64, 128, 16, 2, 1), Tile(64, 64, 16, 1, 1)),
    paired_tiles=(Tile(64, 64, 32, 1, 1),),
    int8_tile=Int8Tile(64, 64, 4),
    small_tile=Tile(32, 32, 16, 1, 1),
    rounded_tile=Tile(32, 64, 16, 1, 1),
    half_tiles=(HalfTile(2, 2, 4, 4, 32, 1), HalfTile(2, 2, 2, 2, 64, 1)),
    half_attention=((AttentionTile(4, 32, 16),),) * 3,
    half_widths=(64, 64),
    wkv_chunk=4,
    wkv_shared_floats=2048,
    holds_operands=False,
    linear_blocks=1,
)


def sizes_for(device: DeviceInfo) -> Sizes:
    return LEAN if device.vendor in ("amd", "intel") else ROOMY


def has_matrices(device: DeviceInfo) -> bool:
    """Cooperative ones that are of use. Under Mesa, Intel's spill in every tile, and an iGPU may only emulate them."""
    spills = device.vendor == "intel" and "Mesa" in device.driver
    return device.cooperative_matrix is not None and not spills and sizes_for(device).half_tiles[-1].fits(device)


def has_int8(device: DeviceInfo) -> bool:
    """A square of weights is rounded in shared memory."""
    has_room = device.shared_bytes >= 2**15 and device.workgroup_threads >= sizes_for(device).int8_tile.threads
    return device.has_dots and has_room


FEW_ROWS, FEW_COLUMNS, FEW_AHEAD = 8, 8, 2  # so few rows stream an fp32 matrix, so many columns to a workgroup
DECODING_THREADS = 512  # with few rows there are few workgroups, so each must have many loads under way
STREAMED_TOKENS = 4  # share one reading of a quantized matrix; a workgroup has 16 threads to add up each
STREAM_BYTES = 24  # of shared memory, for each of those tokens and each thread
FEW_ROUNDED_ROWS = 32  # so few stream it too, since the rounded tile cannot share out its depth
UNPACKED_TOKENS = 256  # for so many, it pays to unpack a matrix of blocks once, and not in every tile
UNPACKED_WEIGHTS = 2**20  # at a time, times the device's breadth
SHORTEST_PART, USUAL_PART = 128, 512  # of a matmul's depth, when it is cut so that more workgroups share it
PART_COST, HALF_PART_COST = 48, 192  # writing a part and adding it up take as long as so much depth
PART_ROUNDS = 4  # the parts keep the device busy at most so many times over
PART_SHARE = 1 / 128  # of the device's memory, for the parts of one matmul, or for its unpacked weights
ATTENTION_TILE = (32, 64, 16)  # own tokens, other tokens, slice
CACHED_COLUMNS = 64  # threads side by side on the channels of a cached value
EXPERT_TILE = (32, 64, 16)  # rows, columns, slice
CONV_PART = 16  # tokens, for each tap, that a thread sums into the gradient of a convolution's weights
LINEAR_CHUNK = 16  # tokens that linear attention takes at a time
SWEEP_SPAN = 256  # tokens of a batch for each workgroup of its sweeps; idle ones would slow those that have work
LINEAR_SHARE = 1 / 64  # of the device's memory, for each scratch of linear attention
ROW_ELEMENTS = 16  # for each thread that shares a row
REDUCE_COLUMNS = 16  # threads side by side, in a reduction over an axis that is not the last
REDUCE_STEPS = 16  # for each thread, before a reduction is cut into parts
SCATTER_OWNERS = 1024
CHUNK_SHARE = 1 / 128  # of a discrete device's memory, for a chunk of logits

# Some drivers end a thread's loops in silence after 65,535 rounds in all, so a launch sums no more than these.
LONGEST_DEPTH = 2**15
MAX_ROUTED_ROWS = 2**19  # all may go to one expert, whose gradient takes a round for each slice of them
WKV_LAP = LINEAR_LAP = 2**12  # tokens of a segment
LONGEST_SCATTER = 2**14
LONGEST_LOOP = 2**9  # turns
LONGEST_REDUCE = 2**12  # steps of a thread

# How many times more work than a CPU a kind of device wants at once.
BREADTH: dict[Kind, int] = {"discrete": 32, "integrated": 4, "virtual": 4, "software": 1}
MAX_BUSY_GROUPS = 128


def busy_groups(device: DeviceInfo) -> int:
    """About as many workgroups as keep the device busy."""
    return min(8 * BREADTH[device.kind], MAX_BUSY_GROUPS)


def busy_tiles(device: DeviceInfo, rows: int) -> int:
    """Likewise for a matmul. A small tile leaves registers for a second beside it."""
    return busy_groups(device) * (1 if rows >= LARGE_TILE_ROWS else 2)


def scratch_bytes(device: DeviceInfo) -> int:
    """The most that a matmul takes at a time."""
    return min(device.binding_bytes // 2, int(PART_SHARE * device.memory_bytes))


def sweep_lanes(device: DeviceInfo, key_blocks: int) -> int:
    """The quads of a state's columns that a workgroup of linear attention has, as far as its shared memory goes."""
    return 4 if 16 * LINEAR_CHUNK * (8 * (key_blocks + 1) + LINEAR_CHUNK + 2) <= device.shared_bytes else 2


def decoding_threads(device: DeviceInfo) -> int:
    """A thread needs up to 32 bytes of shared memory."""
    fits = device.workgroup_threads >= DECODING_THREADS and device.shared_bytes >= 32 * DECODING_THREADS
    return DECODING_THREADS if fits and device.kind == "discrete" else THREADS


def stream_threads(device: DeviceInfo, tokens: int, panels: int, columns: int) -> int:
    """A thread takes four columns in a round. Few panels leave the device idle, unless each has many threads."""
    wide = decoding_threads(device)
    fits = STREAM_BYTES * tokens * wide <= device.shared_bytes
    return wide if fits and columns > 4 * THREADS and panels <= 2 * busy_groups(device) else THREADS


# Watchdogs reset a GPU after 500 ms at the soonest. Work is counted in operations, with this many for an element moved.
SUBMISSION_SECONDS = 0.06
FIRST_SUBMISSION_WORK = 2e9  # until one has been timed
MIN_SUBMISSION_WORK = 1e7
ELEMENT_WORK = 40
POLLING_SECONDS = 0.004  # on a discrete device; to sleep through so short a submission would wake the host late
