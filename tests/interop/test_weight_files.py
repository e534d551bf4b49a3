"""Tensors are read as torch reads them, from safetensors and from pickles."""

import argparse
import collections
import json
import os
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest

from uzaleat import UzaleatError
from uzaleat.interop import open_pretrained
from uzaleat.interop.hf import weight_files
from uzaleat.interop.hf.weight_files import WeightFile

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_tensor_or_some_of_its_columns_is_read_either_way_round(dtype, tmp_path, monkeypatch):
    from safetensors.torch import save_file

    monkeypatch.setattr(weight_files, "PIECE_BYTES", 200)
    shapes = (7,), (31, 7), (5, 1, 7), (3, 4, 30)
    tensors = {str(shape): torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes}
    save_file(tensors, tmp_path / "weights")
    file = WeightFile(tmp_path / "weights", "weights")
    for name, tensor in tensors.items():
        assert (file.dtype(name), file.shape(name)) == (dtype, tensor.shape)
        np.testing.assert_array_equal(file.read(name), tensor.float(), strict=True)
        np.testing.assert_array_equal(file.read(name, True, slice(2, 5)), tensor.float().numpy()[..., 2:5].T)


BOTH_FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])


def views():
    torch.manual_seed(0)
    whole, state = torch.randn(6, 10, 7), torch.nn.Linear(3, 2).state_dict()
    state |= {"whole": whole, "again": whole, "offset": whole[2:4], "strided": whole[1::2, 3:, ::3]}
    state |= {"permuted": whole.permute(2, 0, 1), "number": whole[1, 2, 3], "row": whole[0, 0].expand(1, 1, 7)}
    state |= {"half": whole.half()[3].T, "brain": torch.nn.Parameter(whole.bfloat16()), "double": whole.double()[1]}
    return state


def opened(path):
    return WeightFile(path, path.name)


