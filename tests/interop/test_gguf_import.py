"""A GGUF wherever a model is named: its names, its types, what is refused, and that it is only read."""

import json
import random
import shutil
import struct
import tracemalloc
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest

import uzaleat
from tests.interop.checkpoints import CHATML, save_checkpoint, save_tokenizer
from tests.interop.gguf_files import Type, exported, llama_tool, rewritten
from tests.interop.test_hub import NAME, hub  # noqa: F401
from uzaleat import UzaleatError
from uzaleat.gutr import imports
from uzaleat.interop import open_pretrained
from uzaleat.interop.gguf.matrices import KEPT, UNPACKED
from uzaleat.packs import PackError

IDS = [5, 6, 7]
UP, OUR_UP = "blk.0.ffn_up.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """In fp32, with rows as long as a K-quant's block."""
    folder = tmp_path_factory.mktemp("gguf")
    save_checkpoint(folder / "hf", "llama", hidden_size=256, intermediate_size=64, num_hidden_layers=1)
    save_tokenizer(folder / "hf", eos_token="<|endoftext|>", chat_template=CHATML)
    return exported(folder / "hf", folder / "whole.gguf")


@pytest.fixture(scope="module")
def quantized(whole):
    return rewritten(whole, whole.with_name("q.gguf"), {"general.file_type": 2}, kind=Type.Q4_0)


@pytest.fixture
def base(quantized, here, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "ours"))
    return Path(shutil.copy(quantized, "base.gguf"))


def logits_of(name):
    return uzaleat.load(name, threads=1).logits(IDS).tobytes()


def tune(source, **options):
    Path("chats.jsonl").write_text(json.dumps({"prompt": "who", "completion": "me"}) + "\n")
    options = {"lora": 2, "steps": 2, "threads": 1, "sample_every": 0} | options
    return uzaleat.train("chats.jsonl", from_=source, **options)


@pytest.mark.full
def test_it_is_tuned_and_its_matrices_stay_as_they_are(base, weight_bits):
    uzaleat.import_model(base, model="imported.uleat")
    tune(base)
    frozen, tuned = weight_bits("imported.uleat"), weight_bits()
    assert frozen.items() < tuned.items() and logits_of("model.uleat") != logits_of(base)
    facts = uzaleat.load().info()
    assert [facts[key] for key in ("from", "weights", "gguf_type", "dialogue")] == ["base.gguf", "q4_0", "Q4_0", True]
    tune(base.rename("renamed"), steps=3)  # the same command goes on, for the file is known by its content


def test_an_adapter_beside_it_does_not_make_its_folder_a_choice(base):
    tune(base)
    uzaleat.load().export("a-lora.gguf", format="gguf-lora")
    assert logits_of(".") == logits_of(base)


def test_a_name_that_promises_a_gguf_is_not_given_to_a_model_file(base):
    with pytest.raises(UzaleatError, match=r"tuned\.gguf would be no GGUF; name it tuned\.uleat"):
        tune(base, model="tuned.gguf")
    assert not Path("tuned.gguf").exists()
    with pytest.raises(UzaleatError, match=r"tuned\.gguf does not exist$"):
        uzaleat.load("tuned.gguf")
    with pytest.raises(UzaleatError, match="is the model itself"):
        uzaleat.load(base).export(base, format="gguf")


def test_a_file_with_no_ending_a_folder_and_any_shard_name_it(base, quantized):
    expected = logits_of(base)
    Path("folder").mkdir()
    shutil.copy(base, "folder/mmproj-F16.gguf")
    rewritten(quantized.with_name("whole.gguf"), Path("folder/m.gguf"), kind=Type.Q4_0, split_max_tensors=5)
    for name in base.rename("blob"), "folder", "folder/m-00002-of-00003.gguf":
        assert logits_of(name) == expected
    Path("folder/m-00003-of-00003.gguf").unlink()
    with pytest.raises(UzaleatError, match=r"m-00003-of-00003\.gguf is not beside it"):
        uzaleat.load("folder/m-00001-of-00003.gguf")
    with pytest.raises(UzaleatError, match=r"m-00003-of-00003\.gguf; a split model needs all its shards"):
        uzaleat.load("folder")
    shutil.copy("blob", "folder/other.gguf")
    with pytest.raises(UzaleatError, match=r"(?s)several GGUF files; name one.*other\.gguf"):
        uzaleat.load("folder")


def test_a_file_that_changes_is_imported_again(base, whole):
    first = logits_of(base)
    rewritten(whole, base, kind=Type.Q8_0)
    assert logits_of(base) != first and len([*Path("ours/uzaleat/models").iterdir()]) == 1


