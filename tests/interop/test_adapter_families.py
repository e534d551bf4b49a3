"""Adapters of each family, out and in, beside PEFT and llama.cpp."""

import numpy as np
import pytest

import uzaleat
from tests.interop import encoders
from tests.interop.adapters import assert_same_logits, exported, logits_of, peft_logits, save_peft, tuned
from tests.interop.checkpoints import DECODERS, letters, save_checkpoint, save_tokenizer
from tests.interop.peers import llama_cpp, transformers_logits, transformers_model
from tests.interop.rwkv_checkpoints import save_rwkv7
from tests.interop.test_decoders import CASES, IDS

FAMILIES = ["gpt2", *DECODERS, "qwen3, tied"]
QUICK = ["llama"]
each_family = pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.full] * (case not in QUICK)) for case in FAMILIES]
)


def targets(case):
    """PEFT refuses to adapt Mamba's out_proj."""
    return ["in_proj"] if case == "mamba2" else []


def bases(case, folder):
    """A checkpoint, and the same model in GGUF."""
    save_checkpoint(folder / "hf", case.partition(",")[0], **CASES.get(case, {}))
    save_tokenizer(folder / "hf", letters(), eos_token="<|endoftext|>")
    return folder / "hf", exported(folder / "hf", folder / "base.gguf", "gguf")


@each_family
def test_an_adapter_of_ours_is_the_same_in_peft_and_on_either_base(case, tmp_path):
    folder, gguf = bases(case, tmp_path)
    model = tuned(gguf, tmp_path / "m.uleat", lora_alpha=6, lora_targets=targets(case))
    expected, theirs = logits_of(model), transformers_model(folder)
    assert np.abs(transformers_logits(theirs, IDS)[:, :390] - expected[:, :390]).max() > 0.1
    assert_same_logits(peft_logits(theirs, exported(model, tmp_path / "peft", "peft")), expected)
    assert_same_logits(logits_of(gguf, adapter=tmp_path / "peft"), expected)
    assert_same_logits(logits_of(folder, adapter=exported(model, tmp_path / "lora.gguf", "gguf-lora")), expected)


@each_family
def test_an_adapter_of_pefts_is_the_same_on_either_base(case, tmp_path):
    folder, gguf = bases(case, tmp_path)
    expected = save_peft(transformers_model(folder), tmp_path / "peft", target_modules=targets(case) or "all-linear")
    for base in folder, gguf:
        assert_same_logits(logits_of(base, adapter=tmp_path / "peft"), expected)


def assert_same_tokens(gguf, lora, logits_after):
    with llama_cpp(gguf, 64, "--lora", lora) as peer:
        written = peer.greedy(IDS[:23], 16)["tokens"]
        plain = peer.ask(
            "/completion",
            prompt=IDS[:23],
            n_predict=16,
            temperature=0,
            return_tokens=True,
            lora=[{"id": 0, "scale": 0}],
        )
    assert logits_after(IDS[:23] + written[:-1])[22:, :390].argmax(1).tolist() == written != plain["tokens"]


@pytest.mark.full
@pytest.mark.parametrize("case", FAMILIES)
def test_llama_cpp_writes_the_same_tokens_with_the_adapter(case, tmp_path):
    _, gguf = bases(case, tmp_path)
    model = tuned(gguf, tmp_path / "m.uleat", lora_alpha=12)
    assert_same_tokens(gguf, exported(model, tmp_path / "lora.gguf", "gguf-lora"), lambda ids: logits_of(model, ids))


@pytest.mark.full
def test_llama_cpp_takes_pefts_mixed_ranks_embedding_and_head(tmp_path):
    folder, gguf = bases("llama", tmp_path)
    options = {"target_modules": ["q_proj", "k_proj", "embed_tokens", "lm_head"], "use_rslora": True}
    save_peft(transformers_model(folder), peft := tmp_path / "peft", rank_pattern={"k_proj": 7}, **options)
    lora = exported(gguf, tmp_path / "lora.gguf", "gguf-lora", adapter=peft)
    assert_same_tokens(gguf, lora, lambda ids: peft_logits(transformers_model(folder), peft, ids))


@pytest.mark.full
def test_rwkv7_goes_to_llama_cpp_and_back(tmp_path):
    save_rwkv7(tmp_path / "rwkv")
    gguf = exported(base := tmp_path / "rwkv" / "tiny.st", tmp_path / "base.gguf", "gguf")
    model = tuned(base, tmp_path / "m.uleat", lora_targets=["receptance", "key", "value", "output"])
    lora = exported(model, tmp_path / "lora.gguf", "gguf-lora")
    assert_same_logits(logits_of(gguf, IDS[:9], adapter=lora), logits_of(model, IDS[:9]))
    with pytest.raises(uzaleat.UzaleatError, match=r"llama\.cpp applies none there; train with --lora-targets"):
        exported(tuned(base, tmp_path / "all.uleat"), tmp_path / "all.gguf", "gguf-lora")


@pytest.mark.full
@pytest.mark.parametrize("case", [*encoders.ENCODERS, "rwkv"])
def test_encoders_and_rwkv4_go_to_peft_and_back(case, tmp_path):
    folder = (save_checkpoint if case == "rwkv" else encoders.save_encoder)(tmp_path / "hf", case)
    loaded = transformers_model if case == "rwkv" else encoders.loaded
    ids = [i + 5 for i in IDS[:20]]
    model = tuned(folder, tmp_path / "m.uleat")
    assert_same_logits(peft_logits(loaded(folder), exported(model, tmp_path / "a", "peft"), ids), logits_of(model, ids))
    assert_same_logits(logits_of(folder, ids, adapter=tmp_path / "a"), logits_of(model, ids))
    expected = save_peft(loaded(folder), tmp_path / "b", ids)
    assert_same_logits(logits_of(folder, ids, adapter=tmp_path / "b"), expected)
