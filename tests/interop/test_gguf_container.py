"""GGUF's container and blocks, against the package gguf."""

import random
import struct

import gguf
import numpy as np
import pytest

from tests.graph.blocks import random_blocks
from uzaleat.errors import UzaleatError
from uzaleat.graph.formats import FORMATS
from uzaleat.graph.quantization import QuantizedLayout
from uzaleat.interop.gguf.blocks import BLOCK_TYPES, blocks_of, bytes_of
from uzaleat.interop.gguf.container import GgufFile, is_gguf

WORDS = ["", "é\0", "長" * 400_000, *map(str, range(90_000))]  # several of the parser's buffers
MATRIX = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
Q8 = gguf.GGMLQuantizationType.Q8_0


@pytest.mark.parametrize("form", BLOCK_TYPES)
def test_any_bytes_unpack_to_the_values_of_the_package_and_pack_again(form):
    kind = gguf.GGMLQuantizationType[form.upper()]
    assert gguf.GGML_QUANT_SIZES[kind] == BLOCK_TYPES[form][:2]
    raw = np.random.default_rng(1).integers(256, size=(37, 3 * BLOCK_TYPES[form].size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(raw, kind)
    blocks, finite = blocks_of(form, raw), np.isfinite(expected)
    assert finite.mean() > 0.8
    assert np.array_equal(blocks.values(FORMATS[form])[finite].view(np.uint32), expected[finite].view(np.uint32))
    assert np.array_equal(bytes_of(form, blocks), raw)


def test_columns_that_only_fill_a_panel_are_left_out():
    blocks = random_blocks(QuantizedLayout("q5_1", 3, 96))
    values = gguf.dequantize(bytes_of("q5_1", blocks, 96), gguf.GGMLQuantizationType.Q5_1)
    assert np.array_equal(values, blocks.values(FORMATS["q5_1"])[:, :96])


def write(path, words=("a", "b"), **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("words", list(words))
    writer.add_array("numbers", [3, -4])
    writer.add_float32("eps", 1e-5)
    writer.add_bool("yes", True)
    writer.add_uint64("large", 2**40)
    writer.add_tensor("plain", MATRIX)
    writer.add_tensor("blocks", gguf.quantize(MATRIX, Q8), raw_dtype=Q8)
    writer.add_tensor("halves", MATRIX[0].astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_keys_and_rows_are_read(tmp_path):
    file = GgufFile(path := write(tmp_path / "blob", WORDS), "it")
    assert is_gguf(path) and not is_gguf(tmp_path) and not is_gguf(tmp_path / "absent")
    assert file.keys.pop("numbers").tolist() == [3, -4]
    assert file.keys == {"general.architecture": "llama", "words": WORDS, "eps": 1e-5, "yes": True, "large": 2**40}
    assert [(t.type, t.shape) for t in file.tensors.values()] == [("F32", (5, 64)), ("Q8_0", (5, 64)), ("F16", (64,))]
    assert np.array_equal(file.tensors["plain"].values(slice(1, 4)), MATRIX[1:4])
    assert np.array_equal(file.tensors["blocks"].read(slice(3, 16)), gguf.quantize(MATRIX[3:], Q8))


def test_any_shard_names_them_all(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    paths = sorted(tmp_path.iterdir())
    for path in paths:
        file = GgufFile(path, "it")
        assert file.paths == paths and len(paths) == 3 and file.keys["yes"]
        assert np.array_equal(file.tensors["halves"].values()[0], MATRIX[0].astype(np.float16))
    paths[2].write_bytes(paths[1].read_bytes())
    with pytest.raises(UzaleatError, match=r"m-00003-of-00003\.gguf is not shard 3 of 3"):
        GgufFile(paths[0], "it")
    with pytest.raises(UzaleatError, match="found by their names"):
        GgufFile(paths[1].rename(tmp_path / "other.gguf"), "it")
    with pytest.raises(UzaleatError, match=r"m-00002-of-00003\.gguf is not beside it"):
        GgufFile(paths[0], "it")


@pytest.mark.parametrize(
    ("after", "skip", "written", "error"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, struct.pack("<I", 1), "of version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "count of tensors is 1,152,"),
        (b"GGUF", 12, struct.pack("<Q", 2**31), "count of keys"),
        (b"words", 8, struct.pack("<Q", 2**40), "length of the key words"),
        (b"words", 8, struct.pack("<Q", 2**20), "ends within the key words"),
        (b"words", 16, struct.pack("<Q", 2**63), "ends within the key words"),
        (b"words", 4, struct.pack("<I", 9), "unknown type 9"),
        (b"yes", -3, b"eps", "'eps' twice"),
        (b"plain", 0, struct.pack("<I", 5), "axes of the tensor plain"),
        (b"plain", 12, struct.pack("<Q", 6), "plain and blocks overlap"),
        (b"plain", 12, struct.pack("<Q", 0), r"shape \[0, 64\]"),
        (b"plain", 20, struct.pack("<I", 99), "unknown type 99"),
        (b"plain", 24, struct.pack("<Q", 4), "multiple of 32"),
        (b"blocks", 4, struct.pack("<Q", 48), "Q8_0 cannot have"),
        (b"halves", 4, struct.pack("<Q", 2**62), "its tensors need"),
        (b"halves", -6, b"blocks", "blocks twice"),
    ],
)
def test_damage_is_named(tmp_path, after, skip, written, error):
    data = bytearray((path := write(tmp_path / "m.gguf")).read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(written)] = written
    path.write_bytes(data)
    with pytest.raises(UzaleatError, match=error):
        GgufFile(path, "it")


def test_a_file_that_is_cut_anywhere_is_refused_even_once_it_is_open(tmp_path):
    data = (path := write(tmp_path / "m.gguf")).read_bytes()
    opened = GgufFile(path, "it")
    for length in [*range(4, 400), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(UzaleatError, match="cut off"):
            GgufFile(path, "it")
    with pytest.raises(UzaleatError, match="ends within the tensor halves"):
        opened.tensors["halves"].read()


def test_mutations_give_an_error_of_ours_or_finite_values(tmp_path):
    data, chance, refused = (path := write(tmp_path / "m.gguf")).read_bytes(), random.Random(0), 0
    for _ in range(600):
        mutated = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            mutated[chance.randrange(400)] = chance.choice([0, 1, 127, 255, chance.randrange(256)])
        path.write_bytes(mutated)
        try:
            assert all(np.isfinite(tensor.values()).all() for tensor in GgufFile(path, "it").tensors.values())
        except UzaleatError:
            refused += 1
    assert 200 < refused < 600
