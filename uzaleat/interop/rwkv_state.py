"""The first state of a state-tuned RWKV-7, as the files that RWKV's own programs load beside the model's weights."""

from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.exporting import Export, Exporter
from uzaleat.interop.pth import write_pth
from uzaleat.interop.tensors import Tensor


class _StateExporter(Exporter):
    holds_states = True
    sample_arch = "rwkv7"

    def states(self, model: Export) -> dict[str, Array]:
        """[heads, key channels, value channels], by their names in the file."""
        if not model.first_states:
            raise UzaleatError("this model has no tuned state; `train --from` it with --state-tuning first")
        layers = range(len(model.first_states))
        if [name for name in model.shapes if name.endswith(".att.r_k")] != [f"blocks.{n}.att.r_k" for n in layers]:
            raise UzaleatError(f"{self.title} is for RWKV-7, and this is a {model.arch}; keep its model file")
        model.monitor.note("The file holds the state alone. Load it beside the weights that it was tuned on.")
        return {f"blocks.{layer}.att.time_state": state for layer, state in enumerate(model.first_states)}


class Ai00StateExporter(_StateExporter):
    """As ai00's converter leaves it: safetensors in fp16, with a row for each key channel."""

    title = "a state for ai00"

    def write(self, model: Export, path: Path) -> None:
        states = self.states(model)
        if (largest := max(np.abs(state).max() for state in states.values())) > np.finfo(np.float16).max:
            raise UzaleatError(f"the state reaches {largest:.3g}, and ai00 holds it in fp16; tune with a lower --lr")
        halves = {name: state.astype(np.float16) for name, state in states.items()}
        save_file(halves, path, {"format": "pt", "uzaleat.stamp": model.stamp})


class RwkvStateExporter(_StateExporter):
    """As RWKV-PEFT saves it, and as the `rwkv` package holds it: a .pth, with a row for each value channel."""

    title = "a state for RWKV"

    def write(self, model: Export, path: Path) -> None:
        states = {name: state.mT for name, state in self.states(model).items()}
        tensors = [Tensor(name, state.shape, partial(iter, [state])) for name, state in states.items()]
        write_pth(path, tensors, "float32", model.stamp)
