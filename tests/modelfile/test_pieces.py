"""Tensors pass between buffers and the file a piece at a time. The safetensors library is the oracle of the layout."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.backends.roster import BACKENDS
from uzaleat import UzaleatError
from uzaleat.modelfile import Checkpoint, CheckpointWriter, Content
from uzaleat.modelfile.container import PIECE_BYTES
from uzaleat.modelfile.weights import content_of, load_tensors
from uzaleat.system.memory import peak_megabytes

MODEL = Path("model.uleat")
METADATA = {"uzaleat.format": "1", "uzaleat.facts": "{}"}
pytestmark = pytest.mark.usefixtures("here")
on_both_kinds_of_memory = pytest.mark.parametrize("kind", ["reference", "vulkan"])


def arrays():
    rng, piece = np.random.default_rng(0), PIECE_BYTES // 4
    shapes = [(), (3,), (piece,), (piece + 1,), (7, 3, piece // 9)]
    reals = {f"кот.{shape}": np.array(rng.standard_normal(shape), np.float32) for shape in shapes}
    return reals | {"whole": rng.integers(-(2**31), 2**31, (piece + 5, 2), np.int32)}


def same(first, second):
    described = [{name: (x.dtype, x.shape, x.tobytes()) for name, x in each.items()} for each in (first, second)]
    return described[0] == described[1]


def save(buffers, **more):
    with CheckpointWriter(MODEL) as writer:
        writer.write({}, more | {name: content_of(buffer) for name, buffer in buffers.items()})


@on_both_kinds_of_memory
def test_the_library_reads_what_we_write(kind):
    backend, expected = BACKENDS[kind](), arrays()
    buffers = {name: backend.allocate(values.shape, values.dtype.name) for name, values in expected.items()}
    for name, values in expected.items():
        buffers[name].write(values)
    Path("state").write_bytes(state := np.random.default_rng(1).bytes(PIECE_BYTES + 3))
    save(buffers, state=Content.of_file(Path("state")), empty=np.zeros(0, np.uint8))
    assert same(load_file(MODEL), expected | {"state": np.frombuffer(state, np.uint8), "empty": np.uint8([])})


@on_both_kinds_of_memory
def test_we_read_what_the_library_writes(kind):
    backend, expected = BACKENDS[kind](), arrays()
    save_file(expected | {"unused": np.zeros(3, np.float16)}, MODEL, METADATA)
    buffers = {name: backend.allocate(values.shape, values.dtype.name) for name, values in expected.items()}
    load_tensors(file := Checkpoint(MODEL), buffers)
    assert same({name: buffer.read() for name, buffer in buffers.items()}, expected)
    assert same({name: file.tensor(name, values.dtype.name) for name, values in expected.items()}, expected)


def test_a_number_that_is_not_finite_in_the_last_piece_spoils_no_file():
    buffers = {"w": BACKENDS["reference"]().allocate((PIECE_BYTES,), "float32")}
    save(buffers)
    buffers["w"].write_part(PIECE_BYTES - 1, np.float32([np.inf]))
    with pytest.raises(UzaleatError, match="no longer finite"):
        save(buffers)
    assert not load_file(MODEL)["w"].any()


def test_a_file_that_is_cut_after_it_was_opened():
    save({}, w=np.zeros(100, np.float32))
    file = Checkpoint(MODEL)
    os.truncate(MODEL, MODEL.stat().st_size - 4)
    with pytest.raises(UzaleatError, match="cut off"):
        file.tensor("w", "float32")


def megabytes_to_save_and_load(kind):
    backend = BACKENDS[kind]()
    buffers = {name: backend.allocate((2**12, 2**12), "float32") for name in "ab"}  # 64 MiB each
    for buffer in buffers.values():
        buffer.write(np.float32(1))
    before = peak_megabytes()
    save(buffers)
    load_tensors(Checkpoint(MODEL), buffers)
    return peak_megabytes() - before


@on_both_kinds_of_memory
def test_saving_and_loading_take_a_few_megabytes(kind):
    BACKENDS[kind]()  # skips, without a device
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        assert fresh.submit(megabytes_to_save_and_load, kind).result() < 8
