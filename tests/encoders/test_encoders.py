"""Masked tokens, hidden states and choosing, with an encoder that a user could have written."""

import json
import random

import numpy as np
import pytest
import torch

import uzaleat
from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import loss_and_gradients, values_of
from tests.serving.servers import serving
from uzaleat import UzaleatError
from uzaleat.batch import UNSCORED, Batch
from uzaleat.engine import Additions, Engine, Loss
from uzaleat.graph import ForwardResult
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.indexing import embedding

ENCODER = """
sect defaults { masked = 0.3; lr = 0.005; }
fn linear(name, x, width) { return matmul(rms_norm(x), param(name, [shape(x)[1], width], std = 0.1)); }
fn forward(tokens) {
    x = embedding(param("embed", [V, H], std = 1.0, lr = 10), tokens);
    for l = 0, L {
        [q, k, v] = split(reshape(linear("qkv" + string(l), x, 3 * H), [-1, 6, H / 2]), 3, axis = 1);
        x += reshape(attention(rope(q), rope(k), v, causal = false), [-1, H]);
    }
    return linear("head", x, V);
}
"""
SMALL = {"hidden": 32, "layers": 1, "context": 32, "vocab": 300, "batch": 8, "threads": 1}
PAIRS = ["ax", "by", "cz", "dw"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """It has read pairs of letters, in which each one tells the other."""
    folder, rng = tmp_path_factory.mktemp("encoder"), random.Random(0)
    (folder / "encoder.gutr").write_text(ENCODER)
    (folder / "pairs.txt").write_text("".join(rng.choices(PAIRS, k=4000)))
    options = SMALL | {"vocab": 260, "plugin": folder / "encoder.gutr", "model": folder / "encoder.uleat"}
    uzaleat.train(folder / "pairs.txt", steps=300, **options)
    return uzaleat.load(folder / "encoder.uleat", threads=1)


def questions(count, seed):
    """The right option is the one with a `z`."""
    rng = random.Random(seed)
    for _ in range(count):
        options = ["".join(rng.choices("abd", k=2)) for _ in range(rng.randint(2, 4))]
        options[answer := rng.randrange(len(options))] = "zz"
        yield {"prompt": "".join(rng.choices(PAIRS[:2], k=rng.randint(1, 4))), "options": options, "answer": answer}


def test_a_masked_token_is_told_from_the_one_after_it(encoder):
    for pair in PAIRS:
        ids = encoder.encode(f"byax{pair}dwcz")
        ids[5] = encoder.info()["mask_id"]
        assert encoder.decode([encoder.logits(ids)[5].argmax()]) == pair[0]


def test_packed_hidden_states_are_those_of_each_text_alone(encoder):
    texts = ["ax", "", [], "by" * 15, [5], "cz"] * 12
    packed = encoder.hidden_states(texts)
    assert [states.shape for states in packed[:6]] == [(length, 32) for length in (4, 2, 0, 32, 1, 4)]
    for states, text in zip(packed, texts, strict=True):
        np.testing.assert_allclose(states, encoder.hidden_states([text])[0], atol=1e-5)
    assert encoder.hidden_states([]) == []


def test_hidden_states_are_what_the_head_reads(encoder):
    head = encoder._runtime.engine.weights()["weights.head"].read()
    np.testing.assert_allclose(encoder.hidden_states(["axby"])[0] @ head, encoder.logits("axby"), atol=1e-4)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda model: model.generate("a"), "is an encoder"),
        (lambda model: model.chat(), "is an encoder"),
        (lambda model: model.choose("a", ["b", "c"]), "has not learned to choose"),
        (lambda model: model.hidden_states(["a" * 31]), "33 tokens, and the model reads 32"),
        (lambda model: model.hidden_states("a"), "a list of texts"),
        (lambda model: model.hidden_states([[999]]), "ids from 0 to 259"),
    ],
)
def test_what_it_cannot_do_is_explained(encoder, use, words):
    with pytest.raises(UzaleatError, match=words):
        use(encoder)


@pytest.mark.parametrize("lora", [None, 4])
def test_it_learns_to_choose(encoder, jsonl, script, lora):
    held = list(questions(60, 1))
    data, holdout = jsonl("train.jsonl", questions(400, 0)), jsonl("held.jsonl", held)
    result = uzaleat.train(data, from_=encoder.path, lora=lora, holdout=holdout, steps=150, lr=0.01, threads=1)
    model = uzaleat.load(threads=1)
    packed = model.choose_all((row["prompt"], row["options"]) for row in held)
    right = [chances[row["answer"]] for chances, row in zip(packed, held, strict=True)]
    assert result.val_accuracy == np.mean([max(one) == chance for one, chance in zip(packed, right, strict=True)]) > 0.9
    assert result.val_loss == pytest.approx(-np.log(right).mean(), abs=1e-4)
    for chances, row in zip(packed[:5], held, strict=False):
        assert chances == pytest.approx(model.choose(row["prompt"], row["options"]), abs=1e-5)
    if lora:
        assert json.loads(script("eval", "--data", holdout, "--json").stdout)["accuracy"] == result.val_accuracy
        uzaleat.import_model("model.uleat", model="merged.uleat")
        assert uzaleat.load("merged.uleat").choose(held[0]["prompt"], held[0]["options"]) == pytest.approx(
            packed[0], abs=1e-4
        )


