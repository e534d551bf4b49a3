"""Each family of decoders beside transformers, PEFT and llama.cpp, on a tiny model whose every weight is random."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.engine.samples import loss_and_gradients, next_logits, random_batch
from tests.interop.checkpoints import (
    DECODERS,
    SIZES,
    USUAL,
    VOCAB,
    YARN,
    letters,
    randomised,
    save_checkpoint,
    save_tokenizer,
)
from tests.interop.checkpoints import IDS as TOKEN_IDS
from tests.interop.peers import llama_cpp, transformers_logits, transformers_model
from tests.serving.servers import serving
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Adapter, Additions
from uzaleat.interop import Config, export, open_pretrained
from uzaleat.interop.family import find_family
from uzaleat.model import opened
from uzaleat.modelfile.filling import fill
from uzaleat.plugins.engine_runtime import open_runtime

BATCH = random_batch([41], vocab=VOCAB - 10)
IDS = BATCH.inputs.tolist()
BIASED, TIED, UNTIED = {"attention_bias": True}, {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
LONGROPE = {"rope_type": "longrope", "rope_theta": 50.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 4.0, 9.0]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA_ROPE = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 90.0}}
GEMMA_ROPE |= {"sliding_attention": {"rope_type": "default", "rope_theta": 20.0}}
IN_LLAMA_CPP = {  # beside each family's usual options
    "llama, yarn": {"rope_parameters": YARN | {"attention_factor": 1.4}},
    "llama, llama3": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    "llama, linear and biased": {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "mlp_bias": True} | BIASED,
    "qwen2, yarn and tied": {"rope_parameters": YARN} | TIED,
    "qwen3, tied": TIED,
    "qwen3_5_text, tied": {"full_attention_interval": 2, "linear_num_value_heads": 2} | TIED,
    "gemma3_text, scaled and capped": {"rope_parameters": GEMMA_ROPE, "final_logit_softcapping": 5.0} | UNTIED,
    "gemma4_text, as the large ones": {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "final_logit_softcapping": None},
    "lfm2, unrounded": {"block_auto_adjust_ff_dim": False, "conv_L_cache": 4} | UNTIED,
    "phi3, longrope": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}
    | {"max_position_embeddings": 1024},
    "granite, biased and tied": {"mlp_bias": True} | BIASED | TIED,
    "mamba2, tied": {"n_groups": 1} | TIED,
}
OTHERS = {
    "qwen3, biased, with yarn": {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.1}} | BIASED,
    "qwen3_5_text, uneven": {"linear_value_head_dim": 5, "linear_conv_kernel_dim": 2, "rms_norm_eps": 0.01} | BIASED,
    "gemma3_text, uneven": {"query_pre_attn_scalar": 5, "layer_types": None, "sliding_window_pattern": 3} | BIASED,
    "gemma4_text, biased": {"rms_norm_eps": 0.01, "layer_types": None, "num_kv_shared_layers": 0} | BIASED | UNTIED,
    "lfm2, biased": {"conv_bias": True, "block_ffn_dim_multiplier": 1.3, "norm_eps": 0.01},
    "smollm3, biased": {"no_rope_layers": [0, 1, 1, 0, 0], "mlp_bias": True} | BIASED | UNTIED,
    "phi3, windowed": {"sliding_window": 7},
    "mistral, windowed": {"sliding_window": 7},
    "ministral3, windowed": {"sliding_window": 7},
    "olmo2, biased and tied": {"head_dim": 6} | BIASED | TIED,
    "mamba2, biased": {"use_bias": True, "use_conv_bias": False, "expand": 3, "num_heads": 6, "conv_kernel": 3},
}
CASES = {name: {} for name in DECODERS} | IN_LLAMA_CPP | OTHERS


def cases(names):
    """One worker takes all of a case, so that its checkpoint is made once."""
    marks = {name: [pytest.mark.xdist_group(name), *[pytest.mark.full] * (name not in DECODERS)] for name in names}
    return pytest.mark.parametrize("case", [pytest.param(name, marks=marks[name]) for name in names])


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(case):
        if case not in folders:
            folders[case] = save_checkpoint(tmp_path_factory.mktemp("family"), case.partition(",")[0], **CASES[case])
            save_tokenizer(folders[case], letters(), eos_token="<|endoftext|>")
        return folders[case]

    return folder_of


def engine_of(model, adapter=None):
    runtime = open_runtime(model.source, CpuBackend(1))
    runtime.start(model.sizes, model.settings, 0, Additions(adapter))
    fill(runtime.engine, lambda name: None if ":" in name else model.read(name))
    return runtime


@cases(CASES)
def test_logits_are_those_of_transformers_whole_and_from_the_cache_and_after_export(case, saved, tmp_path, heard):
    model, expected = open_pretrained(saved(case), heard), transformers_logits(transformers_model(saved(case)), IDS)
    assert expected.std() > 0.5
    uzaleat.import_model(saved(case), model=tmp_path / "m.uleat")
    np.testing.assert_allclose(uzaleat.load(tmp_path / "m.uleat", threads=1).logits(IDS), expected, rtol=0, atol=1e-4)
    with engine_of(model) as runtime:
        decoded = [next_logits(runtime.engine, BATCH.inputs[:7])]
        decoded += [next_logits(runtime.engine, BATCH.inputs[i : i + 1], i) for i in range(7, len(IDS))]
    np.testing.assert_allclose(decoded, expected[6:], rtol=0, atol=1e-4)

    export(model, "hf", tmp_path / "out", None, heard)
    np.testing.assert_allclose(transformers_logits(transformers_model(tmp_path / "out"), IDS), expected, atol=1e-5)
    again = open_pretrained(tmp_path / "out", heard)
    assert (again.sizes, again.settings, again.tokenizer) == (model.sizes, model.settings, model.tokenizer)
    assert heard.warnings == ""


@cases(DECODERS)
def test_lora_adapts_what_peft_does_with_the_same_gradients(case, saved, heard):
    import peft
    import torch

    theirs = transformers_model(saved(case))
    linear = [name for name, one in theirs.named_modules() if isinstance(one, torch.nn.Linear) and name != "lm_head"]
    theirs.config.model_type = "custom"  # PEFT fears for a fused kernel of Mamba's, which no CPU runs
    theirs = peft.inject_adapter_in_model(peft.LoraConfig(r=3, lora_alpha=3, target_modules=linear), theirs)
    factors = {}
    for name, factor in theirs.named_parameters():
        if factor.requires_grad:
            torch.nn.init.normal_(factor, std=0.1)
            layer, side, *_ = name.rsplit(".", 3)
            factors[f"{layer}.weight:{'left' if side == 'lora_A' else 'right'}"] = factor
    logits = theirs(torch.tensor([IDS]), use_cache=False).logits[0]
    (loss := torch.nn.functional.cross_entropy(logits, torch.tensor(BATCH.targets).long())).backward()

    with engine_of(open_pretrained(saved(case), heard), Adapter(3)) as runtime:
        assert {weight.name for weight in runtime.engine.trace.learning_weights} == factors.keys()
        for weight in runtime.engine.trace.learning_weights:
            runtime.engine.set_weight(weight, factors[weight.name].detach().numpy().T)
        ours = loss_and_gradients(runtime.engine, BATCH)
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for name, factor in factors.items():
        assert np.abs(ours[name] - factor.grad.numpy().T).max() < 1e-4 * factor.grad.abs().max(), name


@cases([*DECODERS, *IN_LLAMA_CPP])
def test_llama_cpp_writes_the_same_tokens_with_the_same_chances(case, saved, tmp_path, heard):
    export(open_pretrained(saved(case), heard), "gguf", tmp_path / "m.gguf", None, heard)
    with llama_cpp(tmp_path / "m.gguf", 256) as peer:
        reply = peer.ask("/completion", prompt=IDS[:23], n_predict=24, temperature=0, n_probs=9, return_tokens=True)
    written = reply["tokens"]
    logits = transformers_logits(transformers_model(saved(case)), IDS[:23] + written[:-1])[22:, : VOCAB - 10]
    assert len(written) > 4 and written == logits.argmax(1).tolist()
    chances = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for expected, step in zip(chances, reply["completion_probabilities"], strict=True):
        found = {one["id"]: one["logprob"] for one in step["top_logprobs"]}
        np.testing.assert_allclose([*found.values()], expected[[*found]], rtol=0, atol=0.01)  # its GELU is in fp16
    assert heard.warnings == ""


@pytest.mark.full
@cases(DECODERS)
def test_its_folder_is_served_to_several_at_once_with_the_text_of_transformers(case, saved):
    prompts = [IDS[:length] for length in (23, 5, 12)]

    def reply(ids):
        return server.client.completions.create(model="any", prompt=ids, max_tokens=9, temperature=0).choices[0].text

    with serving(saved(case)) as server, ThreadPoolExecutor() as pool:
        texts = [*pool.map(reply, prompts)]
    theirs = transformers_model(saved(case))
    for ids, text in zip(prompts, texts, strict=True):
        written = []
        while len(written) < 9 and (token := transformers_logits(theirs, ids + written)[-1, : VOCAB - 10].argmax()):
            written.append(int(token))
        assert text == "".join(map(letters().id_to_token, written))


@pytest.mark.parametrize("model_type", [name for name in USUAL if name != "gpt2"])
def test_options_that_a_config_leaves_out_are_as_in_transformers(model_type):
    import transformers

    family, whole = find_family(model_type, "").family, transformers.AutoConfig.for_model(model_type)
    assert family.values_of(Config({}, "")) == family.values_of(Config(json.loads(whole.to_json_string(False)), ""))


SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SEEING = {  # the text model's family, and the options of the one that sees
    "gemma3": ("gemma3_text", SMALL | {"image_size": 28, "patch_size": 14}),
    "gemma4": ("gemma4_text", SMALL | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
    "gemma4_unified": ("gemma4_text", {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8}),
    "mistral3": ("ministral3", SMALL | {"model_type": "pixtral", "image_size": 28, "patch_size": 14}),
}


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("model_type", SEEING)
def test_the_text_model_is_taken_from_one_that_also_sees(model_type, tied, tmp_path, heard):
    import transformers

    family, vision = SEEING[model_type]
    text = SIZES | TOKEN_IDS | USUAL[family] | {"model_type": family, "pad_token_id": 1, "tie_word_embeddings": tied}
    if model_type == "gemma4_unified":
        text = {key: value for key, value in text.items() if "per_layer" not in key and key != "model_type"}
    options = {"text_config": text, "vision_config": dict(vision), "tie_word_embeddings": tied}
    maker = transformers.AutoModelForImageTextToText
    whole = randomised(maker, transformers.AutoConfig.for_model(model_type, **options))
    whole.save_pretrained(tmp_path / "in")
    save_tokenizer(tmp_path / "in", eos_token="<|endoftext|>")
    expected = transformers_logits(whole.eval(), IDS)

    uzaleat.import_model(tmp_path / "in", model=tmp_path / "m.uleat", monitor=heard)
    assert "Taking the text model" in heard.notes and heard.warnings == ""
    with uzaleat.load(tmp_path / "m.uleat", threads=1) as model:
        assert (model.info()["arch"], model.info()["settings"]["tied"]) == (family, tied)
        # One bit in the embedding moves transformers' own logits for this Qwen3.5 by 3e-4.
        np.testing.assert_allclose(model.logits(IDS), expected, rtol=0, atol=1e-3)
        model.export(tmp_path / "out", format="hf")
    np.testing.assert_allclose(transformers_logits(transformers_model(tmp_path / "out"), IDS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "asked", "expected"),
    [("gemma3_text", "auto", "fp32"), ("gemma3_text", "half", "half"), ("qwen3", "auto", "half")],
)
def test_a_gpu_takes_no_fp16_for_gemma_unless_it_is_asked_to(model_type, asked, expected, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("uzaleat.backends.vulkan.backend.resolve", lambda *_: "half")
    uzaleat.import_model(saved(model_type), model=tmp_path / "m.uleat")
    with uzaleat.load(tmp_path / "m.uleat", device=chosen_device().index, precision=asked) as model:
        assert opened(model)[0].engine.device.backend.precision == expected


def test_longrope_takes_its_long_divisors_for_a_longer_context(tmp_path):
    folder = save_checkpoint(
        tmp_path / "in", "phi3", rope_parameters=dict(LONGROPE), original_max_position_embeddings=16
    )
    theirs = transformers_model(folder)
    for context, ids in (None, IDS[:16]), (48, IDS):
        uzaleat.import_model(folder, model=(path := tmp_path / f"{context}.uleat"), context=context)
        with uzaleat.load(path, threads=1) as model:
            assert model.info()["sizes"]["context"] == (context or 16)
            np.testing.assert_allclose(model.logits(ids), transformers_logits(theirs, ids), rtol=0, atol=1e-4)
            model.export(out := tmp_path / f"{context}-hf", format="hf")
            exported = transformers_logits(transformers_model(out), IDS[:9])
            np.testing.assert_allclose(model.logits(IDS[:9]), exported, rtol=0, atol=1e-4)
    with pytest.raises(uzaleat.UzaleatError, match="has a context of 16; --context only lengthens"):
        uzaleat.import_model(folder, model=tmp_path / "longer.uleat", context=65)
