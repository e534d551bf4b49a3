"""Published models beside transformers and llama.cpp. They come from the hub, or its cache: 1.4 GB in all."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants  # noqa: F401, which finds the user's cache before the tests get a private one

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.interop.checkpoints import save_checkpoint
from tests.interop.peers import (
    llama_cpp,
    llama_cpp_greedy,
    transformers_greedy,
    transformers_logits,
    transformers_model,
    transformers_tokenizer,
)
from tests.interop.test_tokenizers import assert_same_ids
from uzaleat.interop import open_pretrained

pytestmark = pytest.mark.full

GPT2, SMOL, BERT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"
RWKV = "RWKV-4 with random weights"
PROMPT = "The history of the printing press begins in"
PASSAGE = (  # longer than ModernBERT's window
    "In 1450 a goldsmith of Mainz cast letters in metal, set them in rows, and pressed them onto damp paper. Within "
    "fifty years there were presses in more than 200 towns, and some twenty million books had been printed. Prices "
    "fell, spelling settled, and readers who had owned one book came to own a shelf.\n\n    It wasn't all gain: errors "
    "now spread as fast as truths, and the scribes lost their trade."
)


@pytest.fixture(scope="module", params=[GPT2, SMOL, BERT, RWKV])
def real(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("real"), request.param
    if name == RWKV:
        name = save_checkpoint(folder / "rwkv", "rwkv", num_hidden_layers=7, max_position_embeddings=512)
    try:
        uzaleat.import_model(name, model=folder / "model.uleat")
    except uzaleat.UzaleatError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))
    tokenizer = transformers_tokenizer(name)
    greedy = [] if name == BERT else transformers_greedy(name, tokenizer.encode(PROMPT), 64)
    ids = tokenizer.encode(PASSAGE)
    expected = {"ids": ids, "greedy": greedy, "logits": transformers_logits(transformers_model(name), ids)}
    yield SimpleNamespace(kind=request.param, name=name, file=folder / "model.uleat", tokenizer=tokenizer, **expected)
    shutil.rmtree(folder)


def test_the_ids_of_texts_and_chats(real, english, heard):
    import transformers

    ours, theirs = open_pretrained(real.name, heard).tokenizer, real.tokenizer
    assert ours.encode_prompt(PASSAGE) == theirs.encode(PASSAGE) and heard.warnings == ""
    if real.name == SMOL:  # AutoTokenizer leaves out the step of its tokenizer.json that sets digits apart
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
        assert ours.chat_template
    assert ours.encode_prompt(english[:100_000]) == theirs.encode(english[:100_000], verbose=False)
    assert_same_ids(ours, theirs, rounds=300)


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_the_logits_and_64_greedy_tokens(real, device):
    options = {"device": chosen_device().index} if device == "vulkan" else {}
    with uzaleat.load(real.file, precision="fp32", **options) as model:
        logits = model.logits(PASSAGE)
        print(f"{real.kind} on {device}: the logits differ by {np.abs(logits - real.logits).max():.1e}")
        np.testing.assert_allclose(logits, real.logits, rtol=0, atol=1e-3)
        if real.kind == BERT:
            return
        written = model.generate(PROMPT, temperature=0, max_tokens=64).token_ids
        assert written == real.greedy and len(written) == 64


@pytest.mark.parametrize("real", [GPT2, SMOL, BERT], indirect=True)
def test_its_exports(real, tmp_path):
    with uzaleat.load(real.file) as model:
        model.export(folder := tmp_path / "hf", format="hf")
        ids = transformers_tokenizer(folder).encode(PASSAGE)
        assert ids == real.tokenizer.encode(PASSAGE)
        np.testing.assert_array_equal(transformers_logits(transformers_model(folder), real.ids), real.logits)
        shutil.rmtree(folder)
        if real.name not in (GPT2, SMOL):
            return
        model.export(file := tmp_path / "model.gguf", format="gguf", dtype="float32")
        try:
            with llama_cpp(file) as peer:
                assert peer.ids(PASSAGE) == ids
                assert peer.greedy(PROMPT, 64)["content"] == real.tokenizer.decode(real.greedy)
            if real.name == SMOL:
                reply = model.chat(temperature=0, max_tokens=64).reply("What is the capital of France?").finish()
                assert reply.stopped and "Paris" in reply.text
                assert llama_cpp_greedy(file, "What is the capital of France?", 64, chat=True) == reply.text
                for quantize in None, "int8":  # in bf16 too llama.cpp rounds activations, which may tip a close choice
                    model.export(file, format="gguf", quantize=quantize)
                    assert "is Paris" in llama_cpp_greedy(file, "What is the capital of France?", 8, chat=True)
        finally:
            file.unlink()
