"""Each family of encoders beside transformers, PEFT and llama.cpp, on a tiny model whose every weight is random."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers import normalizers

import uzaleat
from tests.engine.samples import loss_and_gradients, random_batch
from tests.interop.checkpoints import TEXT, VOCAB, edit
from tests.interop.encoders import ENCODERS, TEXTS, VOCABULARIES, hidden_states, loaded, save_encoder
from tests.interop.peers import llama_cpp, transformers_logits, transformers_tokenizer
from tests.interop.test_decoders import engine_of
from tests.interop.test_import import change_tensors
from tests.tokenizer.test_words import random_texts
from uzaleat.data.preparing.tokenizing import SpanEncoder
from uzaleat.engine import Adapter
from uzaleat.errors import UzaleatError
from uzaleat.interop import Config, export, open_pretrained
from uzaleat.interop.family import find_family
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.chat_template import Span
from uzaleat.tokenizer.tokenizer_json import parse_backend

FULL = pytest.mark.full
BATCH = random_batch([41], vocab=VOCAB - 15)
BATCH.inputs[:] += 5  # RoBERTa gives its padding token no position
IDS = BATCH.inputs.tolist()
UNTIED = {"tie_word_embeddings": False}
CASES = {name: {} for name in ENCODERS} | {
    "bert, untied": {"hidden_act": "relu", "type_vocab_size": 3, "layer_norm_eps": 0.01} | UNTIED,
    "roberta, untied": {"hidden_act": "silu", "pad_token_id": 3} | UNTIED,
    "distilbert, untied": {"activation": "gelu_new", "sinusoidal_pos_embds": True} | UNTIED,
}
QUIZ = [{"prompt": f"the {n}", "options": ["yes", "no"], "answer": n % 2} for n in range(12)]


def cases(names, quick=ENCODERS):
    marks = {name: [pytest.mark.xdist_group(name), *[FULL] * (name not in quick)] for name in names}
    return pytest.mark.parametrize("case", [pytest.param(name, marks=marks[name]) for name in names])


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(case, task="ForMaskedLM"):
        if (case, task) not in folders:
            folder = tmp_path_factory.mktemp("encoder")
            folders[case, task] = save_encoder(folder, case.partition(",")[0], task, **CASES[case])
        return folders[case, task]

    return folder_of


@pytest.fixture
def bert(saved, tmp_path):
    return shutil.copytree(saved("bert"), tmp_path / "bert")


@cases(CASES, quick=["bert", "distilbert", "xlm-roberta"])
def test_outputs_are_those_of_transformers_packed_and_after_export(case, saved, tmp_path, heard):
    theirs, parts = loaded(saved(case)), [IDS, IDS[3:9], IDS[:1], IDS[7:]]
    expected = transformers_logits(theirs, IDS)
    assert expected.std() > 0.5
    model = uzaleat.load(saved(case), threads=1, monitor=heard)
    np.testing.assert_allclose(model.logits(IDS), expected, rtol=0, atol=1e-4)
    for ids, states in zip(parts, model.hidden_states(parts), strict=True):
        np.testing.assert_allclose(states, hidden_states(theirs, ids), rtol=0, atol=1e-4)
    assert [*map(model.encode, TEXTS)] == transformers_tokenizer(saved(case))(TEXTS).input_ids

    model.export(out := tmp_path / "out", format="hf")
    np.testing.assert_array_equal(transformers_logits(loaded(out), IDS), expected)
    before, after = (transformers_tokenizer(folder) for folder in (saved(case), out))
    assert before.mask_token_id == after.mask_token_id == model.info()["mask_id"] is not None
    pairs = [tokenizer(TEXTS, TEXTS[::-1], padding=True) for tokenizer in (before, after)]
    for name in ["input_ids", *["token_type_ids"] * case.startswith("bert")]:
        assert pairs[0][name] == pairs[1][name]
    first, again = (open_pretrained(folder, heard) for folder in (saved(case), out))
    assert (again.sizes, again.settings) == (first.sizes, first.settings)
    assert again.tokenizer.to_dict() | {"special_tokens": 0} == first.tokenizer.to_dict() | {"special_tokens": 0}
    assert heard.warnings == ""


@cases(ENCODERS, quick=["bert"])
def test_lora_adapts_what_peft_does_with_the_same_gradients(case, saved, heard):
    import peft
    import torch

    theirs = loaded(saved(case))
    linear = {name: one for name, one in theirs.named_modules() if isinstance(one, torch.nn.Linear)}
    inner = [name for name, one in linear.items() if one is not theirs.get_output_embeddings()]
    theirs = peft.inject_adapter_in_model(peft.LoraConfig(r=3, lora_alpha=3, target_modules=inner), theirs).eval()
    factors = {}
    for name, factor in theirs.named_parameters():
        if factor.requires_grad:
            torch.nn.init.normal_(factor, std=0.1)
            layer, side, *_ = name.rsplit(".", 3)
            factors[f"{layer}.weight:{'left' if side == 'lora_A' else 'right'}"] = factor
    (loss := theirs(torch.tensor([IDS]), labels=torch.tensor(BATCH.targets[None]).long()).loss).backward()

    with engine_of(open_pretrained(saved(case), heard), Adapter(3)) as runtime:
        assert {weight.name for weight in runtime.engine.trace.learning_weights} == factors.keys()
        for weight in runtime.engine.trace.learning_weights:
            runtime.engine.set_weight(weight, factors[weight.name].detach().numpy().T)
        ours = loss_and_gradients(runtime.engine, BATCH)
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for name, factor in factors.items():
        assert np.abs(ours[name] - factor.grad.numpy().T).max() < 1e-4 * factor.grad.abs().max(), name


@cases(ENCODERS, quick=["bert", "xlm-roberta", "modernbert"])
def test_llama_cpp_gives_the_same_ids_and_embeddings(case, saved, tmp_path, heard):
    model, theirs = uzaleat.load(saved(case), threads=1, monitor=heard), loaded(saved(case))
    model.export(tmp_path / "m.gguf", format="gguf")
    with llama_cpp(tmp_path / "m.gguf", 64, "--embeddings") as peer:
        for text in TEXTS:
            ids = model.encode(text)
            assert peer.ids(text) == ids
            mean = hidden_states(theirs, ids).mean(0)
            np.testing.assert_allclose(peer.embedding(text), mean / np.linalg.norm(mean), rtol=0, atol=1e-3)
    assert heard.warnings == ""


@cases(ENCODERS, quick=[])
def test_one_that_learned_from_nothing_runs_in_both(case, train, here):
    train(arch=case)
    model = uzaleat.load(threads=1)
    ids = model.encode(text := 'The "class" statement')
    model.export("out", format="hf")
    assert transformers_tokenizer("out").encode(text) == ids
    np.testing.assert_allclose(transformers_logits(loaded(here / "out"), ids), model.logits(ids), rtol=0, atol=1e-4)
    model.export("m.gguf", format="gguf")
    with llama_cpp("m.gguf", 32, "--embeddings") as peer:
        np.testing.assert_allclose(peer.embedding(text), model.embed([text])[0], rtol=0, atol=1e-3)


@FULL
def test_from_nothing_it_learns_to_read_a_tokens_neighbours(here, english):
    """How common each token is gives 5.1, where it stays if its attention starts as noise."""
    (here / "text.txt").write_text(english, "utf-8")
    sizes = {"hidden": 64, "layers": 2, "context": 64, "vocab": 512, "batch": 16}
    uzaleat.train("text.txt", arch="bert", steps=800, threads=1, **sizes)
    assert uzaleat.load().info()["runs"][0]["validations"][-1]["loss"] < 4.6


@pytest.mark.parametrize("folder", [pytest.param("format-1", marks=FULL), "format-4"])
def test_a_modernbert_of_an_earlier_format_exports(folder, here):
    model = uzaleat.load(Path(__file__).parents[1] / "fixtures" / folder / "encoder.uleat", threads=1)
    model.export("out", format="hf")
    model.export("m.gguf", format="gguf")
    ids = model.encode("the cow?")
    np.testing.assert_allclose(transformers_logits(loaded(here / "out"), ids), model.logits(ids), rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", ["bert", "xlm-roberta"])
def test_prepared_data_is_encoded_by_the_word_with_the_ids_of_the_whole(case):
    library = tokenizers.Tokenizer.from_str(VOCABULARIES[case]().to_str())
    if case != "bert":  # as in the newer ones
        squeezing = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
        library.normalizer = normalizers.Sequence([normalizers.NFKC(), squeezing])
        library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = Tokenizer(parse_backend(library.to_str()), "", 0, [])
    assert tokenizer.word_end
    for text in random_texts():
        (ids,) = SpanEncoder(tokenizer, 1000).encode([Span(text, True)])
        assert np.frombuffer(ids, np.int32).tolist() == library.encode(text, add_special_tokens=False).ids, text


@pytest.mark.parametrize("model_type", ENCODERS)
def test_options_that_a_config_leaves_out_are_as_in_transformers(model_type):
    import transformers

    family, whole = find_family(model_type, "").family, transformers.AutoConfig.for_model(model_type)
    assert family.values_of(Config({}, "")) == family.values_of(Config(json.loads(whole.to_json_string(False)), ""))


@pytest.mark.parametrize("classes", [..., ["BertForPreTraining"]], ids=["no class", "a class"])
def test_the_oldest_layout(bert, classes, heard):
    """TensorFlow's names, buffers, a head for the next sentence, no model_type, and vocab.txt alone."""
    expected, tokenizer = transformers_logits(loaded(bert), IDS), transformers_tokenizer(bert)
    spare = {"bert.embeddings.position_ids": np.arange(64)[None], "cls.seq_relationship.bias": np.ones(2, np.float32)}

    def old(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    change_tensors(bert, lambda tensors: {old(name): x for name, x in tensors.items()} | spare)
    edit(bert / "config.json", model_type=..., architectures=classes)
    (bert / "vocab.txt").write_text("".join(f"{token}\n" for token in sorted(tokenizer.vocab, key=tokenizer.vocab.get)))
    (bert / "tokenizer.json").unlink()
    model = uzaleat.load(bert, threads=1, monitor=heard)
    np.testing.assert_allclose(model.logits(IDS), expected, rtol=0, atol=1e-4)
    assert [*map(model.encode, TEXTS)] == tokenizer(TEXTS).input_ids
    assert model.info()["mask_id"] == tokenizer.mask_token_id and heard.warnings == ""

    edit(bert / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(UzaleatError, match=r"has no tokenizer\.json"):
        open_pretrained(bert, heard)


@pytest.mark.parametrize(
    ("case", "options", "files"),
    [
        ("bert", {"do_lower_case": False}, False),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}, False),
        ("roberta", {"add_prefix_space": True}, False),
        ("roberta", {}, True),
    ],
    ids=str,
)
def test_a_tokenizers_options_and_older_files(case, options, files, saved, tmp_path, heard):
    folder = shutil.copytree(saved(case), tmp_path / "m")
    edit(folder / "tokenizer_config.json", **options)
    if files:
        VOCABULARIES[case]().model.save(str(folder))
        (folder / "tokenizer.json").unlink()
    ours, theirs = open_pretrained(folder, heard).tokenizer, transformers_tokenizer(folder)
    assert [*map(ours.encode_prompt, TEXTS)] == theirs(TEXTS).input_ids and ours.mask_id == theirs.mask_token_id
    if case == "bert":
        with pytest.raises(UzaleatError, match=r"llama\.cpp lowercases all text"):
            export(open_pretrained(folder, heard), "gguf", tmp_path / "m.gguf", None, heard)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_embedding_type": "relative_key"}, 'position_embedding_type = "relative_key"'),
        ({"is_decoder": True}, "is_decoder = true"),
        ({"hidden_act": "mish"}, 'hidden_act = "mish"'),
        ({"model_type": "roberta", "pad_token_id": 64}, "pad_token_id = 64"),
        ({"type_vocab_size": 3}, r"token_type_embeddings.weight as \[2, 32\]"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_config_that_would_give_other_outputs_is_refused_by_name(bert, changes, message, heard):
    edit(bert / "config.json", **changes)
    with pytest.raises(UzaleatError, match=message):
        open_pretrained(bert, heard)


def test_half_a_head_is_refused(bert, heard):
    change_tensors(bert, lambda tensors: {name: x for name, x in tensors.items() if name != "cls.predictions.bias"})
    with pytest.raises(UzaleatError, match=r"lacks the tensor cls\.predictions\.bias"):
        open_pretrained(bert, heard)


@pytest.mark.parametrize("task", ["Model", "ForSequenceClassification"])
@cases(ENCODERS, quick=["bert", "modernbert"])
def test_with_no_head_it_gives_hidden_states_and_exports_as_the_bare_model(case, task, saved, here, heard):
    theirs, model = loaded(saved(case, task)).base_model, uzaleat.load(saved(case, task), threads=1, monitor=heard)
    np.testing.assert_allclose(model.hidden_states([IDS])[0], hidden_states(theirs, IDS), rtol=0, atol=1e-4)
    assert "has no head" in heard.notes if task == "Model" else f"{task}, which is left out" in heard.warnings
    assert "does not use" not in heard.warnings and not model.info()["has_head"]
    (here / "text.txt").write_text(TEXT[:2000])
    for call in lambda: model.logits(IDS), lambda: model.evaluate("text.txt"):
        with pytest.raises(UzaleatError, match="came with no head"):
            call()

    model.export("out", format="hf")
    is_whole = task == "Model" or "roberta" not in case  # its classifiers have no pooler
    again = loaded(here / "out", **{} if is_whole else {"add_pooling_layer": False})
    assert type(again) is type(theirs) and again.state_dict().keys() == theirs.state_dict().keys()
    assert all((again.state_dict()[name] == x).all() for name, x in theirs.state_dict().items())


def test_with_no_head_it_learns_to_choose_and_from_text_a_new_head(saved, here, heard):
    (here / "quiz.jsonl").write_text("".join(json.dumps(record) + "\n" for record in QUIZ))
    (here / "text.txt").write_text(TEXT[:4000])
    uzaleat.import_model(saved("bert", "Model"), model="base.uleat", quantize="int8")
    options = {"lora": 2, "threads": 1, "monitor": heard}
    uzaleat.train("quiz.jsonl", from_="base.uleat", steps=2, **options)
    assert sum(uzaleat.load().choose("the 1", ["yes", "no"])) == pytest.approx(1)
    assert not uzaleat.load().info()["has_head"] and "a new one learns" not in heard.warnings

    uzaleat.train("text.txt", model="model.uleat", steps=30, **options)
    assert "a new one learns" in heard.warnings
    uzaleat.load().export("out", format="hf")
    uzaleat.import_model("model.uleat", model="fp32.uleat")
    model = uzaleat.load("fp32.uleat", threads=1)
    theirs = loaded(here / "out", spare={"bert.pooler.dense.weight", "bert.pooler.dense.bias"})
    assert theirs.cls.predictions.bias.abs().min() > 0  # which starts at zero, and which no LoRA changes
    np.testing.assert_allclose(transformers_logits(theirs, IDS), model.logits(IDS), rtol=0, atol=1e-4)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_text_that_spells_a_special_token_stays_text(model_type, tmp_path, heard):
    backend = VOCABULARIES[model_type]()
    special = {
        i: token.content
        for i, token in backend.get_added_tokens_decoder().items()
        if "unk" not in token.content.lower()
    }
    tokenizer = open_pretrained(save_encoder(tmp_path, model_type), heard).tokenizer
    assert len(special) > 3 and not special.keys() & set(tokenizer.encode(" a".join(special.values())))
