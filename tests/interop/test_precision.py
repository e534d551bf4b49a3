"""A checkpoint's precision, through importing, running, tuning and exporting."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.interop.checkpoints import USUAL, save_checkpoint
from uzaleat import UzaleatError
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import Header

WIDE = {"hidden_size": 128, "intermediate_size": 72}  # smaller matrices stay in fp32
TUNE = {"steps": 3, "batch": 2, "context": 32, "threads": 1, "sample_every": 0, "precision": "fp32"}
IDS = list(range(5, 45))
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    dtypes = "bfloat16", "float16", "float32"
    return {dtype: save_checkpoint(tmp_path_factory.mktemp(dtype), "llama", dtype, **WIDE) for dtype in dtypes}


@pytest.fixture
def bf16(folders):
    return folders["bfloat16"]


def bits(folder):
    tensors = load_file(f"{folder}/model.safetensors")
    return {name: (x.dtype, x.shape, x.view(torch.uint8).numpy().tobytes()) for name, x in tensors.items()}


def exported(path="model.uleat", out="out", **options):
    uzaleat.load(path).export(out, format="hf", **options)
    return load_file(f"{out}/model.safetensors")


def dtypes(tensors):
    return {str(x.dtype).removeprefix("torch.") for x in tensors.values()}


def in_bf16(path="model.uleat"):
    return set(Header.read(Checkpoint(uzaleat.load(path).path)).quantized)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_an_untouched_import_exports_the_original_to_the_bit(folders, here, dtype):
    uzaleat.import_model(folders[dtype], model="first.uleat")
    uzaleat.import_model("first.uleat")
    facts = uzaleat.load().info()
    assert (facts["dtype"], facts["weights"]) == (dtype, "bf16" if dtype == "bfloat16" else "fp32")
    assert (here / "model.uleat").stat().st_size < (1.1, 2.1)[dtype == "float16"] * (
        folders[dtype] / "model.safetensors"
    ).stat().st_size
    exported()
    assert bits("out") == bits(folders[dtype])
    assert json.loads((here / "out/config.json").read_text())["dtype"] == dtype


@pytest.mark.parametrize("on_vulkan", [False, True])
def test_bf16_gives_the_logits_of_the_same_values_in_fp32(bf16, here, on_vulkan):
    assert dtypes(exported(bf16, "wide", dtype="fp32")) == {"float32"}
    narrow, wide = (
        uzaleat.load(bf16, device=chosen_device().index if on_vulkan else None, precision="fp32"),
        uzaleat.load("wide"),
    )
    assert (narrow.info()["weights"], wide.info()["weights"]) == ("bf16", "fp32")
    expected = wide.logits(IDS)
    np.testing.assert_allclose(narrow.logits(IDS), expected, atol=1e-4 * abs(expected).max())
    greedy = {"temperature": 0, "max_tokens": 8}
    assert narrow.generate("The", **greedy).token_ids == wide.generate("The", **greedy).token_ids


def test_a_matrix_in_fp32_among_those_in_bf16_is_not_rounded(bf16, here, notes):
    tensors = exported(bf16, "mixed")
    tensors[DOWN] = tensors[DOWN].float() * 1.001
    save_file(tensors, "mixed/model.safetensors")
    uzaleat.import_model("mixed")
    assert torch.equal(exported(dtype="float32")[DOWN], tensors[DOWN])
    uzaleat.train(notes, from_="mixed", model="lora.uleat", lora=2, **TUNE)
    assert in_bf16("lora.uleat") == in_bf16() == in_bf16(bf16) - {DOWN} != in_bf16(bf16)


@pytest.mark.parametrize("source", ["folder", pytest.param("file", marks=pytest.mark.full), "the file itself"])
@pytest.mark.full
def test_lora_leaves_the_base_in_bf16_and_learns_what_it_does_in_fp32(bf16, here, notes, source):
    exported(bf16, "wide", dtype="float32")
    expected = uzaleat.train(notes, from_="wide", model="wide.uleat", lora=2, **TUNE)
    uzaleat.import_model(bf16, model="model.uleat" if source == "the file itself" else "base.uleat")
    found = uzaleat.train(notes, from_={"folder": bf16, "file": "base.uleat"}.get(source), lora=2, **TUNE)
    assert found.loss == pytest.approx(expected.loss, 1e-5)
    assert in_bf16() == in_bf16(bf16) and not in_bf16("wide.uleat")
    merged, wanted = exported(dtype="float32"), exported("wide.uleat", "wanted")
    assert all(torch.allclose(merged[name], wanted[name], atol=1e-4) for name in wanted)
    assert dtypes(exported()) == {"bfloat16"}


@pytest.mark.full
def test_a_merged_lora_is_not_rounded_until_it_is_exported(bf16, here, notes):
    uzaleat.train(notes, from_=bf16, model="lora.uleat", lora=2, **TUNE)
    uzaleat.import_model("lora.uleat")
    uzaleat.train(notes, from_="lora.uleat", model="again.uleat", lora=2, **TUNE)
    assert not in_bf16() and not in_bf16("again.uleat")
    merged = exported(dtype="float32")[DOWN]
    assert torch.equal(merged, exported("lora.uleat", "direct", dtype="float32")[DOWN])
    below, rounded = merged.view(torch.int32) >> 16, exported()[DOWN].view(torch.int16)
    assert set((rounded - below).flatten().tolist()) == {0, 1} and not torch.equal(merged.bfloat16().float(), merged)


def test_full_tuning_is_in_fp32_and_exports_as_the_model_came(bf16, here, notes):
    uzaleat.train(notes, from_=bf16, **TUNE)
    assert uzaleat.load().info()["weights"] == "fp32"
    assert dtypes(exported()) == {"bfloat16"}


def test_a_model_of_our_own_exports_in_fp32_unless_told(train):
    train(arch="llama")
    assert dtypes(exported()) == {"float32"}
    for name, dtype in {"bf16": "bfloat16", "fp16": "float16", "float16": "float16"}.items():
        assert dtypes(exported(dtype=name)) == {dtype}
    with pytest.raises(UzaleatError, match="--dtype must be float32, bfloat16 or float16, not 'int4'"):
        exported(dtype="int4")


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "quantize"), [("bfloat16", None), ("bfloat16", "int8"), ("float32", None)])
def test_importing_holds_about_one_tensor(here, monkeypatch, dtype, quantize):
    """NumPy reports its arrays to tracemalloc, and the engine must take no memory at all.

    A tensor is large beside what else is traced, such as the 4 MB that Python takes to grow its table of strings.
    """
    sizes = {"hidden_size": 256, "intermediate_size": 16384, "num_hidden_layers": 3}
    folder = save_checkpoint(here / "big", "llama", dtype, **sizes)
    monkeypatch.delattr("uzaleat.engine.device.Device._allocate")
    tracemalloc.start()
    try:
        uzaleat.import_model(folder, quantize=quantize)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    largest = 4 * 256 * 16384
    assert peak < 3 * largest and 4 * uzaleat.load().info()["parameters"] > 9 * largest


@pytest.mark.full
@pytest.mark.parametrize("family", USUAL)
def test_each_family_loses_nothing_in_bf16(here, family):
    sizes = {"hidden_size": 128} | ({"intermediate_size": 72} if "intermediate_size" in USUAL[family] else {})
    folder = save_checkpoint(
        here / "original", family, "bfloat16", **sizes | ({"num_heads": 16} if family == "mamba2" else {})
    )
    original, found = load_file(folder / "model.safetensors"), exported(folder)
    assert in_bf16(folder) and found.keys() == original.keys()
    assert all(torch.equal(found[name].float(), x.float()) for name, x in original.items())
    exported(folder, "wide", dtype="float32")
    expected = uzaleat.load("wide", threads=1).logits(IDS)
    np.testing.assert_allclose(uzaleat.load(folder, threads=1).logits(IDS), expected, atol=1e-3 * abs(expected).max())
