"""Each family read from GGUF, beside transformers, the package gguf and llama.cpp."""

import numpy as np
import pytest

import uzaleat
from tests.interop import encoders
from tests.interop.checkpoints import DECODERS, VOCAB, letters, save_checkpoint, save_tokenizer
from tests.interop.gguf_files import Type, exported, keys_in, llama_tool, rewritten, values_in
from tests.interop.peers import llama_cpp, transformers_logits, transformers_model
from tests.interop.rwkv_checkpoints import save_rwkv7
from tests.interop.test_decoders import CASES, IDS, IN_LLAMA_CPP
from uzaleat.engine import quantization
from uzaleat.interop import export, open_pretrained

QUICK = ("llama, llama3",)
ALL = ["gpt2", *DECODERS, *IN_LLAMA_CPP]


def in_full(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.full)


def widened(case, hidden):
    """So that its matrices are large, and their rows are whole blocks."""
    family, head = case.partition(",")[0], hidden // 4
    own = {
        "gpt2": {},
        "mamba2": {"head_dim": hidden // 2},
        "lfm2": {"intermediate_size": hidden, "block_auto_adjust_ff_dim": False},
        "qwen3_5_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4},
        "gemma3_text": {"head_dim": head, "query_pre_attn_scalar": head},
        "gemma4_text": {"head_dim": head, "global_head_dim": 2 * head, "hidden_size_per_layer_input": hidden},
        **{name: {"head_dim": head} for name in ("qwen3", "mistral", "ministral3")},
    }
    return {"hidden_size": hidden} | ({} if family == "gpt2" else {"intermediate_size": hidden}) | own.get(family, {})


def checkpoint(folder, case, **options):
    save_checkpoint(folder, case.partition(",")[0], **CASES.get(case, {}) | options)
    save_tokenizer(folder, letters(), eos_token="<|endoftext|>")
    return folder


def logits_of(source, path):
    uzaleat.import_model(source, model=path)
    return uzaleat.load(path, threads=1).logits(IDS)


def assert_same_tensors(one, other):
    """But for the rounding of what is held as 1 + w or as a logarithm."""
    one, other = values_in(one), values_in(other)
    assert one.keys() == other.keys()
    for name, values in one.items():
        np.testing.assert_allclose(
            other[name],
            values,
            rtol=0 if min(values.shape) >= 32 < values.size // 32 else 1e-6,
            atol=1e-7 * (values.ndim == 1),
            err_msg=name,
        )


@pytest.mark.parametrize("case", [case if case in QUICK else in_full(case) for case in ALL])
def test_logits_are_those_of_transformers_and_a_second_export_is_the_first(case, tmp_path, heard):
    folder = checkpoint(tmp_path / "hf", case)
    expected = transformers_logits(transformers_model(folder), IDS)[:, : VOCAB - 10]
    first = exported(folder, tmp_path / "a.gguf")
    np.testing.assert_allclose(logits_of(first, tmp_path / "m.uleat"), expected, rtol=0, atol=1e-4)
    second = exported(first, tmp_path / "b.gguf")
    assert_same_tensors(first, second)
    one, other = ({key: x for key, x in keys_in(path).items() if key != "uzaleat.stamp"} for path in (first, second))
    assert one == other


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        in_full("llama", Type.Q4_1),
        in_full("qwen3_5_text", Type.Q8_0),
        ("gemma4_text", Type.Q5_0),
        in_full("gpt2", Type.Q4_0),
        ("granite", Type.F16),
        in_full("gemma4_text", Type.BF16),
    ],
)
def test_matrices_keep_the_values_of_the_file(case, kind, tmp_path, heard):
    whole = exported(checkpoint(tmp_path / "hf", case, **widened(case, 128)), tmp_path / "a.gguf")
    model = open_pretrained(path := rewritten(whole, tmp_path / "q.gguf", kind=kind), heard)
    assert {one.held.form for one in model.stored.values()} == {kind.name.lower()}
    assert_same_tensors(path, exported(path, tmp_path / "b.gguf"))
    uzaleat.import_model(path, model=tmp_path / "m.uleat")
    assert uzaleat.load(tmp_path / "m.uleat").info()["weights"] == kind.name.lower()
    uzaleat.load(tmp_path / "m.uleat").export(tmp_path / "c.gguf", format="gguf", dtype="float32")
    assert_same_tensors(path, tmp_path / "c.gguf")
    if case == "qwen3_5_text":
        assert "model.layers.0.linear_attn.out_proj.weight" in model.stored
        export(model, "hf", tmp_path / "out", None, heard, "float32")
        expected = transformers_logits(transformers_model(tmp_path / "out"), IDS)
        unpacked = logits_of(tmp_path / "b.gguf", tmp_path / "whole.uleat")
        np.testing.assert_allclose(unpacked, expected, rtol=0, atol=2e-3)


def fused(path, into, *parts):
    """Changes for `rewritten`: in each layer that has those tensors, one with all their rows."""
    tensors, changes = values_in(path), {}
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        names = [name.replace(parts[0], part) for part in parts]
        changes |= dict.fromkeys(names, ...)
        changes[name.replace(parts[0], into)] = np.concatenate([*map(tensors.get, names)])
    return changes