def test_the_hub_gives_the_type_that_is_named_and_no_other(base, whole, hub, llama, heard):  # noqa: F811
    for path in llama.iterdir():
        path.unlink()
    for name in "m-Q4_0_4_4", "m-UD-Q4_K_M", "m-BF16", "mmproj-Q4_K_M":
        (llama / f"{name}.gguf").write_text("spare")
    shutil.copy(base, llama / "m-Q4_K_M.gguf")
    rewritten(whole, llama / "m.F16.gguf", kind=Type.F16, split_max_tensors=8)
    expected = logits_of(base)
    assert logits_of(f"{NAME}:q4_k_m") == logits_of(f"hf://{NAME}/m-Q4_K_M.gguf") == logits_of(NAME) == expected
    assert open_pretrained(f"{NAME}:F16", heard).dtype == "float16"
    assert hub.fetched == ["m-Q4_K_M.gguf", "m.F16-00001-of-00002.gguf", "m.F16-00002-of-00002.gguf"]
    with pytest.raises(UzaleatError, match=rf"(?s)no GGUF file of the type Q4_0; name one.*{NAME}/m-BF16\.gguf"):
        uzaleat.load(f"{NAME}:Q4_0")

    tune(f"{NAME}:Q4_K_M")
    hub.close()
    tune(f"{NAME}:Q4_K_M", steps=3)
    assert logits_of(f"{NAME}:Q4_K_M") == expected


def test_it_is_never_written_to(base):
    uzaleat.load(base).export("copy.gguf", format="gguf")
    data = Path("copy.gguf").replace(base).read_bytes()  # so it has the stamp of an export from this very path
    Path("soft.uleat").symlink_to(base)
    Path("hard.uleat").hardlink_to(base)
    for name in base, "soft.uleat", "hard.uleat":
        for source in None, base:
            with pytest.raises(UzaleatError, match="is only ever read; to tune it, give it as --from"):
                tune(source, model=name)
        with pytest.raises(UzaleatError, match="left as it is"):
            uzaleat.import_model(base, model=name)
        with pytest.raises(UzaleatError, match="left as it is"):
            uzaleat.load(base).export(name, format="gguf", quantize="q8_0")
    with pytest.raises(UzaleatError, match="left as it is"):
        tune(base, log=base)
    assert base.read_bytes() == data


