"""The order of a program's dispatches, its barriers, and its cut into submissions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from uzaleat.backends.vulkan.api import Handle
from uzaleat.backends.vulkan.launch import Launch
from uzaleat.backends.vulkan.memory import Allocation, Region


class Dispatch(NamedTuple):
    """A launch that is ready to be recorded."""

    launch: Launch
    pipeline: Handle
    buffers: Handle
    offsets: bytes
    wave: int


class Piece(NamedTuple):
    dispatch: Dispatch
    first_group: int
    groups: int


def waves(accesses: Sequence[tuple[Sequence[Region], Sequence[Region]]]) -> list[int]:
    """For each launch's reads and writes, the earliest wave in which it can run. Only waves need barriers between."""
    Use = tuple[int, int, int]  # start, end and wave
    read: defaultdict[Allocation, list[Use]] = defaultdict(list)
    written: defaultdict[Allocation, list[Use]] = defaultdict(list)

    def after(uses: dict[Allocation, list[Use]], regions: Sequence[Region]) -> Iterator[int]:
        for allocation, offset, size in set(regions):
            yield from (wave + 1 for start, end, wave in uses[allocation] if start < offset + size and offset < end)

    result = []
    for reads, writes in accesses:
        wave = max([0, *after(written, [*reads, *writes]), *after(read, writes)])
        for allocation, offset, size in set(reads):
            read[allocation].append((offset, offset + size, wave))
        for allocation, offset, size in writes:
            for uses in (read, written):  # whoever would wait for a use that this covers now waits for this
                uses[allocation] = [use for use in uses[allocation] if use[0] < offset or use[1] > offset + size]
            written[allocation].append((offset, offset + size, wave))
        result.append(wave)
    return result


def submissions(dispatches: Sequence[Dispatch], budget: float, most_groups: int) -> list[list[Piece]]:
    """Runs of at most `budget` work, for which a dispatch is cut between workgroups if it must be."""
    result: list[list[Piece]] = [[]]
    spent = 0.0
    for dispatch in dispatches:
        groups, work = dispatch.launch.groups, dispatch.launch.work
        step = min(math.ceil(groups / math.ceil(work / budget)), most_groups)
        for first in range(0, groups, step):
            piece = Piece(dispatch, first, min(step, groups - first))
            cost = work * piece.groups / groups
            if result[-1] and spent + cost > budget:
                result.append([])
                spent = 0
            result[-1].append(piece)
            spent += cost
    return result