def test_fused_tensors_and_listed_layers_are_read_as_llama_cpps_converter_writes_them(tmp_path):
    case = "qwen3_5_text"
    first = exported(checkpoint(tmp_path / "hf", case, **widened(case, 128)), tmp_path / "a.gguf")
    tensors = fused(first, "attn_qkv_gate", "attn_qkv", "attn_gate")
    tensors |= fused(first, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    tensors |= fused(first, "attn_qkv", "attn_q", "attn_k", "attn_v")
    keys = {"qwen35.attention.recurrent_layers": [True, True, True, False], "qwen35.full_attention_interval": 2}
    apart = rewritten(first, tmp_path / "apart.gguf", kind=Type.Q8_0)
    joined = rewritten(first, tmp_path / "joined.gguf", keys, tensors, kind=Type.Q8_0)
    assert_same_tensors(apart, exported(joined, tmp_path / "b.gguf"))


@pytest.mark.full
@pytest.mark.parametrize("case", ["gpt2", *DECODERS])
def test_what_llama_quantize_makes_runs_as_in_transformers_and_llama_cpp(case, tmp_path, heard, monkeypatch):
    import torch

    theirs = transformers_model(folder := checkpoint(tmp_path / "hf", case, **widened(case, 256)))
    with torch.no_grad():  # at this width, larger weights would blow up every rounding
        for weight in theirs.parameters():
            weight *= 0.25 if weight.ndim == 2 else 1
    theirs.save_pretrained(folder)
    small = "--tensor-type", "ssm_(alpha|beta)=f32"  # we unpack them, and llama.cpp then rounds less
    llama_tool(
        "llama-quantize", *small, exported(folder, tmp_path / "a.gguf"), path := tmp_path / "q.gguf", "Q4_K_M", 1
    )
    model = open_pretrained(path, heard)
    assert model.gguf_type == "Q4_K_M" and "q4_k" in {one.held.form for one in model.stored.values()}
    assert_same_tensors(path, whole := exported(path, tmp_path / "b.gguf"))

    export(model, "hf", tmp_path / "out", None, heard, "float32")
    expected = transformers_logits(transformers_model(tmp_path / "out"), IDS)
    np.testing.assert_allclose(logits_of(whole, tmp_path / "whole.uleat"), expected, rtol=0, atol=1e-3)
    multiply = quantization.quantized_matmul  # as in training, where activations are not rounded to 8 bits
    monkeypatch.setattr(quantization, "quantized_matmul", lambda *arguments: multiply(*arguments[:-1], False))
    np.testing.assert_allclose(logits_of(path, tmp_path / "m.uleat"), expected, rtol=0, atol=1e-3)

    uzaleat.load(tmp_path / "m.uleat").export(tmp_path / "again.gguf", format="gguf")
    assert_same_tensors(path, tmp_path / "again.gguf")
    replies = []
    for file in path, tmp_path / "again.gguf":
        with llama_cpp(file, 256) as peer:
            replies.append(peer.greedy(IDS[:23], 16)["tokens"])
    assert replies[0] == replies[1]


@pytest.mark.parametrize("model_type", ["bert", *map(in_full, encoders.ENCODERS[1:])])
def test_an_encoder_has_the_hidden_states_of_transformers(model_type, tmp_path):
    folder = encoders.save_encoder(tmp_path / "hf", model_type)
    path = exported(folder, tmp_path / "a.gguf")
    if model_type != "xlm-roberta":  # whose normalizer the package does not write back
        path = rewritten(path, tmp_path / "cls.gguf", {f"{keys_in(path)['general.architecture']}.pooling_type": 2})
    model, ids = uzaleat.load(path, threads=1), IDS[:20]
    expected = encoders.hidden_states(encoders.loaded(folder), ids)
    np.testing.assert_allclose(model.hidden_states([ids])[0], expected, rtol=0, atol=1e-4)
    pooled = expected.mean(0) if model_type == "xlm-roberta" else expected[0]
    np.testing.assert_allclose(model.embed([ids])[0], pooled / np.linalg.norm(pooled), rtol=0, atol=1e-4)
    assert not model.info()["has_head"]


@pytest.mark.full
def test_rwkv7_is_as_from_its_own_file(tmp_path):
    save_rwkv7(tmp_path / "rwkv")
    first = exported(source := tmp_path / "rwkv" / "tiny.st", tmp_path / "a.gguf")
    # llama.cpp's converter keeps axes of length 1, and copies the first layer's idle weights
    tensors = values_in(first)
    changed = {"blk.1.time_mix_w0.weight": tensors["blk.1.time_mix_w0.weight"][None, None]}
    changed["blk.0.time_mix_v1.weight"] = tensors["blk.0.time_mix_a1.weight"]
    found = logits_of(rewritten(first, tmp_path / "b.gguf", tensors=changed), tmp_path / "b.uleat")
    np.testing.assert_array_equal(found, logits_of(source, tmp_path / "a.uleat")[:, : found.shape[1]])