@pytest.mark.parametrize("chooses", [False, True])
def test_a_stopped_run_resumes_to_the_same_bits(encoder, jsonl, notes, weight_bits, stopper, chooses):
    data = jsonl("train.jsonl", questions(40, 0)) if chooses else notes
    options = SMALL | {"plugin": encoder.path.with_suffix(".gutr"), "steps": 8, "tokenizer": "tokenizer.json"}
    uzaleat.train(data, model="whole.uleat", **options)
    with pytest.raises(KeyboardInterrupt):
        uzaleat.train(data, monitor=stopper(3), **options)
    assert uzaleat.forecast(data, **options).steps == 5
    uzaleat.train(data, **options)
    assert weight_bits() == weight_bits("whole.uleat")


def test_data_that_teaches_no_choosing_is_pointed_out(encoder, jsonl, notes, heard):
    options = {"from_": encoder.path, "steps": 1, "monitor": heard}
    uzaleat.train(jsonl("pairs.jsonl", [{"question": "ax", "answer": "D"}] * 9), **options)
    assert "it needs a list of options" in heard.warnings
    result = uzaleat.train(jsonl("choices.jsonl", questions(9, 0)), holdout=notes, model="other.uleat", **options)
    assert "only one of the data and the held-out data" in heard.warnings
    assert result.val_loss is None


def test_check_passes_it(encoder):
    assert uzaleat.check(str(encoder.path.with_suffix(".gutr")), threads=1).ok


def test_the_loss_of_choosing_beside_torch(backend):
    def forward(tokens):
        return ForwardResult(embedding(param("embed", [9, 5], std=1), tokens) @ param("head", [5, 9]))

    engine = Engine(forward, 9, 6, backend, masked=True, additions=Additions(scorer=True))
    engine.loss, engine.micro_batch = Loss(output="scores"), 9
    engine.initialize()
    inputs = [[1, 2, 3, 4], [5, 6, 7, 8, 0], [2, 5], [7, 1, 3, 0, 4, 8]]
    targets = [[UNSCORED, 0, UNSCORED, 1], [1, 0, UNSCORED, 0, 0], [0, 1], [UNSCORED, 0, 1, 0, UNSCORED, UNSCORED]]
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in values_of(engine.weights()).items()}
    scores, loss = (weights["embed"] @ weights["choice:scorer"])[:, 0], 0
    for ids, marks in zip(map(torch.tensor, inputs), map(torch.tensor, targets), strict=True):
        loss += torch.nn.functional.cross_entropy(scores[ids[marks >= 0]], marks[marks >= 0].argmax()) / 4
    loss.backward()
    expected = {name: x.grad.numpy() for name, x in weights.items() if x.grad is not None}
    found = loss_and_gradients(engine, Batch.of(inputs, targets))
    assert_same_to_rounding(found, expected | {"loss": loss.detach().numpy()})


FILLING = """
fn generate(prompt, max_tokens, temperature, top_p) {
    ids = values(prompt);
    print("prompt", ids, "mask", V - 1);
    for i = 0, max_tokens { append(ids, sample_token(forward(token_ids(ids + [V - 1]))[-1], 0)); }
    return ids[-max_tokens:];
}
"""


@pytest.mark.full
def test_an_encoder_with_a_generate_of_its_own_writes(here, encoder, heard):
    (here / "filling.gutr").write_text(ENCODER + FILLING)
    options = SMALL | {"vocab": 260, "plugin": "filling.gutr"}
    uzaleat.train(encoder.path.with_name("pairs.txt"), steps=300, **options)
    model = uzaleat.load(monitor=heard, threads=1)
    assert model.generate("axbyc", max_tokens=1).text == "z"
    assert f"prompt {model.encode('axbyc')[:-1]} mask {model.info()['mask_id']}" in heard.notes
    assert str(model.chat(max_tokens=1).reply("czaxd")) == "w"
    assert {one.name: one.ok for one in uzaleat.check("filling.gutr").findings}["generating"]
    with serving("model.uleat") as server:
        assert server.ask("/v1/completions", {"prompt": "axbyc", "max_tokens": 1})[1]["choices"][0]["text"] == "z"
        assert len(server.client.embeddings.create(model="any", input="axbyc").data) == 1
