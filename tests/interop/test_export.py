"""Exports give our text in transformers and llama.cpp."""

import json
import re
import signal
from dataclasses import replace
from importlib.resources import files

import gguf
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.conftest import TINY
from tests.interop.checkpoints import (
    CHATML,
    DECODERS,
    TEXT,
    VOCAB,
    adding,
    byte_level,
    edit,
    save_checkpoint,
    save_tokenizer,
    sentence_piece,
)
from tests.interop.peers import (
    llama_cpp,
    llama_cpp_greedy,
    transformers_greedy,
    transformers_logits,
    transformers_model,
    transformers_tokenizer,
)
from uzaleat import UzaleatError
from uzaleat.interop import export, open_pretrained
from uzaleat.options import ModelOptions
from uzaleat.plugins.source import PluginSource
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.bpe import train_tokenizer


def contents(path):
    reader = gguf.GGUFReader(path)
    return {name: field.contents() for name, field in reader.fields.items()}, {t.name: t for t in reader.tensors}


@pytest.fixture
def model(llama, heard):
    return open_pretrained(llama, heard)


def test_a_gguf_has_the_tokens_template_and_ends_and_no_padding(llama, tmp_path, heard):
    backend = byte_level()
    backend.add_tokens(["<think>"])
    save_tokenizer(llama, backend, chat_template=CHATML, eos_token="<|im_end|>", bos_token="<|im_start|>")
    edit(llama / "generation_config.json", eos_token_id=[0, 2, 40, 41])
    model = open_pretrained(llama, heard)
    export(model, "gguf", tmp_path / "m.gguf", None, heard)
    facts, tensors = contents(tmp_path / "m.gguf")
    assert facts["tokenizer.ggml.tokens"] == [backend.id_to_token(i) for i in range(VOCAB - 9)]
    assert facts["tokenizer.ggml.token_type"] == [3, 3, 3] + [1] * (VOCAB - 13) + [4]
    assert [facts[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "eot", "eom")] == [1, 2, 0, 40]
    assert (facts["tokenizer.chat_template"], facts["tokenizer.ggml.add_bos_token"]) == (CHATML, False)
    assert f"may not stop at {backend.id_to_token(41)}\n" in heard.warnings
    np.testing.assert_array_equal(tensors["output.weight"].data, model.read("lm_head.weight").T[: VOCAB - 9])


def test_rows_that_are_no_multiple_of_32_stay_wide_and_are_announced(model, tmp_path, heard):
    export(model, "gguf", tmp_path / "wide.gguf", None, heard)
    export(model, "gguf", tmp_path / "narrow.gguf", "int8", heard)
    (_, wide), (_, narrow) = contents(tmp_path / "wide.gguf"), contents(tmp_path / "narrow.gguf")
    assert "2 of 16 matrices stay in float32" in heard.warnings and "theirs are 48" in heard.warnings
    for name, tensor in narrow.items():
        assert tensor.tensor_type.name == ("F32" if "norm" in name or "down" in name else "Q8_0")
        error = gguf.dequantize(tensor.data, tensor.tensor_type) - wide[name].data
        assert np.abs(error).max() < np.abs(wide[name].data).max() / 200


