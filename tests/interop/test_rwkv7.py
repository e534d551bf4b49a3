"""RWKV-7's checkpoints beside the `rwkv` package and llama.cpp, on a tiny model whose every weight is random."""

import contextlib
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import uzaleat
from tests.engine.samples import loss_and_gradients, next_logits, random_batch
from tests.interop.checkpoints import edit, letters
from tests.interop.peers import llama_cpp, transformers_tokenizer
from tests.interop.rwkv_checkpoints import BLANK_LINE, SHAPE, TOKENS, random_weights, save_fla, save_rwkv7
from tests.interop.test_decoders import engine_of
from tests.models.test_published import rwkv as rwkv
from tests.serving.servers import serving
from tests.tokenizer.test_published_templates import DIALOGUES
from uzaleat import UzaleatError
from uzaleat.engine import Adapter
from uzaleat.importing import open_tokenizer
from uzaleat.interop import export, open_pretrained
from uzaleat.tokenizer import world
from uzaleat.training.plan import sizing

pytestmark = pytest.mark.xdist_group("rwkv7")

PTH = "tiny-ctx256.pth"
BATCH = random_batch([41], vocab=len(TOKENS))
IDS = BATCH.inputs.tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    weights = save_rwkv7(folder := tmp_path_factory.mktemp("rwkv7"))
    save_fla(folder / "fla", weights)
    save_fla(folder / "old fla", weights, stacked=True)
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def logits_of(rwkv, pth, ids):
    return rwkv(str(pth.with_suffix("")), "cpu fp32").forward(ids, None, full_output=True)[0].numpy()


@pytest.mark.parametrize(
    ("name", "dtype"), [(PTH, "bfloat16"), ("tiny.st", "float16"), ("fla", "float32"), ("old fla", "float32")]
)
def test_each_layout_gives_the_logits_of_the_package_whole_and_from_the_cache(name, dtype, saved, rwkv, here, heard):
    model, expected = open_pretrained(saved / name, heard), logits_of(rwkv, saved / PTH, IDS)
    assert expected.std() > 0.5
    assert (model.dtype, model.sizes.context, model.knows_turns) == (dtype, 4096 if ".st" in name else 256, True)
    assert (model.tokenizer.stop_ids, model.tokenizer.chat_template) == ((0,), world.TEMPLATE)
    assert open_tokenizer(saved / name, heard) == (model.tokenizer, None, model.sizes.context)
    np.testing.assert_allclose(uzaleat.load(saved / name, threads=1).logits(IDS), expected, rtol=0, atol=1e-4)
    with engine_of(model) as runtime:
        decoded = [next_logits(runtime.engine, BATCH.inputs[:7])]
        decoded += [next_logits(runtime.engine, BATCH.inputs[i : i + 1], i) for i in range(7, len(IDS))]
    np.testing.assert_allclose(decoded, expected[6:], rtol=0, atol=1e-4)
    assert heard.warnings == ""


@pytest.mark.parametrize("name", [PTH, "tiny.st"])
def test_sizes_are_found_where_shapes_coincide(name, rwkv, tmp_path, heard):
    save_rwkv7(tmp_path, hidden=32, layers=1, width=16, ranks=dict.fromkeys("wavg", 32))
    with engine_of(open_pretrained(tmp_path / name, heard)) as runtime:
        ours = next_logits(runtime.engine, BATCH.inputs)
    np.testing.assert_allclose(ours, logits_of(rwkv, tmp_path / PTH, IDS)[-1], rtol=0, atol=1e-4)


def test_lora_has_the_gradients_of_autograd_through_the_package(saved, rwkv, monkeypatch, heard):
    oracle, factors = rwkv(str(saved / PTH.removesuffix(".pth")), "cpu fp32"), {}
    torch.manual_seed(0)
    with engine_of(open_pretrained(saved / PTH, heard), Adapter(3)) as runtime:
        for weight in runtime.engine.trace.learning_weights:
            factors[weight.name] = (0.1 * torch.randn(weight.shape)).requires_grad_()
            runtime.engine.set_weight(weight, factors[weight.name].detach().numpy())
        ours = loss_and_gradients(runtime.engine, BATCH)
    adapted = {name.partition(":")[0] for name in factors}
    assert adapted >= {
        name for name, x in oracle.z.items() if x.ndim == 2 and name.startswith("blocks") and "ght" in name
    }
    for name in adapted:
        oracle.z[name] = oracle.z[name] + (factors[f"{name}:left"] @ factors[f"{name}:right"]).view_as(oracle.z[name])
    with monkeypatch.context() as patch:
        patch.setattr(torch, "no_grad", contextlib.nullcontext)
        state = oracle.generate_zero_state()
        logits = torch.stack([oracle.forward(token, state)[0] for token in IDS])
    (loss := torch.nn.functional.cross_entropy(logits, torch.tensor(BATCH.targets).long())).backward()
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for name, factor in factors.items():
        assert np.abs(ours[name] - factor.grad.numpy()).max() < 1e-4 * factor.grad.abs().max(), name


