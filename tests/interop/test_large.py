"""Published models of 2 and 3 billion weights beside transformers and llama.cpp. They are 11 GB to download."""

import shutil

import numpy as np
import pytest
from huggingface_hub import constants  # noqa: F401, which finds the user's cache before the tests get a private one

import uzaleat
from tests.interop.peers import llama_cpp, transformers_logits, transformers_tokenizer
from tests.interop.test_real import PASSAGE

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("large")]

QUESTION = "In one sentence, who made the first printing press?"


def widened_layer_by_layer(name):
    """transformers' model, which computes in fp32 and yet is held in bf16."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
    for part in model.model.embed_tokens, model.model.norm, model.lm_head:
        part.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda layer, *_: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.bfloat16() and None)
    return model


@pytest.mark.parametrize("name", ["ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_logits_and_a_reply(name, tmp_path, heard):
    try:
        uzaleat.import_model(name, model=tmp_path / "m.uleat", monitor=heard)
    except uzaleat.UzaleatError as error:
        if "cannot be reached" not in str(error) and "offers no model" not in str(error):
            raise
        pytest.skip(str(error))
    tokenizer, system = transformers_tokenizer(name), "Be brief. /no_think /system_override"  # so that it has no date
    turns = [{"role": "system", "content": system}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    try:
        with uzaleat.load(tmp_path / "m.uleat") as model:
            reply = model.chat(system, temperature=0, max_tokens=24).reply(QUESTION).finish()
            ids = [*prompt, *reply.token_ids, *model.encode(PASSAGE)]
            logits = model.logits(ids)
            model.export(tmp_path / "m.gguf", format="gguf")
        expected = transformers_logits(widened_layer_by_layer(name), ids)
        print(f"{name}: the logits differ by {np.abs(logits - expected).max():.1e}, and it says {reply.text!r}")
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        assert "Gutenberg" in reply.text and heard.warnings == ""
        assert expected[len(prompt) - 1 :].argmax(1)[: len(reply.token_ids)].tolist() == reply.token_ids
        with llama_cpp(tmp_path / "m.gguf") as peer:
            assert peer.ids(peer.ask("/apply-template", messages=turns)["prompt"]) == prompt
            assert peer.greedy(prompt, 24)["content"] == reply.text
    finally:
        shutil.rmtree(tmp_path)
