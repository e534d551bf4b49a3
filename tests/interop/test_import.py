"""Checkpoints that transformers saved give its logits here, and those that would not are refused."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.interop.checkpoints import CONTEXT, VOCAB, edit, save_checkpoint
from tests.interop.peers import transformers_logits, transformers_model
from uzaleat import UzaleatError
from uzaleat.interop import export, open_pretrained

FULL = pytest.mark.full
IDS = np.random.default_rng(0).integers(VOCAB, size=23).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SCALINGS = [{"type": "linear", "factor": 3}, {"type": "dynamic", "factor": 2.0}, {"rope_type": "llama3"} | LLAMA3]
CASES = {
    "gpt2": ("gpt2", {}),
    "gpt2 with every option": (
        "gpt2",
        {"n_inner": 37, "activation_function": "gelu", "layer_norm_epsilon": 0.01, "tie_word_embeddings": False}
        | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "dtype": "float16"},
    ),
    "llama, tied, in bf16 shards": ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16", "shard": "20KB"}),
    "llama with every option": (
        "llama",
        {"head_dim": 12, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}
        | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, **LLAMA3}},
    ),
    "modernbert": ("modernbert", {}),
    "modernbert with every option": (
        "modernbert",
        {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "classifier_bias": True, "decoder_bias": False}
        | {"global_attn_every_n_layers": 2, "norm_eps": 0.01, "tie_word_embeddings": False, "local_rope_theta": 30.0},
    ),
    "rwkv": ("rwkv", {}),
    "rwkv with every option": (
        "rwkv",
        {"attention_hidden_size": 24, "intermediate_size": 50, "layer_norm_epsilon": 0.01, "tie_word_embeddings": True},
    ),
}


def assert_as_transformers(folder, monitor):
    model, expected = open_pretrained(folder, monitor), transformers_logits(transformers_model(folder), IDS)
    assert expected.std() > 0.5
    uzaleat.import_model(folder, model=(file := folder / "model.uleat"))
    np.testing.assert_allclose(uzaleat.load(file, threads=1).logits(IDS), expected, rtol=0, atol=1e-4)
    file.unlink()
    return model, expected


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("model_type", "options"),
    [pytest.param(*case, id=name, marks=[FULL] * (not case[1])) for name, case in CASES.items()],
)
def test_a_checkpoint_and_its_export_give_the_logits_of_transformers(model_type, options, tmp_path, heard):
    model, expected = assert_as_transformers(save_checkpoint(tmp_path / "in", model_type, **options), heard)
    assert (model.sizes.context, model.sizes.vocab, model.tokenizer.vocab_size) == (CONTEXT, VOCAB, VOCAB - 10)
    assert len(list((tmp_path / "in").glob("*.safetensors"))) > 2 or "shard" not in options

    export(model, "hf", tmp_path / "out", None, heard)
    np.testing.assert_array_equal(transformers_logits(transformers_model(tmp_path / "out"), IDS), expected)
    again = open_pretrained(tmp_path / "out", heard)
    assert (again.sizes, again.settings, again.tokenizer) == (model.sizes, model.settings, model.tokenizer)
    assert heard.warnings == ""


@pytest.mark.parametrize(
    "scaling",
    [None, *(pytest.param(scaling, marks=FULL) for scaling in SCALINGS)],
)
def test_the_old_rotary_layout_gives_the_model_of_the_new(llama, scaling, heard):
    edit(llama / "config.json", rope_parameters=..., rope_theta=50, rope_scaling=scaling)
    old, _ = assert_as_transformers(llama, heard)
    edit(
        llama / "config.json", rope_parameters={"rope_theta": 50.0, **(scaling or {})}, rope_theta=..., rope_scaling=...
    )
    assert open_pretrained(llama, heard).settings == old.settings


@FULL
def test_names_may_lack_their_prefix_and_buffers_and_metadata_are_ignored(tmp_path, heard):
    folder = save_checkpoint(tmp_path, "gpt2")
    mask = {"h.0.attn.bias": np.ones((1, 1, CONTEXT, CONTEXT), np.uint8)}
    change_tensors(folder, lambda tensors: {n.removeprefix("transformer."): x for n, x in tensors.items()} | mask)
    edit(folder / "config.json", task_specific_params={"a": 1}, unheard_of=[1], summary_type="mean")
    assert not assert_as_transformers(folder, heard)[0].knows_turns
    assert heard.warnings == ""
    change_tensors(folder, lambda tensors: tensors | {"score.weight": np.ones(2, np.float32)})
    open_pretrained(folder, heard)
    assert "does not use: score.weight" in heard.warnings


@FULL
def test_a_tied_weight_may_be_stored_under_either_name_or_both(llama, heard):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    edit(llama / "config.json", tie_word_embeddings=True)
    assert not assert_as_transformers(llama, heard)[0].settings["tied"]
    assert "they differ" in heard.warnings
    change_tensors(llama, lambda tensors: tensors | {embedding: tensors[head]})
    both, _ = assert_as_transformers(llama, heard)
    change_tensors(llama, lambda tensors: {name: x for name, x in tensors.items() if name != embedding})
    assert both.settings["tied"]
    np.testing.assert_array_equal(open_pretrained(llama, heard).read(embedding), both.read(embedding))
    assert heard.warnings.count("\n") == 1


REFUSED = [
    ({"hidden_act": "gelu"}, 'hidden_act = "gelu", which uzaLEAT does not implement; it implements "silu"'),
    ({"rope_parameters": {"rope_type": "yarn", "truncate": False}}, "rope_parameters.truncate = false"),
    ({"rope_scaling": {"type": "longrope"}}, 'rope_scaling.type = "longrope"'),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
    ({"sliding_window": 8}, "sliding_window = 8"),
    ({"is_causal": False}, "is_causal = false"),
    ({"quantization_config": {"bits": 4}}, "quantization_config = .*--quantize int8"),
    ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map = .*runs no code"),
    ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention = true"),
    ({"model_type": "gpt2", "activation_function": "mish"}, "activation_function"),
    ({"model_type": "modernbert", "hidden_activation": "silu"}, "hidden_activation"),
    ({"model_type": "modernbert", "layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
    ({"model_type": "qwen3_moe"}, "model_type 'qwen3_moe', .* the nearest by name is qwen3[.].*--kind family"),
    ({"model_type": "gemma3n", "text_config": {}}, "model_type 'gemma3n', .* the nearest by name is gemma3_text"),
    ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window = true"),
    ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention = true"),
    ({"model_type": "gemma4_text", "enable_moe_block": True}, "enable_moe_block = true"),
    ({"model_type": "gemma4_text", "per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config = .* all alike"),
    ({"model_type": "lfm2", "layer_types": ["conv", ["conv"]]}, "layer_types = .* 2 layers must be conv or full"),
    ({"model_type": "mamba2", "time_step_limit": [0.1, 9]}, r"time_step_limit = \[0.1, 9\]"),
    ({"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1]}}, "short_factor = .* list 4 numbers"),
    ({"model_type": "phi3", "auto_map": {"AutoModel": "own.Model"}}, "auto_map = .*runs no code"),
    ({"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
    ({"hidden_size": "32"}, 'hidden_size = "32", which must be a whole number above 0'),
    ({"num_hidden_layers": -1}, "num_hidden_layers = -1"),
    ({"num_hidden_layers": 10**6}, "at most 4,096"),
    ({"num_key_value_heads": 3}, "config.json does not suit llama: .*cannot share 3 keys"),
    ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2\."),
    ({"intermediate_size": 49}, r"model\.layers\.0\.mlp\.gate_proj\.weight as \[48, 32\], .* needs \[49, 32\]"),
    ({"vocab_size": 300}, "has 390 tokens, and its model only 300"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=["-".join(changes) for changes, _ in REFUSED])
def test_a_config_that_would_give_other_logits_is_refused_by_name(llama, changes, message, heard):
    edit(llama / "config.json", **changes)
    with pytest.raises(UzaleatError, match=message):
        open_pretrained(llama, heard)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "model.safetensors",
        *(pytest.param(f"tokenizer{end}.json", marks=FULL) for end in ("", "_config")),
    ],
)
def test_a_file_that_is_cut_off_is_named(llama, name, heard):
    whole = (llama / name).read_bytes()
    for size in 0, 20, len(whole) - 2:
        (llama / name).write_bytes(whole[:size])
        with pytest.raises(UzaleatError, match=f"({name}|the tokenizer of .*) is cut off or damaged"):
            open_pretrained(llama, heard)


@FULL
def test_weights_that_cannot_be_read_are_explained(llama, heard):
    def refused(message):
        with pytest.raises(UzaleatError, match=message):
            open_pretrained(llama, heard).read("model.norm.weight")

    change_tensors(llama, lambda tensors: tensors | {"model.norm.weight": np.full(32, np.inf, np.float16)})
    refused("model.norm.weight holds numbers that are not finite")
    change_tensors(llama, lambda tensors: tensors | {"model.norm.weight": np.ones(32, np.int8)})
    refused("model.norm.weight as I8; only fp32, fp16 and bf16")
    (llama / "model.safetensors").write_text("version https://example.invalid/spec/v1\n")
    refused("git lfs pull")
    (llama / "model.safetensors").unlink()
    refused("has no model.safetensors")
    edit(llama / "model.safetensors.index.json", weight_map={"a": "model-2.safetensors"})
    refused("has no model-2.safetensors; its .* lists that shard")
    edit(llama / "model.safetensors.index.json", weight_map={"a": "../model.safetensors"})
    refused("no safetensors file beside it")


def test_a_path_that_is_no_checkpoint_is_explained(llama, heard):
    for path, message in [
        (llama / "absent", "does not exist here"),
        ("./absent", "does not exist here"),
        ("absent.uleat", "does not exist here"),
        (llama / "model.safetensors", f"is a file; name a folder .* such as {llama}"),
        (llama.parent, "has no config.json"),
    ]:
        with pytest.raises(UzaleatError, match=message):
            open_pretrained(path, heard)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_reading_holds_little_more_than_its_result_and_maps_nothing(llama, name, heard):
    large = np.random.default_rng(0).standard_normal((150_000, 32), np.float32).astype(np.float16)
    change_tensors(llama, lambda tensors: tensors | {"lm_head.weight": large, "model.embed_tokens.weight": large})
    edit(llama / "config.json", vocab_size=len(large))
    model = open_pretrained(llama, heard)
    tracemalloc.start()
    weight = model.read(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert weight.nbytes < peak < weight.nbytes + 2**22
    assert weight.dtype == np.float32 and weight.flags.c_contiguous
    np.testing.assert_array_equal(weight, large.T if name == "lm_head.weight" else large)
    assert str(llama) not in Path("/proc/self/maps").read_text()


def test_an_adapter_among_the_weights_is_refused(llama, heard):
    factor = {"model.layers.0.self_attn.q_proj.lora_A.default.weight": np.ones((2, 32), np.float32)}
    save_file(load_file(llama / "model.safetensors") | factor, llama / "model.safetensors")
    with pytest.raises(UzaleatError, match=r"holds a PEFT adapter \(model.layers.0.self_attn.q_proj.lora_A"):
        open_pretrained(llama, heard)
