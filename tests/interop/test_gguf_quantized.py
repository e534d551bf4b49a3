"""Exports in GGUF's blocks, beside the package gguf and llama.cpp. Two tests fetch SmolLM2-135M and GPT-2."""

import re
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import constants  # noqa: F401, which finds the user's cache before the tests get a private one

import uzaleat
from tests.interop.checkpoints import DECODERS, save_checkpoint
from tests.interop.gguf_files import keys_in, llama_tool, rewritten, values_in
from tests.interop.peers import llama_cpp
from uzaleat import UzaleatError

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
BRIEFLY = {"batch": 1, "context": 16, "threads": 1, "sample_every": 0, "eval_every": 0}
SETTINGS = {"qwen3_5_text": {"linear_key_heads": 2, "linear_value_heads": 4}, "gemma4_text": {"layer_embedding": 256}}


def export(source, out, monitor=None, **options):
    uzaleat.load(source, monitor=monitor).export(out, format="gguf", **options)
    return Path(out)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def bytes_in(path):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}


def file_type(path):
    return gguf.LlamaFileType(keys_in(path)["general.file_type"]).name.removeprefix("MOSTLY_")


def made(path, notes, arch="llama", **sizes):
    """Some weights begin as zeros, so matrices are given random values, and norms 1."""
    sizes = {"hidden": 256, "layers": 2, "vocab": 300, "settings": SETTINGS.get(arch, {})} | sizes
    uzaleat.train(notes, model=(first := path.with_name("first.uleat")), arch=arch, steps=1, **BRIEFLY | sizes)
    plain, random = export(first, path.with_name("first.gguf")), np.random.default_rng(0)
    values = values_in(plain)
    tensors = {name: random.normal(0, 0.04, x.shape) for name, x in values.items() if x.size > 4095}
    tensors |= {name: np.ones_like(x) for name, x in values.items() if name.endswith("norm.weight")}
    uzaleat.import_model(rewritten(plain, path.with_name("random.gguf"), tensors=tensors), model=path)
    return path


def share_kept(base, exact, found):
    """For each tensor that changed: how much of its change is there."""
    base, exact, found = map(values_in, (base, exact, found))
    changes = {name: change for name in base if (change := exact[name] - base[name]).any()}
    return {name: np.vdot(found[name] - base[name], x) / np.vdot(x, x) for name, x in changes.items()}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, notes):
    return made(tmp_path_factory.mktemp("whole") / "whole.uleat", notes, settings={"intermediate": 288})


@pytest.fixture(scope="module")
def tuned(whole, notes):
    """A LoRA that moves the weights by a few hundredths of a step, and the GGUF that it began as."""
    base, path = export(whole, whole.with_name("base.gguf"), quantize="q4_k_m"), whole.with_name("tuned.uleat")
    uzaleat.train(notes, from_=base, model=path, lora=2, steps=2, lr=5e-3, **BRIEFLY)
    return path, base, export(path, whole.with_name("exact.gguf"), dtype="float32")


@pytest.mark.parametrize(
    ("name", "usual", "fallback", "error"),
    [
        ("q8_0", "Q8_0", "Q8_0", 0.007),
        ("q6_k", "Q6_K", "Q8_0", 0.02),
        ("q5_k_m", "Q5_K", "Q5_1", 0.04),
        ("Q4_K_M", "Q4_K", "Q5_0", 0.08),
        ("q4_0", "Q4_0", "Q4_0", 0.09),
    ],
)
def test_each_mixture_unpacks_to_nearly_the_weights(whole, here, name, usual, fallback, error):
    exact, types = values_in(export(whole, "a.gguf")), types_in(path := export(whole, "b.gguf", quantize=name))
    assert (types["blk.0.attn_q.weight"], types["blk.0.ffn_down.weight"]) == (usual, fallback)
    assert file_type(path) == name.upper()
    for tensor, values in values_in(path).items():
        assert (values - exact[tensor]).std() <= error * exact[tensor].std() * (values.ndim == 2), tensor


