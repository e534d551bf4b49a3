"""The machine's memory, and this process's share of it."""

import contextlib
import mmap
import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_GROUP_NAMES = {  # in versions 2 and 1 of control groups
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def _figures(path: Path) -> dict[str, int]:
    """Of a file of the kernel's with a name and a number on each line. Empty where the system has no such file."""
    with contextlib.suppress(OSError):
        return {name: int(number) for name, number in re.findall(r"(?m)^(\w+):?\s+(\d+)", path.read_text("latin-1"))}
    return {}


def _own_bytes(name: str) -> int:
    """getrusage knows only the peak, and on Linux starts from that of the parent process."""
    if kib := _figures(Path("/proc/self/status")).get(name):
        return kib * 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)


def resident_bytes() -> int:
    return _own_bytes("VmRSS")


def peak_megabytes() -> float:
    """This process's largest resident memory so far, in MiB."""
    return _own_bytes("VmHWM") / 2**20


def _containers(root: Path) -> Iterator[tuple[int, int]]:
    """The limit of each control group around this process, and what it holds that cannot be dropped as a cache."""
    groups = ""
    with contextlib.suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text("latin-1")
    for controller, group in re.findall(r"(?m)^\d+:(memory|):/(.*)", groups):
        limit, held = _GROUP_NAMES[controller]
        for folder in (root / "sys/fs/cgroup" / controller / part for part in (group, *Path(group).parents)):
            with contextlib.suppress(OSError, ValueError):  # no limit
                figures = _figures(folder / "memory.stat")
                yield int((folder / limit).read_text()), sum(figures.get(name, 0) for name in held)


class MachineMemory(NamedTuple):
    installed: int  # held to the container's share
    free: int  # for this process, with what it holds already


def machine_memory(root: Path = Path("/")) -> MachineMemory:
    containers = list(_containers(root))
    installed = min([installed_bytes(), *(limit for limit, _ in containers)])
    available = _figures(root / "proc/meminfo").get("MemAvailable", installed >> 10) << 10
    own = _figures(root / "proc/self/status").get("RssAnon", 0) << 10
    return MachineMemory(
        installed, min(installed, own + min([available, *(limit - held for limit, held in containers)]))
    )


def installed_bytes() -> int:
    """The machine's memory, held to the container's share of it."""
    installed = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    try:
        return min(installed, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return installed
