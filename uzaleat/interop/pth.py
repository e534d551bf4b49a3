"""Exports RWKV-7 as a .pth, the zip of `torch.save` that RWKV's own programs load. It needs no torch."""

import math
import pickle
import struct
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.interop.exporting import Export, Exporter
from uzaleat.interop.families import rwkv7
from uzaleat.interop.family import find_family
from uzaleat.interop.tensors import Tensor, dithered, narrowed, tensors_of
from uzaleat.modelfile.container import ALIGNMENT
from uzaleat.packs import HOST
from uzaleat.tokenizer.tokenizer_json import matches_longest, parse_backend

STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage"}
HEADER_BYTES = 30 + 20 + 4  # of a member, but for its name: with the field of zip64, and the head of our own field


class PthExporter(Exporter):
    title, sample_arch = "a .pth of RWKV", "rwkv7"

    def write(self, model: Export, path: Path) -> None:
        _, values = model.as_family([find_family(f"{HOST}:rwkv7", self.title)], self.title)
        if values["head_eps"] != rwkv7.HEAD_EPS:
            raise UzaleatError(f"a .pth has no place for head_eps = {values['head_eps']:g}; use --format hf")
        tensors = tensors_of(model, rwkv7.PTH, values, path.parent)
        for part, shape in rwkv7.idle_weights(values).items():
            tensors.append(Tensor(f"blocks.0.att.{part}", shape, partial(iter, [np.zeros(shape, np.float32)])))
        write_pth(path, [dithered(model, one, model.dtype) for one in tensors], model.dtype, model.stamp)
        if not matches_longest(parse_backend(model.tokenizer_json)):
            model.monitor.note("A .pth holds no tokenizer, and this model's is its own. --format hf writes that.")


def _plain(value: object) -> bytes:
    """The steps of a pickle that make a value."""
    return pickle.dumps(value, 2)[2:-1]


def _tuple(*steps: bytes) -> bytes:
    return pickle.MARK + b"".join(steps) + pickle.TUPLE


def _steps(tensors: Sequence[Tensor], dtype: str) -> Iterator[bytes]:
    """A dictionary of tensors, each with a storage of its own."""
    yield pickle.PROTO + b"\x02" + pickle.EMPTY_DICT
    kind, hooks = f"ctorch\n{STORAGES[dtype]}\n".encode(), b"ccollections\nOrderedDict\n" + _tuple() + pickle.REDUCE
    for key, (name, shape, *_) in enumerate(tensors):
        storage = _tuple(_plain("storage"), kind, *map(_plain, (str(key), "cpu", math.prod(shape)))) + pickle.BINPERSID
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        arguments = _tuple(storage, *map(_plain, (0, shape, strides, False)), hooks)
        yield _plain(name) + b"ctorch._utils\n_rebuild_tensor_v2\n" + arguments + pickle.REDUCE + pickle.SETITEM
    yield pickle.STOP


def write_pth(path: Path, tensors: Sequence[Tensor], dtype: str, stamp: str) -> None:
    members = {"data.pkl": _steps(tensors, dtype), "byteorder": iter([b"little"]), "version": iter([b"3\n"])}
    for key, tensor in enumerate(tensors):
        members[f"data/{key}"] = map(np.ndarray.tobytes, map(partial(narrowed, tensor.name, dtype), tensor.pieces()))
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, pieces in members.items():
            # An extra field aligns the member, for mapping. The first holds the stamp, where no checksum covers it.
            member, extra = zipfile.ZipInfo(f"archive/{name}"), b"" if file.tell() else stamp.encode()
            extra += bytes(-(file.tell() + HEADER_BYTES + len(member.filename) + len(extra)) % ALIGNMENT)
            member.extra = b"FB" + struct.pack("<H", len(extra)) + extra
            with archive.open(member, "w", force_zip64=True) as content:
                content.writelines(pieces)
