"""Classifiers, with transformers as the oracle. Under plain SGD, an equal step is an equal gradient."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import uzaleat
from tests.interop.checkpoints import DECODERS, adding, byte_level, save_checkpoint, save_tokenizer
from tests.interop.encoders import ENCODERS, loaded, save_encoder
from uzaleat import UzaleatError
from uzaleat.interop.family import find_family

TEXTS = ["The class is an object", "x += 1", "a", "A suite of 12 statements, and then a lambda.", "the name is bound"]
LABELS = ["b", "c", "a", "b", "c"]
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
RATE = 0.05
SGD = f"""
class Odd(Optimizer):
    def update(self, weight, state):
        return weight.value - {RATE} * weight.grad, {{}}
"""
EXPORTED = [name for name in ("gpt2", *DECODERS) if find_family(name, "").family.classifier]
QUICK = ("bert",)


def families(names):
    return [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.full]) for name in names]


@pytest.fixture
def tuned(here, jsonl):
    """Teaches a random checkpoint the rows, so that no weight of its head is as it began."""

    def tuned(family, base=None, **options):
        base = base or (save_encoder if family in ENCODERS else save_checkpoint)(here / "base", family)
        usual = {"objective": "classify", "steps": 3, "batch": 5, "lr": 0.002, "precision": "fp32", "threads": 1}
        uzaleat.train(jsonl("rows.jsonl", ROWS), from_=base, **usual | options)
        return uzaleat.load(threads=1)

    return tuned


def their_logits(folder):
    """Of all the texts in one padded batch."""
    model = loaded(folder)
    # For this family transformers puts the published rules in place of a tokenizer's own.
    kind = transformers.PreTrainedTokenizerFast if model.config.model_type == "qwen2" else transformers.AutoTokenizer
    tokenizer = kind.from_pretrained(folder)
    assert type(model) is transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(model.config)]
    return model, model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits


def assert_same_probabilities(ours):
    ours.export("exported", format="hf")
    model, logits = their_logits("exported")
    expected = logits.softmax(-1).detach().numpy()
    assert np.ptp(expected, axis=0).max() > 1e-3  # they depend on the text
    for result, row in zip(ours.classify(TEXTS), expected, strict=True):
        assert result.probabilities == pytest.approx(
            dict(zip(model.config.id2label.values(), row, strict=True)), abs=2e-5
        )
    return model, logits


def assert_same_step(ours, odd, **options):
    model, logits = assert_same_probabilities(ours)
    targets = torch.tensor([model.config.label2id[label] for label in LABELS])
    smoothing = options.get("settings", {}).get("label_smoothing", 0.05)
    (loss := torch.nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)).backward()
    odd("optimizers", SGD)
    plain = {"optimizer": "odd", "steps": 1, "batch": 5, "clip": 0, "precision": "fp32", "threads": 1}
    result = uzaleat.train("rows.jsonl", from_="model.uleat", model="next.uleat", **plain | options)
    assert result.loss == pytest.approx(loss.item(), abs=2e-5) and not result.cpu_fallbacks
    uzaleat.load("next.uleat").export("next", format="hf")
    after = loaded("next").state_dict()
    for name, weight in model.named_parameters():
        expected, change = -RATE * weight.grad, after[name] - weight.detach()
        assert (change - expected).abs().max() < 1e-3 * expected.abs().max() + 2e-7, name  # a weight's last bit


@pytest.mark.parametrize("family", families([*ENCODERS, *EXPORTED]))
def test_probabilities_loss_and_gradients_are_transformers(tuned, odd, family):
    assert_same_step(tuned(family), odd, settings={"label_smoothing": 0} if family == "llama" else {})


@pytest.mark.full
@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_so_they_are_on_vulkan(tuned, odd, device, family):
    tuned(family, device=device)
    assert_same_step(uzaleat.load(device=device), odd, device=device)


@pytest.mark.full
@pytest.mark.parametrize("family", ["roberta", "qwen3"])
def test_a_lora_is_merged_and_its_head_learns_whole(tuned, family):
    assert_same_probabilities(tuned(family, lora=2, lr=0.02))
    with pytest.raises(UzaleatError, match=r"would lack its head; use --format hf"):
        uzaleat.load().export("adapter", format="peft")


@pytest.mark.full
def test_modernberts_own_options_do_not_change_its_head(tuned, here):
    options = {"norm_bias": True, "classifier_bias": True, "classifier_pooling": "mean", "norm_eps": 0.1}
    assert_same_probabilities(tuned("modernbert", save_encoder(here / "base", "modernbert", **options)))


@pytest.mark.full
def test_an_encoder_that_came_with_no_head_gets_no_pooler_but_its_own(tuned, here):
    base = save_encoder(here / "base", "bert", task="Model")
    assert_same_probabilities(tuned("bert", base))
    assert "pooler.dense.weight" in load_file(base / "model.safetensors")


@pytest.mark.full
def test_a_model_that_came_in_bf16_keeps_its_probabilities(tuned, here):
    assert_same_probabilities(tuned("llama", save_checkpoint(here / "base", "llama", "bfloat16"), lora=2, lr=0.02))


@pytest.mark.full
def test_a_packs_own_loss_passes_its_check(odd, here):
    odd("objectives", "class Odd(Classify):\n def loss(self, logits, y): return 2 * ops.cross_entropy(logits, y)")
    assert uzaleat.check("odd").ok


@pytest.mark.full
def test_a_decoder_is_not_padded_with_the_token_that_closes_its_texts(tuned, here):
    base = save_checkpoint(here / "base", "qwen3")
    save_tokenizer(base, adding(byte_level(), "$A <|endoftext|>"), eos_token="<|endoftext|>", pad_token="<|endoftext|>")
    assert_same_probabilities(tuned("qwen3", base))
    assert json.loads(Path("exported/config.json").read_text())["pad_token_id"] != 0


@pytest.mark.full
@pytest.mark.parametrize("family", [name for name in (*DECODERS, "rwkv") if name not in EXPORTED])
def test_a_family_that_transformers_cannot_classify_with_learns_and_is_not_exported(tuned, family):
    model = tuned(family, steps=30)
    assert [one.label for one in model.classify(TEXTS)] == LABELS
    assert (
        type(transformers.AutoConfig.from_pretrained("base"))
        not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    )
    with pytest.raises(UzaleatError, match="transformers has no class for sequence classification"):
        model.export("exported", format="hf")
    assert not Path("exported").exists()


@pytest.mark.full
def test_a_long_text_is_cut_as_transformers_truncates_it(tuned, jsonl, heard):
    tuned("bert").export("exported", format="hf")
    long, ours = "the name of a class is bound " * 40, uzaleat.load(monitor=heard)
    inputs = transformers.AutoTokenizer.from_pretrained("exported")(long, truncation=True, return_tensors="pt")
    expected = loaded("exported")(**inputs).logits[0].softmax(-1)[0].item()
    assert ours.classify(long).probabilities["a"] == pytest.approx(expected, abs=2e-5)
    assert ours.evaluate(jsonl("long.jsonl", [{"text": long, "label": "a"}])).loss == pytest.approx(
        -np.log(expected), abs=1e-4
    )
    assert "1 had to be cut" in heard.warnings and "1 of 1 labelled texts are longer" in heard.warnings
