"""The figures of `eval`, worked out again with NumPy for a model that is two tables."""

import math
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

import uzaleat

CONTEXT = 32
TABLES = """
fn forward(tokens) {
    return embedding(param("after", [V, V], std = 1.0), tokens)
         + embedding(param("at", [ctx_len, V], std = 1.0), positions(tokens));
}
"""


@pytest.fixture
def encode(train):
    Path("tables.gutr").write_text(TABLES)
    train(plugin="tables.gutr", tokenizer="words.json")
    tokenizer = tokenizers.Tokenizer.from_file("words.json")
    return lambda *texts: [token for text in texts for token in tokenizer.encode(text).ids]


def losses(tokens):
    """Of each token but the first, in consecutive windows."""
    weights, places = load_file("model.uleat"), np.arange(len(tokens) - 1)
    logits = weights["weights.after"][tokens[:-1]].astype(float) + weights["weights.at"][places % CONTEXT]
    return np.log(np.exp(logits).sum(1)) - logits[places, tokens[1:]]


def figures(scored, texts):
    """Each text's losses end with that of a control token, which spells nothing."""
    every = np.concatenate(scored)
    bits = sum(part[:-1].sum() for part in scored) / math.log(2)
    return pytest.approx((every.mean(), math.exp(every.mean()), bits / len("".join(texts).encode()), len(every)), 1e-5)


def test_every_token_of_a_text_is_scored_once(encode, jsonl, english):
    texts = [english[:9000].strip(), "Мой дядя самых честных правил 🙂", "x"]
    scored = [losses(encode("<|endoftext|>", text, "<|endoftext|>")) for text in texts]
    result = uzaleat.load().evaluate(jsonl("texts.jsonl", [{"text": text} for text in texts]))
    assert astuple(result) == figures(scored, texts)


def test_of_a_dialogue_only_the_answers_are_scored(encode, jsonl):
    pairs = {"Who?": "Кот.", "Why?": "It is."}
    scored = []
    for question, answer in pairs.items():
        prompt = encode("<|im_start|>user\n", question, "<|im_end|>\n<|im_start|>assistant\n")
        scored.append(losses(prompt + encode(answer, "<|im_end|>"))[len(prompt) - 1 :])
    data = jsonl("pairs.jsonl", [{"q": question, "a": answer} for question, answer in pairs.items()])
    assert astuple(uzaleat.load().evaluate(data, input_key="q", output_key="a")) == figures(scored, pairs.values())


def test_the_keys_of_training_are_the_default_where_they_fit(train, jsonl, heard):
    data = jsonl("a.jsonl", [{"q": "Who?", "a": {"long": "The cat did."}, "text": "Another text."}])
    plain = jsonl("b.jsonl", [{"text": "Another text."}])
    train(data, input_key="q", output_key="a.long")
    model = uzaleat.load(monitor=heard)
    assert model.evaluate(data) == model.evaluate(data, input_key="q", output_key="a.long") != model.evaluate(plain)
    assert model.evaluate(data, text_key="text") == model.evaluate(plain)
    assert "--input-key q --output-key a.long" in heard.notes
