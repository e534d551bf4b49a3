"""Published encoders beside transformers, sentence-transformers and llama.cpp. They come from the hub: 3 GB in all."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants  # noqa: F401, which finds the user's cache before the tests get a private one

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.interop.encoders import hidden_states, loaded
from tests.interop.peers import llama_cpp, transformers_logits, transformers_tokenizer
from tests.interop.test_real import PASSAGE
from tests.tokenizer.test_words import random_texts
from uzaleat.data.preparing.tokenizing import SpanEncoder, short_spans
from uzaleat.interop import open_pretrained
from uzaleat.tokenizer.chat_template import Span

pytestmark = pytest.mark.full

EMBEDDERS = [f"sentence-transformers/{name}" for name in ("all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2")]
MASKED = ["google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"]
MASKED += ["FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"]
TEXTS = ["Paris is the capital of France.", "Кошка спит на окне.", "Où est le café ?  我喜欢猫。", PASSAGE[:400]]


@pytest.fixture(scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in EMBEDDERS + MASKED])
def real(request, tmp_path_factory):
    import transformers

    name, folder = request.param, tmp_path_factory.mktemp("real")
    uzaleat.import_model(name, model=folder / "model.uleat")
    tokenizer, has_head = transformers_tokenizer(name), name in MASKED
    theirs = (transformers.AutoModelForMaskedLM if has_head else transformers.AutoModel).from_pretrained(name).eval()
    ids = tokenizer.encode(PASSAGE)
    expected = {"hidden": hidden_states(theirs, ids), "logits": transformers_logits(theirs, ids) if has_head else None}
    del theirs
    yield SimpleNamespace(name=name, file=folder / "model.uleat", tokenizer=tokenizer, ids=ids, **expected)
    shutil.rmtree(folder)


def assert_close(what, found, expected, tolerance):
    print(f"{what} differ by {np.abs(np.subtract(found, expected)).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_the_ids_of_texts_and_of_prepared_data(real, english, heard):
    ours = open_pretrained(real.name, heard).tokenizer
    assert ours.mask_id == real.tokenizer.mask_token_id and heard.warnings == ""
    texts, encoder = (
        [*TEXTS, english[:100_000], *random_texts(), "a\u200b b \ufb01 \u00b4 x\u00ad y"],
        SpanEncoder(ours, 999),
    )
    for text, ids in zip(texts, real.tokenizer(texts, verbose=False).input_ids, strict=True):
        assert ours.encode_prompt(text) == ids
        prepared = encoder.encode([*short_spans([Span(text, True)], ours)])
        assert np.frombuffer(b"".join(prepared), np.int32).tolist() == ids[1:-1]


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_its_outputs(real, device):
    options = {"device": chosen_device().index} if device == "vulkan" else {}
    with uzaleat.load(real.file, precision="fp32", **options) as model:
        assert_close(f"{real.name} on {device}: hidden states", model.hidden_states([PASSAGE])[0], real.hidden, 1e-3)
        if real.name in MASKED:
            assert_close(f"{real.name} on {device}: logits", model.logits(PASSAGE), real.logits, 1e-3)


def test_its_export_to_transformers(real, tmp_path):
    with uzaleat.load(real.file) as model:
        model.export(folder := tmp_path / "hf", format="hf")
        assert (
            transformers_tokenizer(folder)(TEXTS, TEXTS[::-1]).input_ids == real.tokenizer(TEXTS, TEXTS[::-1]).input_ids
        )
        if real.name in EMBEDDERS:
            from sentence_transformers import SentenceTransformer

            texts = [*TEXTS, PASSAGE * 9]
            expected = SentenceTransformer(real.name, device="cpu").encode(texts)
            assert_close(f"{real.name}: embeddings", model.embed(texts), expected, 1e-4)
            np.testing.assert_array_equal(SentenceTransformer(str(folder), device="cpu").encode(texts), expected)
            np.testing.assert_array_equal(hidden_states(loaded(folder), real.ids), real.hidden)
        else:
            body = {"google-bert/bert-base-uncased": "bert", "FacebookAI/xlm-roberta-base": "roberta"}.get(real.name)
            theirs = loaded(folder, {f"{body}.pooler.dense.{end}" for end in ("weight", "bias") if body})
            np.testing.assert_array_equal(transformers_logits(theirs, real.ids), real.logits)
    shutil.rmtree(folder)


def test_a_tuned_embedder_in_sentence_transformers(real, jsonl):
    if real.name not in EMBEDDERS:
        pytest.skip("it has no pooling")
    from sentence_transformers import SentenceTransformer

    texts, rows = [*TEXTS, PASSAGE * 9], [{"query": text, "passage": text[::-1]} for text in TEXTS]
    uzaleat.train(jsonl("pairs.jsonl", rows), from_=real.file, lora=4, steps=3, batch=4)
    with uzaleat.load() as model, uzaleat.load(real.file) as base:
        model.export("tuned", format="hf")
        theirs = SentenceTransformer("tuned", device="cpu").encode(texts)
        assert_close(f"{real.name}: tuned embeddings", model.embed(texts), theirs, 1e-4)
        assert np.abs(base.embed(texts) - theirs).max() > 1e-3


def test_its_export_to_llama_cpp(real, tmp_path):
    with uzaleat.load(real.file) as model:
        model.export(file := tmp_path / "m.gguf", format="gguf")
        ours = model.embed(TEXTS)
    with llama_cpp(file, 512, "--embeddings") as peer:
        assert [*map(peer.ids, [*TEXTS, PASSAGE])] == real.tokenizer([*TEXTS, PASSAGE]).input_ids
        found = [*map(peer.embedding, TEXTS)]
    file.unlink()
    assert_close(
        f"{real.name} in llama.cpp: embeddings", found, ours / np.linalg.norm(ours, axis=1, keepdims=True), 1e-3
    )
