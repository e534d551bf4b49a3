"""Memory: how much the machine and its control groups have, what this process uses, its cap, and huge pages."""

import contextlib
import mmap
import os
import re
import resource
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")

HUGE_PAGE = 2**21
UNTOUCHED_BYTES = 4 << 20  # that a process has reserved, and so can make resident under any limit
_GROUP_NAMES = {  # in cgroups v2 and v1: the file of the limit, and the figures of what is no reclaimable cache
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def _figures(path: Path) -> dict[str, int]:
    """Parses a kernel file that has a name and a number on each line. Empty where the system has no such file."""
    with contextlib.suppress(OSError):
        return {name: int(number) for name, number in re.findall(r"(?m)^(\w+):?\s+(\d+)", path.read_text("latin-1"))}
    return {}


def _own_bytes(name: str) -> int:
    """A figure from /proc. The fallback, getrusage, knows only the peak, and on Linux starts from the parent's."""
    if kib := _figures(Path("/proc/self/status")).get(name):
        return kib * 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)


def resident_bytes() -> int:
    return _own_bytes("VmRSS")


def peak_megabytes() -> float:
    """This process's largest resident memory so far, in MiB."""
    return _own_bytes("VmHWM") / 2**20


def control_groups(root: Path = Path("/")) -> Iterator[tuple[str, Path]]:
    """The controller and folder of each cgroup around this process. In version 2 the controller's name is empty."""
    with contextlib.suppress(OSError):
        listed = (root / "proc/self/cgroup").read_text("latin-1")
        for name, group in re.findall(r"(?m)^\d+:(memory|):/(.*)", listed):
            yield from ((name, root / "sys/fs/cgroup" / name / part) for part in (group, *Path(group).parents))


class MachineMemory(NamedTuple):
    installed: int  # or the container's limit, if that is less
    free: int  # for this process, with what it holds already


def machine_memory(root: Path = Path("/")) -> MachineMemory:
    installed = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    available = _figures(root / "proc/meminfo").get("MemAvailable", installed >> 10) << 10
    for controller, folder in control_groups(root):
        name, held = _GROUP_NAMES[controller]
        with contextlib.suppress(OSError, ValueError):  # no limit
            limit, figures = int((folder / name).read_text()), _figures(folder / "memory.stat")
            installed, available = min(installed, limit), min(available, limit - sum(figures.get(n, 0) for n in held))
    own = _figures(root / "proc/self/status").get("RssAnon", 0) << 10
    return MachineMemory(installed, min(installed, own + available))


class MemoryCap:
    """Keeps this process within `most` resident bytes, or `least_growth` more than now. Beyond it is MemoryError."""

    def __init__(self, most: int, least_growth: int) -> None:
        pages = Path("/proc/self/statm").read_text().split()
        resident, reserved = (int(pages[column]) * mmap.PAGESIZE for column in (1, 5))
        self._usual = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = reserved + max(most - resident - UNTOUCHED_BYTES, least_growth)
        self._capped = (limit if soft == resource.RLIM_INFINITY else min(limit, soft)), hard

    def over(self, items: Iterator[Item]) -> Iterator[Item]:
        """The cap holds only while an item is being made, because the tokenizers library would abort under it."""
        while True:
            resource.setrlimit(resource.RLIMIT_DATA, self._capped)
            try:
                item = next(items)
            except StopIteration:
                return
            finally:
                resource.setrlimit(resource.RLIMIT_DATA, self._usual)
            yield item


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    import ctypes

    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """Gives freed memory back to the system. glibc would keep what other threads freed."""
    if trim := _malloc_trim():
        trim(0)


def zeroed_pages(size: int) -> mmap.mmap:
    """Anonymous memory, which costs nothing until it is written, and lies in huge pages where the system has them."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def start_in_small_pages(pages: object) -> None:
    """If these are `zeroed_pages`, keeps the first write to them from clearing a whole huge page, or two."""
    if isinstance(pages, mmap.mmap):
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE, 0, HUGE_PAGE)
