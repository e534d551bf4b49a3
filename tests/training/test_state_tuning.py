"""`train --state-tuning`, and the files of its state."""

import shlex
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import uzaleat
from tests.models.roster import EXAMPLES
from tests.models.test_published import published, rwkv  # noqa: F401
from uzaleat import UzaleatError

PROBE = list(range(40, 60))
STATES = {"weights.state:0", "weights.state:1"}
QUIET = {"sample_every": 0, "threads": 1}


@pytest.fixture(scope="module")
def base(tmp_path_factory, notes):
    path, sizes = tmp_path_factory.mktemp("base") / "base.uleat", {"hidden": 64, "layers": 2, "context": 32}
    uzaleat.train(
        notes, model=path, arch="rwkv7", settings={"heads": 4}, vocab=300, steps=40, batch=4, **sizes, **QUIET
    )
    return path


@pytest.fixture(scope="module")
def tuned(base, other_notes):
    path = base.with_name("tuned.uleat")
    uzaleat.train(other_notes, from_=base, model=path, state_tuning=True, steps=20, batch=4, **QUIET)
    return path


@pytest.fixture
def tune(here, base, other_notes):
    def tune(data=other_notes, **options):
        return uzaleat.train(data, **{"from_": base, "state_tuning": True, "steps": 6, "batch": 2} | QUIET | options)

    return tune


def logits(path="model.uleat"):
    return uzaleat.load(path, threads=1).logits(PROBE)


def test_only_the_state_learns(base, tuned, other_notes, weight_bits, script):
    assert weight_bits(base).items() < weight_bits(tuned).items()
    assert weight_bits(tuned).keys() - weight_bits(base).keys() == STATES
    before, after = (uzaleat.load(path, threads=1).evaluate(other_notes).loss for path in (base, tuned))
    assert after < before - 0.01
    assert "fp32, with a tuned first state" in script("info", "--model", tuned).stdout


@pytest.mark.parametrize("quantize", [pytest.param(None, marks=pytest.mark.full), "int8"])
def test_a_stopped_run_resumes_to_the_same_bits(tune, base, weight_bits, stopper, quantize):
    uzaleat.import_model(base, model="copy.uleat", quantize=quantize)
    whole = tune(from_="copy.uleat", model="whole.uleat")
    with pytest.raises(KeyboardInterrupt):
        tune(from_="copy.uleat", monitor=stopper(3))
    assert tune(from_=None, state_tuning=False).command == whole.command
    assert "--state-tuning" in shlex.split(whole.command)
    assert weight_bits() == weight_bits("whole.uleat")
    assert weight_bits("copy.uleat").items() < weight_bits().items()


@pytest.mark.parametrize("from_", [True, pytest.param(False, marks=pytest.mark.full)], ids=["from it", "in its file"])
@pytest.mark.parametrize("way", [{}, {"lora": 2}, {"state_tuning": True}], ids=str)
def test_further_tuning_starts_from_the_state(tune, tuned, weight_bits, from_, way):
    options = {"from_": tuned if from_ else None, "state_tuning": False} | way
    if not from_:
        shutil.copy(tuned, "model.uleat")
    tune(**options, steps=1, lr=1e-5)
    np.testing.assert_allclose(logits(), logits(tuned), atol=0.02)
    before = weight_bits(tuned)
    changed = {name for name, bits in weight_bits().items() if bits != before.get(name)}
    if "lora" in way:
        assert all(name.endswith((":left", ":right")) for name in changed)
    else:
        assert changed == STATES if way or not from_ else len(changed) > 40 and not changed & STATES


@pytest.mark.full
def test_a_state_is_tuned_beside_a_lora_and_survives_merging(tune, weight_bits):
    tune(lora=2, state_tuning=False)
    before = weight_bits()
    assert "--lora" not in tune(from_=None).command
    assert before.items() < weight_bits().items()
    uzaleat.import_model("model.uleat", model="merged.uleat")
    np.testing.assert_allclose(logits("merged.uleat"), logits(), atol=1e-4)


def test_what_cannot_be_is_refused(tune, tuned, trained, base):
    with pytest.raises(UzaleatError, match="this model has neither; use --lora"):
        tune(from_=trained)
    with pytest.raises(UzaleatError, match="--state-tuning adapts trained weights; name them with --from"):
        tune(from_=None)
    with pytest.raises(UzaleatError, match="give one, and the other in a later run"):
        tune(lora=8)
    with pytest.raises(UzaleatError, match=r"--from alone trains every weight, but .* has only its state tuned"):
        tune(model=tuned, state_tuning=False)
    with pytest.raises(UzaleatError, match="has no tuned state"):
        uzaleat.load(base).export("state.pth", format="rwkv-state")


def test_turn_tokens_that_a_state_cannot_teach_are_told(tune, jsonl, heard):
    tune(jsonl("chat.jsonl", [{"prompt": f"{n}?", "response": "Yes."} for n in range(30)]), steps=1, monitor=heard)
    assert "a state cannot teach it them" in heard.warnings


def test_the_rwkv_package_gives_our_logits_from_the_exported_state(here, base, tuned, rwkv):  # noqa: F811
    weights = {
        name.removeprefix("weights."): torch.tensor(x) for name, x in load_file(base).items() if "ights." in name
    }
    torch.save(published(weights), "base.pth")
    oracle, model = rwkv("base", "cpu fp32"), uzaleat.load(tuned, threads=1)
    for _ in range(2):  # the second replaces the first, by its stamp
        model.export("state.pth", format="rwkv-state")
        model.export("state.st", format="ai00-state")
    file, state = torch.load("state.pth", weights_only=True), oracle.generate_zero_state()
    assert list(file) == [f"blocks.{layer}.att.time_state" for layer in range(2)]
    state[1::3] = file.values()
    expected, _ = oracle.forward(PROBE, state, full_output=True)
    np.testing.assert_allclose(logits(tuned), expected, atol=1e-4)
    assert np.abs(logits(base) - logits(tuned)).max() > 0.1
    np.testing.assert_equal(load_file("state.st"), {name: x.mT.half().numpy() for name, x in file.items()})


def test_linear_attention_is_tuned_too_and_has_no_file_of_rwkv(tune, train):
    train(model="mamba.uleat", plugin=EXAMPLES / "gutr/mamba.gutr")
    tune(from_="mamba.uleat", steps=1)
    with pytest.raises(UzaleatError, match="a state for ai00 is for RWKV-7"):
        uzaleat.load().export("state.st", format="ai00-state")
