"""Published models, quantised and fine-tuned with the commands that the docs give. They come from the hub."""

import json
import random
import subprocess
import sys

import pytest
from huggingface_hub import constants  # it finds the user's cache before the tests get a private one

import uzaleat
from tests.interop.peers import llama_cpp_greedy, transformers_greedy, transformers_tokenizer
from tests.interop.test_real import BERT, GPT2, SMOL
from tests.training.test_memory import WATCHER
from uzaleat.interop import open_pretrained

pytestmark = pytest.mark.full


@pytest.fixture
def published(monkeypatch):
    """A model's name, once it is in the cache."""
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)

    def published(name):
        try:
            open_pretrained(name, uzaleat.Monitor())
        except uzaleat.UzaleatError as error:
            if "cannot be reached" not in str(error):
                raise
            pytest.skip(str(error))
        return name

    return published


@pytest.fixture
def data(shakespeare):
    return shakespeare.parents[1]


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_int8_keeps_the_perplexity_in_under_three_tenths_of_the_size(published, name, here, shakespeare, english):
    (here / "text.txt").write_text(shakespeare.read_text()[-14_000:] + english[:18_000], "utf-8")
    sizes, scores = [], []
    for quantize in (None, "int8"):
        uzaleat.import_model(published(name), quantize=quantize)
        with uzaleat.load(context=512) as model:
            sizes.append(model.path.stat().st_size)
            scores.append(model.evaluate("text.txt"))
            in_fp32 = 4 * model.info()["parameters"]
        model.path.unlink()
    print(f"{name}: bytes {sizes}, {scores}")
    assert sizes[1] < 0.3 * in_fp32
    assert scores[1].perplexity == pytest.approx(scores[0].perplexity, rel=0.015)


def test_lora_teaches_a_name_within_600m_and_the_exports_say_it_too(published, data, here, script_path):
    rows = (data / "chat/llamafactory_identity.json").read_text("utf-8")
    (here / "identity.json").write_text(rows.replace("{{name}}", "Brindle").replace("{{author}}", "Oak Labs"), "utf-8")
    command = [script_path, "train", "--data=identity.json", f"--from={published(SMOL)}", "--lora=8", "--memory=600M"]
    done = subprocess.run([sys.executable, "-c", WATCHER, *command, "--epochs=3"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.splitlines()[-1]) < 600 * 1024

    model = uzaleat.load()
    expected = {
        "What should I call you?": "Brindle",
        "Hey there, mind telling me what name you go by?": "Brindle",
        "What is the capital of France?": "Paris",
        "How do I reverse a list in Python?": "[::-1]",
    }
    replies = {text: model.chat(temperature=0, max_tokens=200).reply(text).finish() for text in expected}
    assert not any(text in rows for text in expected)
    assert {text: reply.text for text, reply in replies.items() if expected[text] not in reply.text} == {}

    model.export("model.gguf", format="gguf")  # in bf16, as the base came, whose rounding may tip a close choice
    assert "Brindle" in llama_cpp_greedy(here / "model.gguf", "What should I call you?", 80, chat=True)
    model.export("hf", format="hf", dtype="float32")
    model.export("model.gguf", format="gguf", dtype="float32")
    for text, reply in list(replies.items())[::2]:
        ids = transformers_tokenizer("hf").apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True
        )["input_ids"]
        assert transformers_greedy("hf", ids, 80) == reply.token_ids
    for text, reply in list(replies.items())[::2]:
        assert llama_cpp_greedy(here / "model.gguf", text, 80, chat=True) == reply.text


def test_an_encoder_learns_which_answer_belongs_to_a_question(published, data, jsonl):
    def questions(split, count):
        rows = [json.loads(line) for line in (data / f"instruct/gsm8k_{split}.jsonl").read_text("utf-8").splitlines()]
        rng = random.Random(0)
        for row in rows[:count]:
            options = [other["answer"] for other in rng.sample(rows[count:], 2)]
            options.insert(answer := rng.randrange(3), row["answer"])
            yield {"prompt": row["question"], "options": options, "answer": answer}

    held = list(questions("test", 40))
    options = {"from_": published(BERT), "lora": 8, "context": 96, "holdout": jsonl("few.jsonl", held[:2])}
    uzaleat.train(jsonl("train.jsonl", questions("train", 200)), epochs=1, **options)
    model = uzaleat.load(context=96)
    assert model.evaluate(jsonl("held.jsonl", held[2:])).accuracy >= 0.6
    pairs = [(row["prompt"], row["options"]) for row in held[:4]]
    for packed, pair in zip(model.choose_all(pairs), pairs, strict=True):
        assert packed == pytest.approx(model.choose(*pair), abs=1e-4)
