"""Whoever takes a run's steps."""

from uzaleat.batch import Batch
from uzaleat.modelfile import CheckpointWriter
from uzaleat.modelfile.header import StoredModel
from uzaleat.plugins.runtime import LiveModel


class ProcessGroup:
    """This one is a process on its own. `cluster.leader` has the other."""

    ranks, bytes_sent = 1, 0
    is_settled = True  # every rank has the same weights

    @property
    def flags(self) -> list[str]:
        return []

    def check(self, model: LiveModel) -> None:
        """Refuses a model that it cannot train."""

    def weight_seconds(self) -> float:
        """What each weight adds to a step, by crossing the network."""
        return 0.0

    def begin(self, stored: StoredModel, model: LiveModel, writer: CheckpointWriter) -> None:
        self._model = model

    def train(self, batch: Batch, rate: float) -> float:
        return self._model.train(batch, rate)

    def settle(self) -> bool:
        """Brings the ranks' weights together. Returns whether all their losses were finite."""
        return True
