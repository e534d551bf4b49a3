"""The first state of a state-tuned RWKV-7, as the files that RWKV's own programs load beside the model's weights."""

import pickle
import pickletools
import struct
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.exporting import Export, Exporter

STAMP_FIELD = 0x5A55  # an id of our own among a zip member's extra fields, which readers pass over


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


def _literal(value: object) -> bytes:
    """The opcodes that push it, without those that begin and end a pickle."""
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _tensor(key: str, values: Array) -> bytes:
    """The opcodes with which PyTorch makes a tensor of the zip member `data/KEY`."""
    storage = _tuple(_literal("storage"), _named("torch", "FloatStorage"), *map(_literal, (key, "cpu", values.size)))
    strides = tuple(stride // values.itemsize for stride in values.strides)
    hooks = _named("collections", "OrderedDict") + _tuple() + pickle.REDUCE
    arguments = _tuple(storage + pickle.BINPERSID, *map(_literal, (0, values.shape, strides, False)), hooks)
    return _named("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


class RwkvStateExporter(_StateExporter):
    """As RWKV-PEFT saves it, and as the `rwkv` package holds it: a .pth, with a row for each value channel."""

    title = "a state for RWKV"

    def write(self, model: Export, path: Path) -> None:
        states = {name: np.ascontiguousarray(state.mT, "<f4") for name, state in self.states(model).items()}
        items = b"".join(_literal(name) + _tensor(str(key), state) for key, (name, state) in enumerate(states.items()))
        index = pickle.PROTO + b"\2" + pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS + pickle.STOP
        first = zipfile.ZipInfo("state/data.pkl")
        # The stamp is filled in afterwards, so it must lie outside the content, which has a checksum.
        first.extra = struct.pack("<HH", STAMP_FIELD, len(model.stamp)) + model.stamp.encode()
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(first, index)
            members = {f"data/{key}": state.tobytes() for key, state in enumerate(states.values())}
            for name, content in (members | {"byteorder": b"little", "version": b"3\n"}).items():
                archive.writestr(zipfile.ZipInfo(f"state/{name}"), content)
