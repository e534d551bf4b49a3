"""Adapters to test with: those that PEFT saves, and those that a few large steps of ours leave."""

import warnings

import numpy as np

import uzaleat
from tests.interop.checkpoints import TEXT
from tests.interop.peers import transformers_logits
from tests.interop.test_decoders import IDS

WORDS = "".join(filter(str.islower, TEXT[:3000]))


def assert_same_logits(found, expected, atol=2e-4):
    """Of the tokens that both have: a GGUF file may leave out the rows that are no token."""
    width = min(found.shape[1], expected.shape[1])
    np.testing.assert_allclose(found[:, :width], expected[:, :width], rtol=0, atol=atol)


def logits_of(model, ids=IDS, **options):
    with uzaleat.load(model, threads=1, **options) as loaded:
        return loaded.logits(ids)


def save_peft(model, folder, ids=IDS, saving=None, **options):
    """A LoRA of that model in transformers, with all that learns made random. Returns its logits."""
    import peft
    import torch

    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
        with torch.no_grad():
            for weight in (one for one in model.parameters() if one.requires_grad):
                weight += 0.1 * torch.randn_like(weight)
        model.save_pretrained(folder, **saving or {})
    return transformers_logits(model.eval(), ids)


def peft_logits(model, folder, ids=IDS):
    import peft

    with warnings.catch_warnings(record=True, action="always") as said:
        model = peft.PeftModel.from_pretrained(model, folder)
    assert not [one.message for one in said if "missing" in str(one.message)]
    return transformers_logits(model.eval(), ids)


def tuned(base, path, data=None, **options):
    if not data:
        (data := path.with_suffix(".txt")).write_text(WORDS)
    usual = {"steps": 2, "lr": 0.03, "warmup": 0, "batch": 2, "context": 32, "threads": 1, "sample_every": 0}
    uzaleat.train(data, from_=base, model=path, **usual | ({} if "adapter" in options else {"lora": 4}) | options)
    return path


def exported(model, path, format, **options):
    uzaleat.load(model, **options).export(path, format=format)
    return path
