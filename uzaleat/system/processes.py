"""Processes: the cores that they may use, a child that ends with its parent, and a pool of forks."""

import itertools
import math
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from uzaleat.errors import UzaleatError
from uzaleat.system.memory import control_groups

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Item = TypeVar("Item")
Result = TypeVar("Result")


def allowed_cores() -> set[int]:
    """The cores that this process may run on: its CPU affinity."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The number of allowed cores, or the container's CPU quota if that is less."""
    cores = len(allowed_cores())
    for _, folder in control_groups():
        with suppress(OSError, ValueError):  # no quota
            quota, period = map(int, (folder / "cpu.max").read_text().split())
            cores = min(cores, math.ceil(quota / period))
    return cores


def exit_now() -> NoReturn:
    """Ends the process as a failure, from any thread, with no cleaning up."""
    os._exit(1)


def start_module(name: str, variables: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    """Runs a module in a child Python that imports what this one does. Its input and output are pipes."""
    path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
    command, environment = [sys.executable, "-P", "-m", name], os.environ | variables | {"PYTHONPATH": path}
    with log.open("wb") as errors:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment)


def has_aborted(status: int) -> bool:
    return status in (-signal.SIGABRT, -signal.SIGTRAP)


def cause_of_death(status: int, log: Path) -> str:
    """Why such a child ended. If it was by Ctrl-C, this raises KeyboardInterrupt."""
    if status == -signal.SIGINT:
        raise KeyboardInterrupt
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return log.read_text("utf-8", "replace").strip().rpartition("\n")[2] or f"exit status {status}"


def end_with_parent(clean_up: Callable[[], None]) -> threading.Thread:
    """In such a child, once it has read its input: has it end at Ctrl-C, or when its parent does, for any reason."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
        clean_up()
        exit_now()

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for native code to return
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    return watcher


def forked_map(function: Callable[[Item], Result], items: Iterable[Item], processes: int) -> Iterator[Result]:
    """Maps a function over a stream in forked processes, in order, with one item in hand for each.

    The standard pools read ahead without bound, or outlive a parent that is killed. These end with their pipes.
    """
    import multiprocessing

    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    servers = []
    try:
        for _ in range(processes):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            server = context.Process(target=_serve, args=(function, theirs, pipes), daemon=True)
            server.start()
            servers.append(server)
            theirs.close()
        busy: deque[Connection] = deque()
        for pipe, item in zip(itertools.cycle(pipes), items):
            done = [_receive(busy.popleft())] if len(busy) == processes else []
            with suppress(ConnectionError):  # receiving will tell
                pipe.send(item)
            busy.append(pipe)
            yield from done
        yield from map(_receive, busy)
    finally:
        for pipe in pipes:
            pipe.close()
        for server in servers:  # so that their memory is back before training starts
            server.join()


def _receive(pipe: "Connection") -> Any:
    try:
        result = pipe.recv()
    except (EOFError, OSError):
        raise UzaleatError(
            "Preparing the data failed: one of its processes ended, perhaps for lack of memory."
        ) from None
    if isinstance(result, Exception):
        raise result
    return result


def _serve(function: Callable[[Any], Any], pipe: "Connection", others: list["Connection"]) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the library's threads did not come through the fork
    for other in others:
        other.close()
    with suppress(EOFError, OSError):
        while True:
            item = pipe.recv()
            try:
                result = function(item)
            except Exception as error:
                result = error
            pipe.send(result)
