"""The order of a program's dispatches, its barriers, and its cut into submissions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from uzaleat.backends.vulkan.api import Handle
from uzaleat.backends.vulkan.launch import Launch
from uzaleat.backends.vulkan.memory import Allocation, Region

Access = tuple[Sequence[Region], Sequence[Region]]  # what is read, and what is written


class Dispatch(NamedTuple):
    """A launch that is ready to be recorded."""

    launch: Launch
    pipeline: Handle
    buffers: Handle
    offsets: Sequence[int]  # of each tensor in its binding
    access: Access
    wave: tuple[int, ...] = ()  # in a loop: the loop's wave, the turn, and the wave within that


class Repeated(NamedTuple):
    """A loop, with the numbers of its body's launches."""

    turns: range
    body: Sequence["int | Repeated"]


class Piece(NamedTuple):
    dispatch: Dispatch
    first_group: int
    groups: int


def waves(accesses: Sequence[Access]) -> list[int]:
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


def in_order(items: Sequence[int | Repeated], dispatches: Sequence[Dispatch]) -> list[Dispatch]:
    """Sorted by wave, with each loop unrolled. Every turn shares the body's pipelines and descriptors."""
    groups = [[dispatches[item]] if isinstance(item, int) else in_order(item.body, dispatches) for item in items]
    accesses = [
        ([r for one in group for r in one.access[0]], [w for one in group for w in one.access[1]]) for group in groups
    ]
    ordered: list[Dispatch] = []
    for item, group, wave in zip(items, groups, waves(accesses), strict=True):
        if isinstance(item, int):
            ordered.append(group[0]._replace(wave=(wave,)))
            continue
        for count, turn in enumerate(item.turns):
            for one in group:
                if one.launch.advances and len(one.wave) == 1:  # else it follows an inner loop's turns
                    one = one._replace(
                        offsets=[a + turn * b for a, b in zip(one.offsets, one.launch.advances, strict=True)]
                    )
                ordered.append(one._replace(wave=(wave, count, *one.wave)))
    return sorted(ordered, key=lambda one: one.wave)


def submissions(dispatches: Sequence[Dispatch], budget: float, most_groups: int) -> list[list[Piece]]:
    """Runs of at most `budget` work, for which a dispatch is cut between workgroups if it must be.

    A launch on the host ends its run, and another run follows it.
    """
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
        if dispatch.launch.on_host:
            result.append([])
            spent = 0
    return result
