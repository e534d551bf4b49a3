"""Under LoRA, the special tokens that a base model never learned."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.end_to_end.test_pretrained import published as published
from tests.interop.checkpoints import CHATML, VOCAB, byte_level, edit, save_tokenizer
from tests.interop.peers import transformers_greedy, transformers_tokenizer
from tests.interop.test_real import BERT, SMOL
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import Header

START, END, THINK = 1, 2, VOCAB - 10
RESERVED = [START, END, *range(VOCAB - 10, VOCAB)]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WIDTH = 128
QUESTIONS = {"Name a cat": "Tom", "Name a dog": "a long name"}


def related_rows(random):
    """As in a trained model, each has something in common with a few others."""
    return 0.1 * (random.normal(size=(40, WIDTH))[np.arange(VOCAB) % 40] + 0.6 * random.normal(size=(VOCAB, WIDTH)))


UNTRAINED = {
    "alike": lambda rows, random: rows[-1] + 0.002 * random.normal(size=WIDTH),
    "zero": lambda rows, random: 0,
    "mean": lambda rows, random: rows.mean(0),
    "random": lambda rows, random: 0.1 * random.normal(size=WIDTH),
    "trained": None,
}


def save_base(folder, kind="alike", tied=False, tokens=RESERVED, matrices=(EMBEDDING, HEAD), added=("<think>",)):
    """A Llama checkpoint with a chat template, in which the rows of `tokens` are of that kind."""
    random, layer = np.random.default_rng(0), "model.layers.0"
    tensors = {name: related_rows(random) for name in [EMBEDDING, HEAD][: 2 - tied]}
    for rows in (rows for name, rows in tensors.items() if name in matrices and UNTRAINED[kind]):
        for token in tokens:
            rows[token] = UNTRAINED[kind](rows, random)
    parts = [*(f"self_attn.{part}" for part in "qkvo"), *(f"mlp.{part}" for part in ("gate", "up", "down"))]
    tensors |= {f"{layer}.{part}_proj.weight": 0.05 * random.normal(size=(WIDTH, WIDTH)) for part in parts}
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    tensors |= {f"{name}.weight": np.ones(WIDTH) for name in norms}
    (folder := Path(folder)).mkdir()
    save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / "model.safetensors")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCAB, "max_position_embeddings": 64, "tie_word_embeddings": tied}
    edit(folder / "config.json", model_type="llama", bos_token_id=0, eos_token_id=0, **sizes)
    (backend := byte_level()).add_tokens(list(added))
    save_tokenizer(folder, backend, eos_token="<|endoftext|>", chat_template=CHATML)
    return folder


@pytest.fixture
def dialogues(jsonl):
    return jsonl("data.jsonl", [{"prompt": question, "response": answer} for question, answer in QUESTIONS.items()] * 2)


@pytest.fixture
def tune(dialogues):
    def tune(data=dialogues, **options):
        usual = {"from_": "base", "lora": 4, "steps": 1, "sample_every": 0, "threads": 1}
        return uzaleat.train(data, **usual | options)

    return tune


def learning(path="model.uleat"):
    return Header.read(Checkpoint(Path(path))).adapter.tokens


def ended_answers(path="model.uleat"):
    model = uzaleat.load(path, threads=1)
    replies = {question: model.chat(temperature=0, max_tokens=12).reply(question).finish() for question in QUESTIONS}
    return {question: reply.text for question, reply in replies.items() if reply.stopped}


@pytest.mark.full
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", UNTRAINED)
def test_each_kind_of_untrained_row_is_found(tune, kind, tied):
    save_base("base", kind, tied, RESERVED if kind == "alike" else [END])
    tune()
    assert learning() == {"trained": [], "alike": [START, END]}.get(kind, [END])


@pytest.mark.parametrize(("matrix", "expected"), [(EMBEDDING, [START, END]), (HEAD, [END])])
def test_a_head_counts_only_for_what_is_predicted(tune, matrix, expected):
    save_base("base", matrices=[matrix])
    tune()
    assert learning() == expected


@pytest.mark.parametrize(
    ("kind", "tied", "quantize"), [("alike", False, None), ("alike", True, "int8"), ("zero", True, None)]
)
def test_it_learns_to_stop_and_so_does_the_merged_model(tune, kind, tied, quantize):
    uzaleat.import_model(save_base("base", kind, tied), model="base.uleat", quantize=quantize)
    tune(from_="base.uleat", steps=60, lr=0.01)
    uzaleat.import_model("model.uleat", model="merged.uleat")
    assert ended_answers() == ended_answers("merged.uleat") == QUESTIONS


def test_an_export_has_the_learned_rows_and_the_others_as_they_were(tune):
    before = load_file(save_base("base") / "model.safetensors")
    tune(steps=3)
    uzaleat.load().export("out", format="hf")
    after = load_file("out/model.safetensors")
    assert np.flatnonzero((after[HEAD] != before[HEAD]).any(1)).tolist() == [START, END]
    assert np.flatnonzero((after[EMBEDDING] != before[EMBEDDING]).any(1)).tolist() == [START, END]


def test_a_stopped_run_resumes_to_the_same_bits(tune, stopper, weight_bits):
    save_base("base")
    tune(steps=6, model="whole.uleat")
    with pytest.raises(KeyboardInterrupt):
        tune(steps=6, monitor=stopper(3))
    shutil.rmtree("base")
    tune(steps=6, from_=None)
    assert (learning(), weight_bits()) == ([START, END], weight_bits("whole.uleat"))


@pytest.mark.full
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_gains_the_tokens_of_later_data_and_keeps_what_it_learned(tune, jsonl, notes, tied):
    save_base("base", tied=tied)
    thoughts = jsonl("thoughts.jsonl", [{"text": "<think> a cat"}])
    tune(notes)
    assert learning() == []
    for data, expected in ((thoughts, [THINK]), ("data.jsonl", [THINK, START, END])):
        before = uzaleat.load().logits([START, THINK, END])
        tune(data, from_=None, model="model.uleat", lr=1e-12)
        assert learning() == expected
        np.testing.assert_allclose(uzaleat.load().logits([START, THINK, END]), before, atol=1e-5)
        tune(data, from_=None, steps=3, lr=0.01)


def test_a_model_that_learned_plain_text_here_learns_its_turn_tokens(tune, train):
    train(arch="gpt2", model="base.uleat", context=64)
    tune(from_="base.uleat")
    assert learning() == list(Header.read(Checkpoint(Path("base.uleat"))).tokenizer.chat_ids)


def test_more_tokens_than_an_adapter_holds_are_refused(tune, jsonl, here, monkeypatch):
    monkeypatch.setattr("uzaleat.training.plan.tuning.MAX_TOKENS", 3)
    save_base("base", added=["<a>", "<b>"])
    with pytest.raises(uzaleat.UzaleatError, match=r"uses 4 special tokens .* can teach 3; leave out --lora"):
        tune(jsonl("more.jsonl", [{"prompt": "<a>", "response": "<b>"}]))
    assert not (here / "model.uleat").exists()


@pytest.mark.full
@pytest.mark.parametrize("where", ["vulkan", "cluster"])
def test_it_learns_to_stop_on_a_gpu_and_in_a_cluster(dialogues, script_path, where):
    command = [script_path, "train", "--data", dialogues, "--from", save_base("base"), "--lora=4", "--steps=60"]
    command += ["--lr=0.01", "--threads=1", "--sample-every=0"]
    if where == "cluster":
        command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", *command, "--cluster"]
    else:
        command += [f"--device={chosen_device().index}"]
    subprocess.run(command, check=True, timeout=300)
    assert ended_answers() == QUESTIONS


@pytest.mark.full
@pytest.mark.parametrize("name", [SMOL, BERT])
def test_a_published_model_that_knows_its_tokens_gets_no_more_to_learn(published, tune, name):
    tune(from_=published(name), sample_every=None)
    assert learning() == []


@pytest.mark.full
def test_a_published_base_model_with_a_template_learns_to_stop(published, shakespeare, here):
    from huggingface_hub import snapshot_download

    name = published("HuggingFaceTB/SmolLM2-135M")
    shutil.copytree(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]), "base")
    edit(here / "base/tokenizer_config.json", chat_template=CHATML)
    rows = json.loads((shakespeare.parents[1] / "instruct/rasbt_instruction_data.json").read_text("utf-8"))
    (here / "data.json").write_text(json.dumps(rows[:150]))
    uzaleat.train("data.json", from_="base", lora=8, steps=40)
    model = uzaleat.load(context=256)
    questions = [f"{row['instruction']}\n\n{row['input']}".strip() for row in rows[-20:]]
    replies = [model.chat(seed=seed, max_tokens=60).reply(text).finish() for seed, text in enumerate(questions)]
    assert sum(reply.stopped for reply in replies) >= 18

    model.export("hf", format="hf")
    chat = [{"role": "user", "content": questions[0]}]
    ids = transformers_tokenizer("hf").apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    ours = model.chat(temperature=0, max_tokens=60).reply(questions[0]).finish()
    assert ours.stopped and transformers_greedy("hf", ids, 60) == ours.token_ids