def test_exports_have_the_published_layouts(saved, rwkv, tmp_path, heard):
    model, folder, pth = open_pretrained(saved / "tiny.st", heard), tmp_path / "hf", tmp_path / "out.pth"
    export(model, "hf", folder, None, heard, "float32")
    torch.testing.assert_close(
        *(load_file(one / "model.safetensors") for one in (folder, saved / "fla")), rtol=0, atol=0
    )
    again, config = open_pretrained(folder, heard), json.loads((folder / "config.json").read_text())
    assert (again.sizes, again.settings, again.tokenizer.stop_ids) == (model.sizes, model.settings, (0,))
    assert (config["eos_token_id"], config["num_heads"], again.tokenizer.reply_end) == ([0, BLANK_LINE], 2, "\n\n")
    theirs, dialogue = transformers_tokenizer(folder), DIALOGUES["tools, reasoning and more"]
    given = dialogue.to_json()
    ids = theirs.apply_chat_template(given["messages"], given["tools"], add_generation_prompt=True, return_dict=False)
    assert ids == model.tokenizer.chat_prompt(dialogue).ids

    for dtype in "float16", "bfloat16":  # the second replaces the first
        export(model, "pth", pth, None, heard, dtype)
    written, expected = (torch.load(path, weights_only=True) for path in (pth, saved / PTH))
    expected |= {f"blocks.0.att.v{n}": 0 * expected[f"blocks.0.att.v{n}"] for n in range(3)}
    torch.testing.assert_close(written, expected, rtol=0, atol=0)
    np.testing.assert_array_equal(logits_of(rwkv, pth, IDS), logits_of(rwkv, saved / PTH, IDS))
    assert all(tensor.data_ptr() % 64 == 0 for tensor in torch.load(pth, mmap=True).values())
    assert heard.warnings == ""


def test_llama_cpp_reads_and_writes_the_same_tokens(saved, rwkv, tmp_path, heard):
    model, text = open_pretrained(saved / PTH, heard), "a\\'b \"\u3002\n\n\t\x7f\u00e9 to me"
    export(model, "gguf", tmp_path / "m.gguf", None, heard, "float32")
    with llama_cpp(tmp_path / "m.gguf", 256) as peer:
        reply = peer.ask("/completion", prompt=IDS[:23], n_predict=24, temperature=0, n_probs=9, return_tokens=True)
        assert peer.ids(text) == model.tokenizer.encode_prompt(text)
        for dialogue in DIALOGUES.values():
            asked = type(dialogue)(dialogue.messages[:-1], dialogue.tools)
            assert (
                peer.ids(peer.ask("/apply-template", **asked.to_json())["prompt"])
                == model.tokenizer.chat_prompt(asked).ids
            )
    logits = logits_of(rwkv, saved / PTH, IDS[:23] + reply["tokens"][:-1])[22:, : len(TOKENS) + 1]
    assert len(reply["tokens"]) > 4 and reply["tokens"] == logits.argmax(1).tolist()
    chances = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for expected, step in zip(chances, reply["completion_probabilities"], strict=True):
        found = {one["id"]: one["logprob"] for one in step["top_logprobs"]}
        np.testing.assert_allclose([*found.values()], expected[[*found]], rtol=0, atol=1e-3)
    assert heard.warnings == ""


ANSWERS = {"cat": "meow\nmeow", "dog": "woof"}


@pytest.mark.full
@pytest.mark.parametrize("begins", ["from a .pth", "with its own tokenizer", "with RWKV's"])
def test_a_trained_model_chats_and_stops_here_and_in_llama_cpp(begins, saved, jsonl, rwkv, here, heard):
    rows = [
        {"prompt": question, "response": answer.replace("\n", "\n\n" if "own" not in begins else "\n")}
        for question, answer in ANSWERS.items()
    ]
    options = {"from_": saved / PTH, "lora": 8, "lr": 0.01} if "pth" in begins else {"arch": "rwkv7"}
    options |= {"tokenizer": saved / world.FILE_NAME} if "RWKV" in begins else {}
    uzaleat.train(jsonl("animals.jsonl", rows * 8), steps=200, threads=1, sample_every=0, monitor=heard, **options)
    with uzaleat.load("model.uleat", threads=1) as model:
        replies = {question: model.chat(temperature=0).reply(question).finish() for question in ANSWERS}
        assert {question: reply.text for question, reply in replies.items() if reply.stopped} == ANSWERS
        for format in "gguf", "hf", "pth":
            model.export(f"out.{format}", format=format, dtype="float32")
        ids = [token % 256 for token in IDS]
        expected = model.logits(ids)
    np.testing.assert_allclose(logits_of(rwkv, here / "out.pth", ids)[:, : expected.shape[1]], expected, atol=1e-3)
    with llama_cpp(here / "out.gguf") as peer, serving(here / "model.uleat") as server:
        for question, answer in ANSWERS.items():
            request = {"messages": [{"role": "user", "content": question}], "temperature": 0, "model": "any"}
            assert server.client.chat.completions.create(**request).choices[0].message.content == answer
            assert peer.ask("/v1/chat/completions", **request)["choices"][0]["message"]["content"].strip() == answer


