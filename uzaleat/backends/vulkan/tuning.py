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


# The largest that fits the device, and leaves it enough workgroups, is taken. The last keeps to the floor.
TILES = (Tile(128, 128, 32, 2, 2), Tile(128, 128, 16, 2, 2), Tile(64, 64, 16, 2, 1))
SMALL_TILE = Tile(
    32, 32, 32, 1, 1
)  # where even the last would leave the device idle, and waiting for memory is the cost


class HalfTile(NamedTuple):
    """Of the fp16 matmul. A subgroup has `down` by `across` cooperative matrices."""

    subgroups_down: int
    subgroups_across: int
    down: int
    across: int
    slice: int


HALF_TILE = HalfTile(4, 2, 2, 4, 32)

FEW_ROWS, FEW_COLUMNS, FEW_AHEAD = 8, 16, 2  # so few rows stream an fp32 matrix, so many columns to a workgroup
STREAMED_TOKENS = 4  # so few stream a packed matrix, without tiles; the smallest tile has 16 threads for each
STREAM_SHARED_BYTES = 4 * STREAMED_TOKENS * max(tile.threads for tile in TILES)
SHORTEST_PART = 128  # of a matmul's depth, when it is cut so that more workgroups share it
ATTENTION_TILE = (32, 64, 16)  # own tokens, other tokens, slice
EXPERT_TILE = (32, 64, 16)  # rows, columns, slice
WKV_CHUNK = 8  # tokens that wkv7 stages at once, if they fit
WKV_SHARED_FLOATS = 4096
ROW_ELEMENTS = 8  # for each thread that shares a row
REDUCE_COLUMNS = 16  # threads side by side, in a reduction over an axis that is not the last
REDUCE_STEPS = 16  # for each thread, before a reduction is cut into parts
SCATTER_OWNERS = 256

# Some drivers end a thread's loops in silence after 65,535 rounds in all, so a launch sums no more than these.
LONGEST_DEPTH = 2**15
MOST_ROUTED_ROWS = 2**19  # all may go to one expert, whose gradient takes a round for each slice of them
WKV_LAP = 2**12  # tokens of a segment
LONGEST_SCATTER = 2**14
LONGEST_LOOP = 2**9  # turns
LONGEST_REDUCE = 2**12  # steps of a thread

# How many times more work than a CPU a kind of device wants at once.
BREADTH: dict[Kind, int] = {"discrete": 32, "integrated": 4, "virtual": 4, "software": 1}


def busy_groups(device: DeviceInfo) -> int:
    """About as many workgroups as keep the device busy."""
    return 8 * BREADTH[device.kind]


# Watchdogs reset a GPU after 500 ms at the soonest. Work is counted in operations, with this many for an element moved.
SUBMISSION_SECONDS = 0.06
FIRST_SUBMISSION_WORK = 2e9  # until one has been timed
LEAST_SUBMISSION_WORK = 1e7
ELEMENT_WORK = 40
