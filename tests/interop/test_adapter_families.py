"""Adapters of each family, out and in, beside PEFT and llama.cpp."""

import numpy as np
import pytest

import uzaleat
from tests.interop import encoders
from tests.interop.adapters import assert_same_logits, exported, logits_of, peft_logits, save_peft, tuned
from tests.interop.checkpoints import DECODERS, SIZES, USUAL, letters, randomised, save_checkpoint, save_tokenizer
from tests.interop.checkpoints import IDS as TOKEN_IDS
from tests.interop.peers import llama_cpp, transformers_logits, transformers_model
from tests.interop.rwkv_checkpoints import save_rwkv7
from tests.interop.test_decoders import CASES, IDS, SEEING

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
    if case == "gemma4_text":  # llama.cpp cannot adapt all its matrices
        model = tuned(gguf, tmp_path / "fewer.uleat", lora_alpha=6, lora_targets=advised_targets(model))
        expected = logits_of(model)
    assert_same_logits(logits_of(folder, adapter=exported(model, tmp_path / "lora.gguf", "gguf-lora")), expected)


@each_family
def test_an_adapter_of_pefts_is_the_same_on_either_base(case, tmp_path):
    folder, gguf = bases(case, tmp_path)
    expected = save_peft(transformers_model(folder), tmp_path / "peft", target_modules=targets(case) or "all-linear")
    for base in folder, gguf:
        assert_same_logits(logits_of(base, adapter=tmp_path / "peft"), expected)


def advised_targets(model):
    with pytest.raises(uzaleat.UzaleatError, match="applies none there; train with --lora-targets") as refusal:
        exported(model, model.with_suffix(".gguf"), "gguf-lora")
    return str(refusal.value).partition("--lora-targets ")[2].partition(", or")[0].split(",")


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
    if case == "gemma4_text":
        model = tuned(gguf, tmp_path / "fewer.uleat", lora_alpha=12, lora_targets=advised_targets(model))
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
    model = tuned(base, tmp_path / "m.uleat", lora_targets=advised_targets(tuned(base, tmp_path / "all.uleat")))
    lora = exported(model, tmp_path / "lora.gguf", "gguf-lora")
    assert_same_logits(logits_of(gguf, IDS[:9], adapter=lora), logits_of(model, IDS[:9]))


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


@pytest.mark.full
@pytest.mark.parametrize("case", ["bert", "modernbert"])
def test_llama_cpp_gives_an_encoders_embeddings_with_the_adapter(case, tmp_path):
    gguf = exported(folder := encoders.save_encoder(tmp_path / "hf", case), tmp_path / "base.gguf", "gguf")
    model, text = tuned(folder, tmp_path / "m.uleat"), encoders.TEXTS[0]
    expected, plain = (uzaleat.load(one, threads=1).embed([text])[0] for one in (model, folder))
    assert np.abs(expected - plain).max() > 0.01
    with llama_cpp(gguf, 64, "--embeddings", "--lora", exported(model, tmp_path / "lora.gguf", "gguf-lora")) as peer:
        np.testing.assert_allclose(peer.embedding(text), expected, rtol=0, atol=1e-3)


@pytest.mark.full
def test_the_text_part_of_a_model_that_sees_goes_to_peft_and_back(tmp_path, heard):
    import transformers

    family, vision = SEEING["gemma3"]
    text = SIZES | TOKEN_IDS | USUAL[family] | {"model_type": family, "pad_token_id": 1}
    maker, folder = transformers.AutoModelForImageTextToText, tmp_path / "hf"
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=dict(vision))
    randomised(maker, config).save_pretrained(folder)
    save_tokenizer(folder, eos_token="<|endoftext|>")
    expected = save_peft(maker.from_pretrained(folder), tmp_path / "a", target_modules=["q_proj", "up_proj"])
    assert_same_logits(logits_of(folder, adapter=tmp_path / "a", monitor=heard), expected)
    assert "outside the text model" in heard.notes
    ours = exported(model := tuned(folder, tmp_path / "m.uleat"), tmp_path / "b", "peft")
    for theirs in maker.from_pretrained(folder), transformers_model(exported(folder, tmp_path / "text", "hf")):
        assert_same_logits(peft_logits(theirs, ours), logits_of(model))
    assert_same_logits(logits_of(folder, adapter=ours), logits_of(model))