@pytest.mark.full
def test_what_the_target_cannot_run_is_refused_with_what_it_can(model, tmp_path, heard, monkeypatch):
    def refused(message, format="gguf", quantize=None, **changes):
        with pytest.raises(UzaleatError, match=message):
            export(replace(model, **changes), format, tmp_path / "new/out", quantize, heard)
        assert not (tmp_path / "new").exists()

    def source(**options):
        return PluginSource.chosen_by(ModelOptions(**options))

    refused(
        "gpt cannot be exported .* --arch .*gpt2 or .*llama or .*modernbert or .*rwkv4",
        "hf",
        source=source(arch="gpt"),
    )
    refused("rwkv4 cannot be exported to a GGUF file.* --arch .*gpt2 or .*llama", source=source(arch="rwkv4"))
    refused("with activation = relu", source=source(arch="gpt2"), settings={"activation": "relu"})
    refused("a multiple of its heads", "hf", settings={"heads": 3, "head_dim": 8})
    refused("hf cannot be quantized; leave out --quantize, or use --format gguf", "hf", "int8")
    refused("cannot split text as", tokenizer=Tokenizer.from_bytes(b"1\nt h\n", "t"))

    text = (files("uzaleat.models") / "llama.gutr").read_text()
    (own := tmp_path / "llama.gutr").write_text(text.replace("GatedMlp(", "GatedMlp(relu, "))
    refused("this llama, which is not the built-in model of that name", source=source(plugin=own))
    refused("other weights than the installed one", source=replace(model.source, gutr=text.replace("o_proj", "out")))
    own.write_text(text)
    for same in source(plugin=own), replace(model.source, gutr=text + "// of another version"):
        export(replace(model, source=same), "hf", tmp_path / "same", None, heard)


QUESTIONS = {"Who wrote this?": "A small model did.", "Name a cat": "Кот, of 12 years 🙂", "\nWhy?": "Just so."}
TRAINED = {
    **{arch: {"arch": arch, "layers": 2} for arch in ["gpt2", *DECODERS]},
    "llama, tied, with rows of 40": {"arch": "llama", "hidden": 40, "settings": {"tied": True, "heads": 2}},
}


@pytest.fixture(scope="module", params=[pytest.param(n, marks=[pytest.mark.full] * (n != "llama")) for n in TRAINED])
def chatty(request, tmp_path_factory):
    """A model that was trained here from nothing, and has its answers by heart."""
    folder = tmp_path_factory.mktemp("chatty")
    rows = [{"prompt": question, "response": answer} for question, answer in QUESTIONS.items()] * 8
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = TINY | {"steps": 200, "sample_every": 0, "context": 64} | TRAINED[request.param]
    uzaleat.train(folder / "data.jsonl", model=folder / "model.uleat", **options)
    model = uzaleat.load(folder / "model.uleat", threads=1)
    assert {question: model.chat(temperature=0).reply(question).finish().text for question in QUESTIONS} == QUESTIONS
    return model


def test_transformers_chats_as_a_model_that_was_trained_here(chatty, tmp_path):
    chatty.export(tmp_path, format="hf")
    tokenizer = transformers_tokenizer(tmp_path)
    for question, answer in QUESTIONS.items():
        chat = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert tokenizer.decode(transformers_greedy(tmp_path, ids, 30)) == answer
    ours = chatty.generate("Name a", temperature=0, max_tokens=20)
    assert transformers_greedy(tmp_path, tokenizer.encode("Name a"), 20) == ours.token_ids


@pytest.mark.full
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_llama_cpp_chats_as_a_model_that_was_trained_here(chatty, quantize, tmp_path):
    chatty.export(out := tmp_path / "m.gguf", format="gguf", quantize=quantize)
    with llama_cpp(out) as peer:
        assert {question: peer.reply(question, 30)["content"] for question in QUESTIONS} == QUESTIONS


@pytest.mark.full
def test_a_model_of_plain_text_stays_one_and_its_tokenizer_adds_what_ours_does(model, tmp_path, heard):
    backend = sentence_piece()  # whose start token this model was never trained with
    for number, tokenizer in enumerate(
        [Tokenizer.from_json(backend.to_str()), train_tokenizer(["ab"], 300).with_mask()]
    ):
        export(replace(model, tokenizer=tokenizer), "hf", out := tmp_path / str(number), None, heard)
        assert transformers_tokenizer(out).encode("the a") == tokenizer.encode_prompt("the a")
        assert not open_pretrained(out, heard).knows_turns
    assert heard.notes.count("learned from plain text") == 1


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
WORDS += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def splitting_as_llama_3():
    backend, splitters = byte_level(), tokenizers.pre_tokenizers
    words = splitters.Split(tokenizers.Regex(WORDS), "isolated")
    backend.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.model.ignore_merges = True
    return adding(backend, "<|im_start|> $A")