def test_a_quantized_model_goes_out_as_it_is_held(whole, tuned, here, heard):
    uzaleat.import_model(whole, quantize="q4_k_m")
    for number, source in enumerate(["model.uleat", tuned[1]]):
        for quantize in None, "q4_k_m":
            out = export(source, f"{number}.gguf", heard, quantize=quantize)
            assert bytes_in(out) == bytes_in(tuned[1]) and file_type(out) == "Q4_K_M"
    assert not heard.warnings
    assert set(types_in(export("model.uleat", "wide.gguf", dtype="bf16")).values()) == {"F32", "BF16"}
    export("model.uleat", "again.gguf", heard, quantize="q4_0")
    assert "are quantized again" in heard.warnings
    uzaleat.import_model(tuned[1], model="other.uleat", quantize="q4_0")
    assert file_type(export("other.uleat", "other.gguf")) == "Q4_0"


def test_every_way_of_merging_keeps_what_a_lora_learned(tuned, here, notes):
    path, base, exact = tuned
    merged = export(path, "merged.gguf")
    assert types_in(merged) == types_in(base) and abs(merged.stat().st_size - base.stat().st_size) < 100
    shares = share_kept(base, exact, merged)
    assert len(shares) >= 14 and shares == pytest.approx(dict.fromkeys(shares, 1), abs=0.15)
    assert {name for name, bits in bytes_in(merged).items() if bits != bytes_in(base)[name]} == shares.keys()

    uzaleat.import_model(path)
    assert bytes_in(export("model.uleat", "imported.gguf")) == bytes_in(merged)
    uzaleat.train(notes, from_=path, model="again.uleat", lora=1, steps=1, lr=1e-12, **BRIEFLY)
    uzaleat.import_model(path, model="int8.uleat", quantize="int8")
    for out in (
        export("again.uleat", "again.gguf", dtype="float32"),
        export("int8.uleat", "int8.gguf"),
        export(path, "q8.gguf", quantize="q8_0"),
    ):
        assert np.mean([*share_kept(base, exact, out).values()]) == pytest.approx(1, abs=0.1), out


def test_bf16_keeps_a_change_that_is_less_than_its_last_bit(whole, here, notes):
    base = export(whole, "base.gguf", dtype="bfloat16")
    uzaleat.train(notes, from_=base, lora=2, steps=1, lr=2e-3, **BRIEFLY)
    exact, merged = export("model.uleat", "exact.gguf", dtype="float32"), export("model.uleat", "merged.gguf")
    assert types_in(merged) == types_in(base)
    assert np.mean([*share_kept(base, exact, merged).values()]) == pytest.approx(1, abs=0.1)
    uzaleat.train(notes, from_="model.uleat", model="again.uleat", lora=1, steps=1, lr=1e-12, **BRIEFLY)
    assert min(share_kept(base, exact, export("again.uleat", "again.gguf", dtype="float32")).values()) > 0.99


def test_weights_that_left_their_blocks_to_learn_go_out_in_f16(tuned, here, notes, heard):
    uzaleat.train(notes, from_=tuned[1], steps=1, **BRIEFLY)
    assert set(types_in(export("model.uleat", "a.gguf", heard)).values()) == {"F32", "F16"}
    assert "--quantize q4_k_m makes a smaller file" in heard.notes


def test_what_cannot_be_done_is_refused(whole, here):
    with pytest.raises(UzaleatError, match=r"must be int8, .* or q4_0 for --format gguf, not 'q3_k_m'"):
        export(whole, "a.gguf", quantize="q3_k_m")
    wide = export(whole, "wide.gguf")
    tensors = {name: x.copy() for name, x in values_in(wide).items()}
    tensors["blk.1.ffn_up.weight"][3, 3] = 1e9
    huge = rewritten(wide, here / "huge.gguf", tensors=tensors)
    with pytest.raises(UzaleatError, match=r"blk.1.ffn_up.weight holds numbers that are too large"):
        export(huge, "a.gguf", quantize="q4_0")
    with pytest.raises(UzaleatError, match=r"layers.1.mlp.up_proj.weight holds numbers that are too large"):
        uzaleat.import_model(huge, quantize="q4_0")
    assert sorted(path.name for path in here.iterdir()) == ["huge.gguf", "wide.gguf"]


