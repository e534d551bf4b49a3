"""The MPI calls that a cluster makes. No other module calls MPI."""

import math
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from uzaleat.errors import Dismissed, UzaleatError
from uzaleat.graph.plan import Buffer
from uzaleat.graph.tensor import Array
from uzaleat.system.processes import allowed_cores, exit_now

T = TypeVar("T")

BUCKET_VALUES = 2**20  # that are summed at once: small tensors share a round trip, and large ones need no second copy
NAP_SHARE, LONGEST_NAP = 0.02, 0.05  # of the time waited so far, and in seconds; MPI's own waits keep a core busy
MIN_PATIENCE, PATIENCE_FACTOR = 600, 20  # seconds, and times what rank 0 has worked since the last sum


def _mpi() -> Any:
    try:
        return import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the second, if it finds no MPI
        raise UzaleatError(
            "--cluster needs the extra [cluster] and an MPI; install both with `pip install mpi4py mpich`"
        ) from error


def _buckets(buffers: Sequence[Buffer]) -> Iterator[list[tuple[Buffer, int, int]]]:
    """Each has some parts: a buffer, the first value and their count."""
    parts, room = [], BUCKET_VALUES
    for buffer in buffers:
        start, size = 0, math.prod(buffer.shape)
        while start < size:
            parts.append((buffer, start, count := min(room, size - start)))
            start, room = start + count, room - count
            if not room:
                yield parts
                parts, room = [], BUCKET_VALUES
    if parts:
        yield parts


class Network:
    def __init__(self) -> None:
        self._mpi = _mpi()
        self._world = self._mpi.COMM_WORLD
        self.rank: int = self._world.Get_rank()
        self.ranks: int = self._world.Get_size()
        self.name = f"rank {self.rank}, on {socket.gethostname()}"
        self.bytes_sent = 0  # by this rank
        self._bucket = np.empty(BUCKET_VALUES, np.float32)
        self._summed_at, self._deadline = time.monotonic(), math.inf

    def check_threads(self) -> None:
        """An MPI may give less support for threads than it was asked for. Our kernels' threads never call it."""
        mpi = self._mpi
        needed = "FUNNELED" if mpi.Is_thread_main() else "SERIALIZED"
        if (level := mpi.Query_thread()) < getattr(mpi, f"THREAD_{needed}"):
            given = "SINGLE" if level == mpi.THREAD_SINGLE else "FUNNELED"
            raise UzaleatError(
                f"--cluster needs MPI_THREAD_{needed} or more, and MPI gives MPI_THREAD_{given}; leave "
                "MPI4PY_RC_THREAD_LEVEL and mpi4py.rc at their defaults, or use an MPI that supports threads, "
                "such as that of `pip install mpich`"
            )

    def gather(self, value: T) -> list[T]:
        """Every rank's, for every rank."""
        values: list[T] = self._world.allgather(value)
        return values

    def all_of(self, attempt: Callable[[], T]) -> T:
        """If it fails on any rank, rank 0 raises the first reason, and the others leave."""
        try:
            result, reason = attempt(), None
        except UzaleatError as error:
            reason = f"{self.name}: {error}" if self.rank else str(error)
        if reasons := [one for one in self.gather(reason) if one]:
            raise Dismissed(reasons[0]) if self.rank else AgreedFailure(reasons[0])
        return result

    def send(self, message: object, rank: int) -> None:
        data = pickle.dumps(message)
        self.bytes_sent += len(data)
        with self._waiting():
            self._world.Send(data, rank)

    def receive(self) -> Any:
        """From rank 0."""
        began, status = time.monotonic(), self._mpi.Status()
        while not self._world.Iprobe(0, status=status):
            time.sleep(min(NAP_SHARE * (time.monotonic() - began), LONGEST_NAP))
        self._world.Recv(data := bytearray(status.Get_count()), 0)
        return pickle.loads(data)

    def broadcast(self, piece: bytes | None = None) -> bytes:
        received: bytes = self._world.bcast(piece)
        return received

    def sum(self, values: Array) -> None:
        """In place. A rank sends each part of the values twice, less its own part; MPI does not tell its own count."""
        self.bytes_sent += 2 * values.nbytes * (self.ranks - 1) // self.ranks
        with self._waiting():
            self._world.Allreduce(self._mpi.IN_PLACE, values)
        self._summed_at = time.monotonic()

    def add_up(self, buffers: Sequence[Buffer], divisor: int = 1) -> None:
        for parts in _buckets(buffers):
            bucket = self._bucket[: sum(count for _, _, count in parts)]
            np.concatenate([buffer.read_part(start, count) for buffer, start, count in parts], out=bucket)
            self.sum(bucket)
            if divisor != 1:
                bucket /= divisor
            for buffer, start, count in parts:
                buffer.write_part(start, bucket[:count])
                bucket = bucket[count:]

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        now = time.monotonic()
        self._deadline = now + max(MIN_PATIENCE, PATIENCE_FACTOR * (now - self._summed_at))
        try:
            yield
        finally:
            self._deadline = math.inf

    def watch(self, warn: Callable[[str], None]) -> None:
        """MPI ends the job when a process dies, but waits for ever on a machine that sleeps or is unplugged."""
        may_abort = self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE  # while another thread is inside MPI

        def look() -> None:
            while time.monotonic() < self._deadline:
                time.sleep(MIN_PATIENCE / 100)
            warn("a rank has stopped answering, so the job ends; the same command resumes from the last checkpoint")
            if may_abort:
                self._world.Abort(1)
            exit_now()  # mpiexec then ends the others

        self._summed_at = time.monotonic()
        threading.Thread(target=look, daemon=True).start()

    def end_all_at_exit(self) -> None:
        """Others may be waiting for this rank, and MPI's usual ending would wait for them."""
        import_module("mpi4py.run").set_abort_status(1)

    def sharers(self) -> int:
        """The ranks that may run on the same cores as this one."""
        cores = socket.gethostname(), allowed_cores()
        return self.gather(cores).count(cores)


class AgreedFailure(UzaleatError):
    """Every rank knows of it, so none is left waiting."""