def random_blocks(kind, rows, columns):
    """Of random bytes, less those whose scale is out of the ordinary."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 256, (rows * columns // block * 100, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(raw, kind)).max(1)
    return raw[(peaks > 0.05) & (peaks < 2)][: rows * columns // block].reshape(rows, -1)


@pytest.mark.parametrize("name", [*sorted(KEPT.keys() - {"F16", "BF16"}), *UNPACKED, "IQ2_XS", "IQ2_S", "IQ1_M"])
def test_each_type_has_the_values_of_the_package(whole, tmp_path, heard, name):
    if name not in Type.__members__ or Type[name] not in gguf.quants._type_traits:
        pytest.skip(f"this version of the package gguf cannot unpack {name}")
    raw = random_blocks(kind := Type[name], 64, 256)
    model = open_pretrained(rewritten(whole, tmp_path / "m.gguf", tensors={UP: (raw, kind)}), heard)
    expected, found = gguf.dequantize(raw, kind), model.read(OUR_UP).T
    peaks = np.abs(expected).reshape(64, -1, 32).max(2).repeat(32, 1)
    bound = 0 if name in KEPT else 2**-11 if name in UNPACKED else 1 / 230  # a scale's rounding, or half a step
    assert (np.abs(found - expected) <= bound * (peaks + 2**-8)).all()  # the least scales are subnormal
    assert (f"{name} as {model.stored[OUR_UP].held.form.upper()}" in heard.notes) == (name not in KEPT)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.type": "adapter"}, {}, "is a LoRA adapter.*--adapter"),
        ({"general.architecture": "clip"}, {}, "sees images"),
        ({"general.architecture": "fal\x1bcon"}, {}, r"'fal\\x1bcon', for which no family is installed.* qwen3,"),
        ({}, {"blk.0.ffn_gate_inp.weight": np.ones((2, 256))}, "is a mixture of experts"),
        ({"llama.block_count": 2**31 - 1}, {}, "2,147,483,647 layers, and only 12 tensors"),
        ({"llama.block_count": 2}, {}, "lacks the tensor blk.1."),
        ({"llama.embedding_length": ...}, {}, "lacks the key llama.embedding_length"),
        ({"llama.embedding_length": [256, 64]}, {}, "llama.embedding_length is no whole number"),
        ({"llama.feed_forward_length": 32}, {}, r"is \[64, 256\], and its keys need \[32, 256\]"),
        ({"llama.attention.head_count": "four"}, {}, "llama.attention.head_count"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv = 8.0"),
        ({"llama.rope.dimension_count": 16}, {}, "llama.rope.dimension_count = 16"),
        ({}, {"blk.0.ffn_up.scale": np.ones(1)}, "the tensor blk.0.ffn_up.scale, which uzaLEAT does not implement"),
        ({}, {"rope_freqs.weight": np.arange(32, 0, -1)}, "rope_freqs|rope_"),
        ({}, {"output_norm.weight": np.full(256, np.nan)}, "not finite"),
    ],
)
def test_what_is_no_model_of_ours_is_refused_by_name(whole, here, keys, tensors, message):
    with pytest.raises(UzaleatError, match=message):
        uzaleat.import_model(rewritten(whole, Path("m.gguf"), keys, tensors))
    assert [*here.iterdir()] == [here / "m.gguf"]


def test_near_misses_are_explained(base):
    Path("pointer.gguf").write_text("version https://example.invalid/spec/v1")
    Path("page.gguf").write_text("<html>")
    Path("cut.gguf").write_bytes(base.read_bytes()[:-1000])
    for name, message in {
        "pointer.gguf": "git lfs pull",
        "page.gguf": "is no GGUF file",
        "cut.gguf": "cut off.*Download or copy it again",
        "absent.gguf": "does not exist",
        "qwen3:4b": "give ollama:qwen3:4b$",
        "hf.co/maker/small:Q8_0": "for the hub's, maker/small:Q8_0$",
    }.items():
        for opened in uzaleat.load, uzaleat.import_model:
            with pytest.raises(UzaleatError, match=message):
                opened(name)


def test_keys_that_llama_cpp_does_without_may_be_absent(whole, tmp_path, heard):
    absent = "attention.key_length", "attention.value_length", "rope.dimension_count", "rope.freq_base"
    keys = {f"llama.{key}": ... for key in absent} | {"llama.vocab_size": 400, "general.file_type": ...}
    model = open_pretrained(rewritten(whole, tmp_path / "m.gguf", keys, {"output.weight": ...}), heard)
    assert model.settings == open_pretrained(whole, heard).settings | {"tied": True} and model.gguf_type == "F32"


def mutated(path, chance):
    """Its bytes, with a few changed: mostly the numbers in its keys and its list of tensors."""
    data, reader = bytearray(path.read_bytes()), gguf.GGUFReader(path)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    spans = [(one.offset, one.offset + sum(part.nbytes for part in one.parts)) for one in fields]
    while True:
        copy = bytearray(data)
        for _ in range(chance.choice([1, 1, 2, 3])):
            start, end = chance.choice([*spans, (reader.data_offset, len(data))])
            number = chance.choice([0, 1, 2, 3, 5, 8, 16, 64, 2**16, 2**31 - 1, 2**32 - 1, 0x7FC00000, 0x7F800000])
            if chance.random() < 0.6:
                struct.pack_into("<I", copy, max(end - chance.choice([4, 4, 4, 8, 12, 20]), 0), number)
            else:
                copy[chance.randrange(start, end)] = chance.choice([0, 1, 255, chance.randrange(256)])
        yield copy[: chance.randrange(len(copy))] if chance.random() < 0.03 else copy


def test_mutations_give_an_error_of_ours_or_finite_weights(quantized, tmp_path, heard, monkeypatch):
    monkeypatch.setattr(imports, "parse_block", cache(imports.parse_block))  # which would take most of the time
    refused, path = 0, tmp_path / "m.gguf"
    for _, data in zip(range(300), mutated(quantized, random.Random(0)), strict=False):
        path.write_bytes(data)
        try:
            model = open_pretrained(path, heard)
            assert all(np.isfinite(model.read(name)).all() for name in model.stored)
        except UzaleatError as error:
            assert type(error) is not PackError and len(str(error)) < 600 and str(error).isprintable()
            refused += 1
    assert 150 < refused < 290


def test_a_matrix_is_imported_some_rows_at_a_time(whole, tmp_path):
    rows = 2**17
    raw = np.tile(random_blocks(Type.Q6_K, 64, 256), (rows // 64, 1)), Type.Q6_K
    tensors = {"token_embd.weight": raw, "output.weight": ...}
    path = rewritten(whole, tmp_path / "m.gguf", tensors=tensors)
    tracemalloc.start()
    try:
        uzaleat.import_model(path, model=tmp_path / "m.uleat")
        assert tracemalloc.get_traced_memory()[1] < raw[0].nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.full
def test_the_shards_of_llama_gguf_split_are_the_whole(base):
    llama_tool("llama-gguf-split", "--split-max-tensors", 5, "--no-tensor-first-split", base, "part")
    assert logits_of(min(Path().glob("part-*"))) == logits_of(base)
