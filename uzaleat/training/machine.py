"""What the machine can do: its speed and its memory."""

import contextlib
import re
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uzaleat.backends.host_memory import installed_bytes
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.matmul import matmul
from uzaleat.graph.plan import Backend
from uzaleat.graph.planner import make_plan

PROBE_SECONDS = 0.02
PROBE_WIDTH, PROBE_KERNELS = 96, 16
_GROUP_NAMES = {  # in versions 2 and 1 of control groups
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


class Speed(NamedTuple):
    flops: float  # per second, in matmuls of the size that a small model has
    kernel_seconds: float  # what even the smallest kernel takes; on a GPU, most of a small model's step
    weight_seconds: float = 0.0  # that each weight adds to a step, by crossing a cluster's network


def least_seconds(backend: Backend, result: Tensor, seconds: float) -> float:
    """That a result takes to compute from variables, in runs for that long."""
    plan = make_plan([result], [], {}, backend.limits)
    variables = {name: backend.allocate(view.shape, view.dtype) for name, view in plan.variables.items()}
    for variable in variables.values():
        variable.write(np.zeros(()))  # an unwritten page reads too fast
    program = backend.load(plan, variables)
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        began = time.perf_counter()
        program.run({}, {})
        times.append(time.perf_counter() - began)
    return min(times)


def seconds_per_matmul(backend: Backend, rows: int, width: int = PROBE_WIDTH) -> float:
    x: Tensor = Variable("x", (rows, width))()
    for _ in range(PROBE_KERNELS):
        x = matmul(x, Variable("w", (width, width))())
    return least_seconds(backend, x[0], PROBE_SECONDS) / PROBE_KERNELS


def measure_speed(backend: Backend) -> Speed:
    rows = 1024 * backend.limits.breadth
    return Speed(2 * rows * PROBE_WIDTH**2 / seconds_per_matmul(backend, rows), seconds_per_matmul(backend, 16))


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