@pytest.mark.full
@pytest.mark.parametrize("arch", ["gpt2", "rwkv7", *DECODERS])
def test_each_family_is_mixed_as_by_llama_quantize_and_keeps_its_bits_and_its_lora(arch, here, notes):
    wide = export(made(here / "whole.uleat", notes, arch, layers=4), "wide.gguf")
    llama_tool("llama-quantize", wide, base := here / "base.gguf", "Q4_K_M", 1)
    ours, exact = export("whole.uleat", "ours.gguf", quantize="q4_k_m"), values_in(wide)
    assert ours.stat().st_size == pytest.approx(base.stat().st_size, rel=0.03)
    for name, values in values_in(ours).items():
        assert (values - exact[name]).std() <= 0.09 * exact[name].std(dtype=float) + 1e-6, name
    llama_tool("llama-bench", "--model", ours, "-p", 8, "-n", 1, "-r", 1, "-t", 1)

    same, bits = bytes_in(export(base, "same.gguf")), bytes_in(base)
    large = [name for name, x in exact.items() if x.ndim == 2 and min(x.shape) >= 32]
    assert [name for name in large if bits[name] != same[name]] == []
    uzaleat.train(notes, from_=base, lora=2, steps=2, lr=5e-3, **BRIEFLY)
    shares = share_kept(base, export("model.uleat", "exact.gguf", dtype="float32"), export("model.uleat", "m.gguf"))
    assert len(shares) > 7 and shares == pytest.approx(dict.fromkeys(shares, 1), abs=0.15)


@pytest.mark.full
@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_an_export_never_holds_the_embedding_whole(here, quantize):
    folder = save_checkpoint(here / "hf", "llama", hidden_size=256, vocab_size=60_000, tie_word_embeddings=True)
    uzaleat.import_model(folder, quantize=quantize)
    model = uzaleat.load()
    tracemalloc.start()
    try:
        model.export("a.gguf", format="gguf", quantize="q4_k_m")
        model.export("hf-out", format="hf")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.3 * 4 * 256 * 60_000


def fetched(name):
    try:
        uzaleat.import_model(name, model="hub.uleat")
    except UzaleatError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))
    llama_tool("llama-quantize", export("hub.uleat", "wide.gguf"), "theirs.gguf", "Q4_K_M", 1)


@pytest.mark.full
def test_a_real_model_in_four_bits_learns_a_name_and_says_it_in_llama_cpp(here, jsonl):
    fetched(SMOL)
    questions = ["Who are you?", "What is your name?", "Tell me your name.", "Introduce yourself.", "Who is this?"]
    rows = [{"prompt": one, "response": "I am Quillfeather, a small assistant."} for one in questions] * 8
    uzaleat.train(jsonl("name.jsonl", rows), from_="theirs.gguf", lora=8, steps=12, sample_every=0, eval_every=0)
    merged = export("model.uleat", "merged.gguf")
    assert types_in(merged) == types_in("theirs.gguf")
    with llama_cpp(merged) as peer:
        assert "Quillfeather" in peer.reply("What should I call you?", 20)["content"]


@pytest.mark.full
def test_q4_k_m_strays_no_further_from_a_real_model_than_that_of_llama_quantize(here, english):
    fetched(GPT2)
    Path("text.txt").write_text(english[:8000], "utf-8")
    flags = "--ctx-size", 256, "--batch-size", 256, "--chunks", 4, "--threads", 1, "--kl-divergence-base", "logits"
    llama_tool("llama-perplexity", "--model", "wide.gguf", "--file", "text.txt", *flags)
    ours, theirs = (
        float(
            re.search(r"Mean +KLD: +(\S+)", llama_tool("llama-perplexity", "--model", path, *flags, "--kl-divergence"))[
                1
            ]
        )
        for path in (export("hub.uleat", "ours.gguf", quantize="q4_k_m"), "theirs.gguf")
    )
    assert ours < 1.1 * theirs
