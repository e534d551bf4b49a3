"""generation_config.json: into the model file, to the sampler, and back out."""

import gguf
import pytest
import torch
import transformers

import uzaleat
from tests.interop.checkpoints import edit, letters, save_tokenizer

OWN = {"temperature": 2.5, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "typical_p": 0.9, "repetition_penalty": 1.25}
OURS = {"temperature": 0.8, "top_k": 0, "top_p": 0.9, "min_p": 0, "typical_p": 1, "repetition_penalty": 1}


def load_with(folder, monitor=None, **values):
    edit(folder / "generation_config.json", **values)
    return uzaleat.load(folder, monitor=monitor, threads=1)


def written(model, **options):
    options |= {"seed": 1, "max_tokens": 30}
    return model.generate("The", **options).token_ids, model.chat(**options).reply("The").finish().token_ids


def test_they_stand_in_for_each_option_that_is_not_given(llama, saved_llama):
    plain, model = uzaleat.load(saved_llama, threads=1), load_with(llama, do_sample=True, **OWN)
    assert (plain.info()["sampling"], model.info()["sampling"]) == ({}, OWN)
    assert written(model) == written(plain, **OWN) != written(plain)
    assert written(model, top_k=2) == written(plain, **OWN | {"top_k": 2}) != written(model)
    assert written(model, **OURS) == written(plain)
    assert written(model, mirostat_tau=5) == written(plain, mirostat_tau=5, temperature=2.5, repetition_penalty=1.25)


def test_a_model_that_does_not_sample_writes_what_transformers_does(llama):
    model = load_with(
        llama, do_sample=False, temperature=0.7, repetition_penalty=3.0, suppress_tokens=[*range(390, 400)]
    )
    ids = model.encode("The for statement is used to iterate over the elements of a sequence")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llama).generate(torch.tensor([ids]), max_new_tokens=30)
    found = model.generate(model.decode(ids), max_tokens=30).token_ids
    assert found == theirs[0, len(ids) :].tolist()
    assert found != model.generate(model.decode(ids), max_tokens=30, repetition_penalty=1).token_ids


@pytest.mark.parametrize("bad", [-1, "hot", True, [1], float("nan"), 10**400], ids=lambda bad: repr(bad)[:9])
def test_a_bad_value_is_left_out(llama, heard, bad):
    model = load_with(llama, heard, temperature=bad, top_k=bad, top_p=0.5, min_p=None, do_sample=bad)
    assert model.info()["sampling"] == {"top_p": 0.5}
    assert "the temperature in" in heard.warnings and "generation_config.json is left out" in heard.warnings


@pytest.mark.parametrize("samples", [True, False])
def test_they_stay_through_tuning_and_are_exported(llama, here, notes, samples):
    save_tokenizer(llama, letters(), eos_token="<|endoftext|>")
    edit(llama / "generation_config.json", do_sample=samples, **OWN)
    uzaleat.train(notes, from_=llama, steps=1, batch=1, threads=1, sample_every=0)
    model, expected = uzaleat.load(), OWN if samples else OWN | {"temperature": 0}
    assert model.info()["sampling"] == expected

    model.export("out", format="hf")
    config = transformers.GenerationConfig.from_pretrained("out")
    config.validate(strict=True)
    assert (config.do_sample, config.repetition_penalty) == (samples, 1.25)
    assert uzaleat.load("out").info()["sampling"] == (
        OWN if samples else {"temperature": 0, "repetition_penalty": 1.25}
    )

    model.export("out.gguf", format="gguf")
    fields, keys = gguf.GGUFReader("out.gguf").fields, gguf.Keys.General
    names = (
        keys.SAMPLING_TEMP,
        keys.SAMPLING_TOP_K,
        keys.SAMPLING_TOP_P,
        keys.SAMPLING_MIN_P,
        keys.SAMPLING_PENALTY_REPEAT,
    )
    assert [fields[name].contents() for name in names] == pytest.approx([2.5 * samples, 20, 0.95, 0.05, 1.25])
