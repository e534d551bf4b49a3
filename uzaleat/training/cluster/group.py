"""Runs each training step in one process, or across the MPI ranks."""

from typing import Any

from uzaleat.batch import Batch
from uzaleat.modelfile import CheckpointWriter
from uzaleat.modelfile.header import Header
from uzaleat.objectives import Objective
from uzaleat.plugins.runtime import Runtime


class ProcessGroup:
    """This one is a process on its own. `cluster.leader` has the other."""

    ranks, bytes_sent = 1, 0
    is_settled = True  # every rank has the same weights

    @property
    def options(self) -> dict[str, Any]:
        return {"cluster": False, "sync_every": None}

    def check(self, runtime: Runtime) -> None:
        """Refuses a model that it cannot train."""

    def check_objective(self, objective: Objective) -> None:
        """Refuses one that it cannot share out."""

    def weight_seconds(self) -> float:
        """What each weight adds to a step, by crossing the network."""
        return 0.0

    def begin(self, header: Header, runtime: Runtime, task: str, writer: CheckpointWriter) -> None:
        self._runtime = runtime

    def step(self, batch: Batch, rate: float) -> float:
        return self._runtime.step(batch, rate)

    def settle(self) -> bool:
        """Brings the ranks' weights together. Returns whether all their losses were finite."""
        return True
