"""Every built-in model works at the stated depth, and is refused before it trains where that is too deep."""

from pathlib import Path

import pytest

import uzaleat
from tests.docs.test_limits import stated

MODELS = [model.name for model in uzaleat.installed("model") if model.pack == "uzaleat"]


@pytest.mark.parametrize("arch", [x if x == "rnn" else pytest.param(x, marks=pytest.mark.full) for x in MODELS])
@pytest.mark.full
def test_the_deepest_model_trains_saves_and_opens(train, arch):
    layers = stated("allow a built-in model")
    assert train(arch=arch, layers=layers, steps=1, batch=1, context=8, hidden=64).steps == 1
    with uzaleat.load() as model:
        assert model.info()["sizes"]["layers"] == layers and model.logits([1, 2]).shape[0] == 2


def test_a_model_that_is_too_deep_is_refused_in_the_name_of_the_flag(train):
    with pytest.raises(uzaleat.UzaleatError, match="too many --layers"):
        train(layers=stated("`--layers`"), batch=1, context=8)
    assert not Path("model.uleat").exists()


def test_a_model_with_more_tensors_than_a_file_holds_is_refused_before_its_first_step(train, monkeypatch, heard):
    monkeypatch.setattr("uzaleat.modelfile.writing.MAX_TENSORS", 8)
    with pytest.raises(uzaleat.UzaleatError, match="the limits are 8 and"):
        train(monitor=heard)
    assert not heard.steps
