"""Embeddings beside those of sentence-transformers, from tiny models whose every weight is random."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.interop.checkpoints import TEXT, adding, byte_level, edit, save_checkpoint, save_tokenizer
from tests.interop.encoders import TEXTS, save_encoder
from tests.interop.peers import llama_cpp
from tests.interop.test_import import change_tensors
from tests.serving.servers import serving
from uzaleat.errors import UzaleatError
from uzaleat.interop import open_pretrained
from uzaleat.pooling import MODES

ALL_TEXTS = [*TEXTS, TEXT[:9000]]
PROMPTS = {"query": "A query: ", "document": ""}


def theirs(folder, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(ALL_TEXTS, **options)


def with_modules(folder, pooling, *kinds, **options):
    """In the layout of the published models."""
    paths = {"": "Transformer"} | {f"{number}_{kind}": kind for number, kind in enumerate(["Pooling", *kinds], 1)}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    edit(folder / "1_Pooling/config.json", word_embedding_dimension=32, **pooling)
    edit(folder / "sentence_bert_config.json", max_seq_length=40, **options)
    edit(folder / "config_sentence_transformers.json", prompts=PROMPTS)
    return folder


@pytest.fixture(scope="session")
def saved_bare(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bare"), "bert", "Model")


@pytest.fixture
def bare(saved_bare, here):
    return shutil.copytree(saved_bare, here / "bare")


def bare_decoder(folder, tied):
    """As Qwen3-Embedding: its config names the class with a head, and its tokenizer ends each text with a token."""
    save_checkpoint(folder, "qwen3", tie_word_embeddings=tied)
    change_tensors(folder, lambda tensors: {n[len("model.") :]: x for n, x in tensors.items() if "head" not in n})
    save_tokenizer(
        folder, adding(byte_level(), "$A <|endoftext|>"), eos_token="<|endoftext|>", pad_token="<|endoftext|>"
    )
    return folder


def assert_same_embeddings(folder, heard, **options):
    """Before and after an export."""
    model, expected = uzaleat.load(folder, threads=1, monitor=heard), theirs(folder, **options)
    np.testing.assert_allclose(model.embed(ALL_TEXTS, **options), expected, rtol=0, atol=1e-4)
    assert "so 1 had to be cut" in heard.warnings
    model.export(out := folder.with_name("out"), format="hf")
    np.testing.assert_allclose(theirs(out, **options), expected, rtol=0, atol=1e-5)
    assert uzaleat.load(out).info()["pooling"] == model.info()["pooling"]
    return model


def assert_same_in_llama_cpp(model):
    model.export("m.gguf", format="gguf")
    with llama_cpp("m.gguf", 64, "--embeddings") as peer:
        np.testing.assert_allclose([*map(peer.embedding, TEXTS)], model.embed(TEXTS), rtol=0, atol=1e-3)


@pytest.mark.full
def test_every_mode_and_dense_modules_as_the_library_saves_them_now(bare, here, heard):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [modules.Dense(6 * 32, 20), modules.Normalize(), modules.Dense(20, 7, False, torch.nn.Identity())]
    pooling = modules.Pooling(32, tuple(MODES)[::-1], include_prompt=False)
    whole = [modules.Transformer(str(bare), max_seq_length=40), pooling, *steps]
    model = SentenceTransformer(modules=whole, device="cpu", prompts=PROMPTS, default_prompt_name="query")
    model.save(str(here / "new"), create_model_card=False)
    model = assert_same_embeddings(here / "new", heard)
    np.testing.assert_allclose(
        model.embed(ALL_TEXTS, prompt_name="document"), theirs("new", prompt_name="document"), rtol=0, atol=1e-4
    )
    with pytest.raises(UzaleatError, match="no prompt named 'passage'; its prompts are"):
        model.embed(TEXTS, prompt_name="passage")
    with pytest.raises(UzaleatError, match=r"llama\.cpp cannot run this model with the pooling lasttoken and"):
        model.export("m.gguf", format="gguf")
    with serving("new") as server:
        found = server.client.embeddings.create(model="any", input=ALL_TEXTS, dimensions=7).data
    np.testing.assert_allclose([one.embedding for one in found], model.embed(ALL_TEXTS), rtol=0, atol=1e-6)

    dense = here / "new/4_Dense/model.safetensors"  # which the cache of imports must notice
    save_file({name: -x for name, x in load_file(dense).items()}, dense)
    np.testing.assert_allclose(uzaleat.load("new").embed(ALL_TEXTS), theirs("new"), rtol=0, atol=1e-4)


def test_the_first_token_as_a_unit_vector(bare, heard):
    with_modules(bare, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "Normalize")
    assert_same_in_llama_cpp(assert_same_embeddings(bare, heard, prompt_name="query"))


@pytest.mark.full
def test_lowercasing_and_two_modes_in_the_old_layout(bare, heard):
    edit(bare / "tokenizer_config.json", do_lower_case=False)
    with_modules(bare, {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, do_lower_case=True)
    model = assert_same_embeddings(bare, heard)
    assert model.encode("The CLASS") == model.encode("the class")


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_decoder_with_no_head_embeds_its_last_token_and_writes_nothing(tied, here, heard):
    folder = with_modules(bare_decoder(here / "qwen", tied), {"pooling_mode_lasttoken": True}, "Normalize")
    model = assert_same_embeddings(folder, heard, prompt_name="query")
    assert json.loads((here / "out/config.json").read_text())["architectures"] == ["Qwen3Model"]
    for call in lambda: model.generate("a"), model.chat, lambda: model.choose("a", ["b", "c"]):
        with pytest.raises(UzaleatError, match="came with no head"):
            call()
    with serving("qwen") as server:
        found = server.client.embeddings.create(model="any", input=TEXTS, extra_body={"prompt_name": "query"}).data
        assert server.ask("/v1/completions", {"model": "any", "prompt": "a"})[0] == 400
    expected = model.embed(TEXTS, prompt_name="query")
    np.testing.assert_allclose([one.embedding for one in found], expected, rtol=0, atol=1e-6)
    assert_same_in_llama_cpp(model)


def test_a_decoder_with_no_pooling(llama, heard):
    with pytest.raises(UzaleatError, match="a decoder with no pooling of its own"):
        uzaleat.load(llama).embed(TEXTS)
    change_tensors(llama, lambda tensors: {name: x for name, x in tensors.items() if name != "lm_head.weight"})
    with pytest.raises(UzaleatError, match=r"lacks the tensor lm_head\.weight"):
        open_pretrained(llama, heard)
    edit(llama / "config.json", architectures=["LlamaModel"])
    uzaleat.load(llama).export(llama / "out", format="hf")
    assert not open_pretrained(llama / "out", heard).has_head


@pytest.mark.full
def test_tuning_keeps_the_pooling(bare, notes, heard):
    with_modules(bare, {"pooling_mode_max_tokens": True})
    uzaleat.train(notes, from_=bare, lora=2, steps=3, threads=1)
    model = uzaleat.load(threads=1)
    model.export("out", format="hf")
    np.testing.assert_allclose(model.embed(ALL_TEXTS), theirs("out"), rtol=0, atol=1e-4)
    assert np.abs(model.embed(ALL_TEXTS) - theirs(bare)).max() > 1e-3
    assert model.embed([]).shape == (0, 32)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("modules.json", ("models.Normalize", "models.LayerNorm"), r"module sentence_transformers\.models\.LayerNorm"),
        ("modules.json", ("sentence_transformers.models.Pooling", "own.Pooling"), r"the module own\.Pooling"),
        ("modules.json", ("1_Pooling", "../1_Pooling"), "not in a folder beside it"),
        ("modules.json", ("1_Pooling", "Pooling"), r"has no Pooling/config\.json"),
        ("modules.json", ("models.Normalize", "models.Dense"), r"has no 2_Normalize/model\.safetensors"),
        ("modules.json", ("}]", ""), "cut off or damaged"),
        ("1_Pooling/config.json", ('"mean"', '["median"]'), r'pooling_mode = \["median"\]'),
        ("sentence_bert_config.json", ("40", "-1"), "max_seq_length = -1"),
        ("sentence_bert_config.json", ("40", '40, "modality_config": {"message": {}}'), "modality_config"),
        ("config_sentence_transformers.json", ('"prompts"', '"default_prompt_name": "x", "y"'), "default_prompt_name"),
    ],
    ids=range(10),
)
def test_what_would_give_other_embeddings_is_refused_by_name(bare, name, change, message, heard):
    path = with_modules(bare, {"pooling_mode": "mean"}, "Normalize") / name
    path.write_text(path.read_text().replace(*change))
    with pytest.raises(UzaleatError, match=message):
        open_pretrained(bare, heard)
