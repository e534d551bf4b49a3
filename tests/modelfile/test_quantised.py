"""A model file whose matrices are in 8 bits."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import uzaleat
from uzaleat import UzaleatError


@pytest.fixture(scope="module", params=["gpt2", "rwkv7"])
def files(request, tmp_path_factory, notes):
    whole, small = (tmp_path_factory.mktemp("files") / name for name in ("whole.uleat", "small.uleat"))
    uzaleat.train(notes, model=whole, arch=request.param, hidden=128, layers=1, context=32, vocab=400, steps=20)
    uzaleat.import_model(whole, model=small, quantize="int8")
    return whole, small


def test_it_is_small_and_scores_nearly_the_same(files, other_notes):
    whole, small = (uzaleat.load(path) for path in files)
    assert small.path.stat().st_size < 0.4 * whole.path.stat().st_size
    assert small.evaluate(other_notes).perplexity == pytest.approx(whole.evaluate(other_notes).perplexity, rel=0.005)
    assert (small.info()["weights"], small.info()["parameters"]) == ("int8", whole.info()["parameters"])


def test_it_decodes_as_it_reads_a_whole_text(files):
    model = uzaleat.load(files[1])
    prompt, written = (
        model._header.tokenizer.encode("The"),
        model.generate("The", temperature=0, max_tokens=20).token_ids,
    )
    assert model.logits(prompt + written)[len(prompt) - 1 : -1].argmax(1).tolist() == written


def test_each_weight_comes_back_within_half_a_step(files, here):
    uzaleat.import_model(files[1])
    whole, back = load_file(files[0]), load_file("model.uleat")
    assert whole.keys() == back.keys()
    for name, values in whole.items():
        assert np.abs(back[name] - values).max() <= np.abs(values).max() / 253.9


@pytest.mark.parametrize("which", [0, 1])
def test_the_weights_are_the_files_own_pages(files, which):
    model = uzaleat.load(files[which])
    model.generate(max_tokens=1)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(model.path))]
    spans = [range(*(int(edge, 16) for edge in line.split()[0].split("-"))) for line in lines]
    for buffer in model._runtime.engine.weights().values():
        assert any(buffer.read().ctypes.data in span for span in spans)


def test_only_int8_is_known(files, here):
    with pytest.raises(UzaleatError, match="--quantize must be int8, q8_0, q6_k, q5_k_m, q4_k_m or q4_0, not 'int4'"):
        uzaleat.import_model(files[0], quantize="int4")
    assert not list(here.iterdir())