def test_the_vocabulary_is_found_or_asked_for(copy, monkeypatch, heard):
    (copy / world.FILE_NAME).unlink()
    with pytest.raises(UzaleatError, match=r"has 400 tokens, .* put its tokenizer\.json beside it"):
        open_pretrained(copy / PTH, heard)
    letters().save(str(copy / "tokenizer.json"))
    edit(copy / "generation_config.json", temperature=0.1)
    model = open_pretrained(copy / PTH, heard)
    assert not model.sampling
    assert (model.tokenizer.encode("ab"), model.tokenizer.stop_ids, model.knows_turns) == ([28], (0,), False)

    torch.save(random_weights(**SHAPE | {"vocab": 65536, "hidden": 8, "width": 8, "layers": 1}), copy / PTH)
    assert open_pretrained(copy / PTH, heard).tokenizer.encode("Hello\n\n") == [33155, 261]
    monkeypatch.setitem(sys.modules, "rwkv", None)
    with pytest.raises(UzaleatError, match=f"`pip install rwkv` brings it, or else put {world.FILE_NAME} beside"):
        open_pretrained(copy / PTH, heard)


def test_a_folder_keeps_a_chat_format_of_its_own(copy, heard):
    template = "{% for m in messages %}{{ m.role + ':' + m.content + '\x17' }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    edit(copy / "fla/tokenizer_config.json", chat_template=template)
    assert open_pretrained(copy / "fla", heard).tokenizer.reply_end == "\x17"
    edit(copy / "fla/tokenizer_config.json", added_tokens_decoder={"65531": {"content": "<|audio|>"}})
    with pytest.raises(UzaleatError, match=r"added_tokens_decoder\.65531\.content"):
        open_pretrained(copy / "fla", heard)


@pytest.mark.parametrize(
    "change",
    [
        {"attn": {"layers": [1], "num_heads": 2}},
        {"value_dim": [128, 256, 128]},
        {"norm_bias": False},
        {"norm_first": False},
        {"hidden_act": "relu"},
        {"head_dim": 48},
        {"auto_map": {"AutoModelForCausalLM": "own.Hybrid"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_option_that_is_not_implemented_is_refused_by_name(change, copy, heard):
    edit(copy / "fla/config.json", **change)
    with pytest.raises(UzaleatError, match=f"config.json has {next(iter(change))} = "):
        open_pretrained(copy / "fla", heard)


def test_other_files_are_explained(copy, heard, monkeypatch):
    weights, one = torch.load(copy / PTH), torch.ones(1)
    for tensors, message in [
        (weights | {"blocks.0.att.time_maa_x": one}, "holds RWKV-6"),
        (weights | {"blocks.0.ffn.s_emb.weight": one}, "DeepEmbed"),
        (weights | {"blocks.0.qkv.q1": one}, r"does not use: blocks\.0\.qkv\.q1; it is a variant"),
        (weights | {"blocks.1.att.g2": one}, r"holds blocks\.1\.att\.g2 as \[1\]"),
        ({"blocks.0.att.time_state": one}, "a tuned state"),
        ({"fc.weight": one}, "no checkpoint of RWKV-7, since it has no matrix emb.weight"),
    ]:
        torch.save(tensors, copy / PTH)
        with pytest.raises(UzaleatError, match=message):
            open_pretrained(copy / PTH, heard)
    monkeypatch.chdir(copy.parent)
    with pytest.raises(UzaleatError, match=f"name one of its files:\n  copy/{PTH}\n  copy/tiny.st$"):
        open_pretrained("copy", heard)
    for name in "absent.pth", "copy/absent.pth", "copy/fla/absent.pth":
        with pytest.raises(UzaleatError, match="does not exist here"):
            open_pretrained(name, heard)


def test_heads_of_another_width_go_only_where_they_run_the_same(tmp_path, heard):
    save_fla(tmp_path / "fla", save_rwkv7(tmp_path, width=32), head_dim=None, num_heads=4)
    for name, eps, refused in (PTH, 64e-5, "hf"), ("fla", 32e-5, "pth"):
        model = open_pretrained(tmp_path / name, heard)
        assert model.settings["head_eps"] == eps
        for format in refused, "gguf":
            with pytest.raises(UzaleatError, match=r"heads of 32|head_eps"):
                export(model, format, tmp_path / "out", None, heard)


def test_a_width_that_is_chosen_has_whole_heads(here, notes, monkeypatch):
    monkeypatch.setattr(sizing, "LADDER", [(96, 1), (128, 1)])
    for arch, width in ("rnn", 96), ("rwkv7", 128):
        uzaleat.train(notes, model=f"{arch}.uleat", arch=arch, vocab=300, steps=1, threads=1, sample_every=0)
        assert uzaleat.load(f"{arch}.uleat", threads=1).info()["sizes"]["hidden"] == width
