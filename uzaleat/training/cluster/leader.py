"""Rank 0."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from uzaleat.batch import Batch
from uzaleat.errors import UzaleatError
from uzaleat.legacy.model_file import ForeignHeader
from uzaleat.modelfile import CheckpointWriter
from uzaleat.modelfile.header import Header
from uzaleat.monitor import Monitor
from uzaleat.objectives import Objective
from uzaleat.plugins.runtime import Runtime
from uzaleat.training.cluster.group import ProcessGroup
from uzaleat.training.cluster.network import AgreedFailure, Network
from uzaleat.training.cluster.replica import Average, Begin, End, Probe, Replica, Step, pack, require_extension, shards

PIECE_BYTES = 2**22
PROBE_VALUES = 2**18


class Leader(ProcessGroup):
    def __init__(self, network: Network, sync_every: int, monitor: Monitor) -> None:
        self._network, self._sync_every, self._monitor = network, sync_every, monitor
        self.ranks, self._steps = network.ranks, 0
        self._are_listening = True  # the others, for an order

    @property
    def options(self) -> dict[str, Any]:
        return {"cluster": True, "sync_every": self._sync_every if self._sync_every > 1 else None}

    def check(self, runtime: Runtime) -> None:
        require_extension(runtime)

    def check_objective(self, objective: Objective) -> None:
        if objective.scorings:
            instead = ", or give --objective next to learn only the good answers" * (objective.output == "logits")
            raise UzaleatError(f"--cluster cannot share out a loss over {objective.records}; leave it out{instead}")

    @contextmanager
    def _ordering(self, *orders: object) -> Iterator[None]:
        """One order for all, or one for each. What follows is this rank's part in it."""
        self._are_listening = False
        for rank in range(1, self.ranks):
            self._network.send(orders[(rank - 1) % len(orders)], rank)
        yield
        self._are_listening = True

    def weight_seconds(self) -> float:
        with self._ordering(Probe(1)):  # which wakes them
            self._network.sum(np.zeros(1, np.float32))
        began = time.perf_counter()
        with self._ordering(Probe(PROBE_VALUES)):
            self._network.sum(np.zeros(PROBE_VALUES, np.float32))
        return (time.perf_counter() - began) / PROBE_VALUES / self._sync_every

    def begin(self, header: Header, runtime: Runtime, task: str, writer: CheckpointWriter) -> None:
        """The others start from a checkpoint, which before the first step needs no optimiser's state."""
        if isinstance(header, ForeignHeader):
            raise UzaleatError(f"--cluster needs a .uleat file, and {writer.shown} is in its plugin's own format")
        network, run, draft = self._network, header.runs[-1], writer.drafts / "cluster"
        header.with_last_run(finished=not run.step).draft(writer, runtime, draft.name)
        with self._ordering(Begin(task)), draft.open("rb") as file:
            while network.broadcast(file.read(PIECE_BYTES)):
                pass
            self._replica = network.all_of(lambda: Replica(runtime, network, self._sync_every))
            counts = network.gather(self._replica.weight_count())
        draft.unlink()
        if len(set(counts)) > 1 or not counts[0]:
            raise UzaleatError(f"the ranks cannot share {runtime.source.name}: their counts of weights are {counts}")
        self._announce(run.config.batch)
        network.bytes_sent = 0
        network.watch(self._monitor.warning)

    def _announce(self, rows: int) -> None:
        often = "after each step" if self._sync_every == 1 else f"every {self._sync_every:,} steps"
        how = "sum their gradients" if self._replica.sums_gradients else f"average their weights {often}"
        if self.ranks == 1:
            self._monitor.warning("there is only one rank; start this with `mpiexec -n N`, of the MPI that mpi4py uses")
        else:
            self._monitor.note(f"Cluster: {self.ranks} ranks, which {how}.")
        if rows < self.ranks:
            self._monitor.warning(f"--batch {rows} gives some of the {self.ranks} ranks nothing to do")

    def step(self, batch: Batch, rate: float) -> float:
        self._steps += 1
        self.is_settled = self._steps % self._sync_every == 0
        own, *others = shards(batch, self.ranks)
        with self._ordering(*(Step(pack(shard), whole, rate, self.is_settled) for shard, whole in others)):
            loss = self._replica.step(*own, rate, self.is_settled)
        self.bytes_sent = self._network.bytes_sent
        return loss

    def settle(self) -> bool:
        if self.is_settled:
            return True
        with self._ordering(Average()):
            are_sound = self._replica.average()
        self.is_settled, self.bytes_sent = True, self._network.bytes_sent
        return are_sound

    def end(self, result: object = None, failure: BaseException | None = None) -> None:
        if self._are_listening:
            with self._ordering(End(result)):
                pass
        elif not isinstance(failure, AgreedFailure):
            self._network.end_all_at_exit()