@BOTH_FORMATS
@pytest.mark.parametrize("protocol", [2, 5])
def test_pickled_views_are_read_as_torch_has_them(zipped, protocol, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "PIECE_BYTES", 100)
    state, counts = views(), {"ids": torch.arange(5).expand(3, 5), "step": 10**20, "notes": [1.5, None, "a"]}
    saved = state | counts if protocol == 2 else {"state_dict": state | counts, "optimizer": {0: {"m": torch.ones(2)}}}
    torch.save(saved, tmp_path / "a.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    file = opened(tmp_path / "a.pth")
    assert list(file.entries) == [*state, "ids"]
    assert [file.dtype(name) for name in ("whole", "half", "brain")] == ["float32", "float16", "bfloat16"]
    for name, tensor in state.items():
        expected = tensor.detach().float().numpy()
        np.testing.assert_array_equal(file.read(name), expected, strict=True)
        np.testing.assert_array_equal(np.concatenate([*file.pieces(name)], None), expected.ravel())
        if expected.ndim:
            np.testing.assert_array_equal(file.read(name, True, slice(1, 3)), expected[..., 1:3].T, strict=True)


def test_a_pickled_tensor_is_read_in_pieces(tmp_path):
    torch.save({"a": torch.randn(700, 6000).bfloat16().T}, tmp_path / "a.pth")
    tracemalloc.start()
    values = opened(tmp_path / "a.pth").read("a", columns=slice(100, 400))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values.shape == (6000, 300) and peak < values.nbytes + 2**22


def test_pickled_shards_open_as_safetensors_do_and_those_come_first(llama, heard):
    from safetensors.torch import load_file

    tensors, expected = load_file(llama / "model.safetensors"), open_pretrained(llama, heard)
    shards = {name: f"part-{number % 2}.bin" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({name: -tensors[name] for name in tensors if shards[name] == shard}, llama / shard)
    (llama / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    both = open_pretrained(llama, heard)
    (llama / "model.safetensors").unlink()
    pickled = open_pretrained(llama, heard)
    for name in tensors:
        np.testing.assert_array_equal(both.read(name), expected.read(name))
        np.testing.assert_array_equal(pickled.read(name), -expected.read(name))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@BOTH_FORMATS
def test_all_but_tensors_and_dictionaries_is_refused_and_nothing_runs(zipped, tmp_path):
    for saved, message in [
        ({"a": torch.ones(1), "b": MakesFolder(tmp_path / "made")}, r"more than tensors .*'posix\.mkdir'"),
        ({"a": torch.ones(1), "b": argparse.Namespace()}, "argparse.Namespace.*state_dict"),
        (torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        ([torch.ones(1)], "holds no dictionary of tensors"),
        ({"a": torch.ones(1).expand(10**6, 10**6)}, "a view that repeats its numbers"),
        ({"a": torch.ones(0, 2**40)}, "a is empty"),
        ({"a": torch.ones(2)._neg_view()}, "negated"),
        ({"a": torch.ones(2, dtype=torch.int8)}, "a as I8"),
    ]:
        torch.save(saved, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
        with pytest.raises(UzaleatError, match=message):
            opened(tmp_path / "a.pth").read("a")
    assert not (tmp_path / "made").exists()


def zip_of(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def members_of(saved, path):
    torch.save(saved, path)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


DOUBLING = b")q\x00" + b"h\x00h\x00\x86q\x00" * 200  # a tuple of 2**200 leaves
ABSURD = {
    "a text of exabytes": (b"\x8d" + (2**62).to_bytes(8, "little"), "damaged"),
    "a far place in the memo": (b"Nr\xff\xff\xff\xff.", "no dictionary"),
    "deep nesting": (b"N" + b"\x85" * 100_000 + b".", "no dictionary"),
    "a key that never hashes": (DOUBLING + b"}h\x00Ns.", "no dictionary"),
    "such a name": (DOUBLING + b"h\x00\x93.", "damaged"),
    "such a storage": (DOUBLING + b"(" + b"h\x00" * 5 + b"tQ.", "damaged"),
    "a dictionary within itself": (b"}q\x00X\x05\x00\x00\x00modelh\x00s.", "no dictionary"),
    "an instance": (b"(ios\nmkdir\n.", "more than tensors .*INST"),
    "too many steps": (b"(" * (2**20 + 1), "over 1,048,576 steps"),
    "too long": (b"N" * (2**22 + 1), "limit of 4 MiB"),
}


@pytest.mark.parametrize("case", ABSURD)
def test_an_absurd_pickle_is_refused(case, tmp_path):
    program, message = ABSURD[case]
    with pytest.raises(UzaleatError, match=message):
        opened(zip_of(tmp_path / "a.pth", {"a/data.pkl": program}))


def test_other_zips_and_pickles_are_explained(tmp_path):
    members = members_of({"a": torch.ones(4)}, path := tmp_path / "a.pth")
    np.testing.assert_array_equal(opened(zip_of(path, members)).read("a"), np.ones(4))
    for arguments, message in [
        ((members, zipfile.ZIP_DEFLATED), "compressed"),
        ((members | {"a/byteorder": b"big"},), "big-endian"),
        ((members | {"a/data/0": bytes(12)},), "damaged"),
        (({"model.pth": b""},), "unpack it first"),
        (({f"{number:60000}": b"" for number in range(80)},), "limit of 4 MiB"),
    ]:
        with pytest.raises(UzaleatError, match=message):
            opened(zip_of(path, *arguments))
    path.write_bytes(pickle.dumps(collections.OrderedDict(a=1)))
    with pytest.raises(UzaleatError, match=r"none that torch.save wrote"):
        opened(path)


def mutated(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 5])):
        at, other, count = draw.randrange(len(data) + 1), draw.randrange(len(data) + 1), draw.choice([1, 1, 2, 4, 8])
        new = draw.choice([draw.randbytes(count), b"\xff" * count, bytes(count), data[other : other + count]])
        data[at : at + draw.choice([count, count, count, 0, 30, len(data)])] = new
    return data


@pytest.mark.parametrize("count", [400, pytest.param(30_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("part", ["zip", "its pickle", "before torch 1.6"])
def test_a_mutated_file_is_read_or_refused(part, count, tmp_path):
    whole, path, draw, outcomes = torch.ones(2, 3), tmp_path / "a.pth", random.Random(part), collections.Counter()
    state = torch.nn.Linear(1, 1, bias=False).state_dict() | {"a": whole, "b": whole.T[1:], "c": whole.bfloat16()}
    members = members_of(state, path)
    torch.save(state, path, _use_new_zipfile_serialization="1.6" not in part)
    data = members["a/data.pkl"] if part == "its pickle" else path.read_bytes()
    for _ in range(count):
        if part == "its pickle":
            zip_of(path, members | {"a/data.pkl": mutated(data, draw)})
        else:
            path.write_bytes(mutated(data, draw))
        try:
            file = opened(path)
            assert all(file.read(name).size <= whole.numel() for name in file.entries)
            outcomes["read"] += 1
        except UzaleatError as error:
            assert str(error).startswith("a.pth ") and len(str(error)) < 2000
            outcomes["damaged" if "damaged" in str(error) else "refused"] += 1
    assert len(outcomes) == 3
