"""A result of the forward pass itself, for whole texts."""

import numpy as np

from uzaleat.batch import Batch
from uzaleat.engine.device import Device
from uzaleat.engine.feeding import MicroBatches
from uzaleat.engine.trace import Result, Trace
from uzaleat.graph.tensor import Array


class Readout:
    def __init__(self, device: Device, trace: Trace, result: Result, capacity: int, context: int) -> None:
        self._parts = MicroBatches(trace, capacity, context)
        self.capacity = capacity
        output = trace.for_inference(self._parts.lanes, result)
        self._nothing = np.zeros([dim if isinstance(dim, int) else 0 for dim in output.shape], np.float32)
        self._program = self._parts.load(device, output)

    def of(self, batch: Batch) -> Array:
        """A row for each token; of the logits, for each that has a target."""
        return np.concatenate([self._nothing, *(self._program.run(*run)[0].copy() for run in self._parts.of(batch))])