IMPORTED = {
    "gpt2, untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 37}, byte_level),
    "llama 3": (
        "llama",
        {"head_dim": 12, "attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
        splitting_as_llama_3,
    ),
    "llama 2": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}, sentence_piece),
    "no merges": (
        "llama",
        {},
        lambda: tokenizers.Tokenizer.from_str(train_tokenizer(["a"], 259).to_dict()["tokenizer"]),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize(("model_type", "options", "backend"), IMPORTED.values(), ids=IMPORTED)
def test_llama_cpp_gives_the_ids_and_text_of_an_import(model_type, options, backend, tmp_path, english):
    folder = save_checkpoint(tmp_path / "in", model_type, **options)
    save_tokenizer(folder, backend := backend(), tokenizer_class="LlamaTokenizer")
    tensors = load_file(folder / "model.safetensors")  # the server would hold back bytes that are no character
    tensors["lm_head.weight"][[i for i in range(VOCAB) if not re.fullmatch("[ -~]+", backend.decode([i]))]] = 0
    save_file(tensors, folder / "model.safetensors")
    uzaleat.import_model(folder, model=tmp_path / "m.uleat")
    model, tokenizer = (
        uzaleat.load(tmp_path / "m.uleat", threads=1),
        open_pretrained(folder, uzaleat.Monitor()).tokenizer,
    )
    model.export(out := tmp_path / "m.gguf", format="gguf")
    text = english[:3000] + "It's 3456 кот 🙂\n\n\n  x"
    ours = model.generate("The class of the", temperature=0, max_tokens=30).token_ids
    with llama_cpp(out) as peer:
        assert peer.ids(text) == tokenizer.encode_prompt(text)
        assert peer.greedy("The class of the", 30)["tokens"] == ours and len(set(ours)) > 5


@pytest.mark.full
@pytest.mark.parametrize("lora", [None, 8])
def test_a_base_model_learns_its_new_chat_tokens_and_exports_them(lora, jsonl, here, heard):
    base = save_checkpoint(here / "base", "gpt2", vocab_size=VOCAB - 12)
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([TEXT], VOCAB - 12, special_tokens=["<|endoftext|>"], show_progress=False)
    save_tokenizer(base, backend, eos_token="<|endoftext|>")
    data = jsonl("data.jsonl", [{"prompt": question, "response": answer} for question, answer in QUESTIONS.items()] * 8)
    options = {"from_": base, "lora": lora, "steps": 300, "lr": 0.01, "batch": 4, "threads": 1, "sample_every": 0}
    uzaleat.train(data, model="whole.uleat", **options)

    def interrupt(progress):
        if progress.step == 100:
            signal.raise_signal(signal.SIGINT)

    heard.progress = interrupt
    with pytest.raises(KeyboardInterrupt):
        uzaleat.train(data, monitor=heard, **options)
    uzaleat.train(data, **options)
    model = uzaleat.load(threads=1)
    replies = {question: model.chat(temperature=0).reply(question).finish() for question in QUESTIONS}
    assert {question: reply.text for question, reply in replies.items() if reply.stopped} == QUESTIONS

    model.export("out", format="hf")
    tokenizer, chat = transformers_tokenizer("out"), [{"role": "user", "content": "Name a cat"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert {VOCAB - 12, VOCAB - 11} < set(ids)
    np.testing.assert_array_equal(model.logits(ids), uzaleat.load("whole.uleat", threads=1).logits(ids))
    np.testing.assert_allclose(
        transformers_logits(transformers_model("out"), ids), model.logits(ids), rtol=0, atol=1e-4
    )
    assert transformers_greedy("out", ids, 30) == replies["Name a cat"].token_ids
    if not lora:
        model.export("out.gguf", format="gguf")
        assert llama_cpp_greedy("out.gguf", "Name a cat", 30, chat=True) == QUESTIONS["Name a cat"]
