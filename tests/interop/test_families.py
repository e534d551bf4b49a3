"""A pack adds a family with no change to the host. This one is the manual's."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.interop.checkpoints import VOCAB, edit, save_tokenizer
from tests.sites import write_metadata
from uzaleat import UzaleatError
from uzaleat.interop import export, open_pretrained

PAGE = (Path(__file__).parents[2] / "docs/pretrained.md").read_text("utf-8")
BLOCKS = dict(re.findall(r"```(gutr|python|toml)\n(.*?)```", PAGE.partition("## Adding a family")[2], re.S))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a pack out as pip would."""

    def install(pack, entries, files=None):
        site = tmp_path / pack
        write_metadata(site, pack, entries.replace("project.entry-points.", "").replace('"', ""))
        (site / pack).mkdir()
        for name, text in (files or {}).items():
            (site / pack / name).write_text(text)
        monkeypatch.syspath_prepend(site)

    return install


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    words, head = np.random.default_rng(0).standard_normal((2, VOCAB, 8), np.float32)
    save_file({"embed.weight": words, "out.weight": head}, folder / "model.safetensors")
    edit(folder / "config.json", model_type="bigram", width=8, vocab_size=VOCAB, eos_token_id=0)
    save_tokenizer(folder)
    return folder


def test_the_pack_of_the_manual_imports_and_exports(install, checkpoint, tmp_path, heard):
    with pytest.raises(UzaleatError, match="`uzaleat new NAME --kind family` starts a pack"):
        open_pretrained(checkpoint, heard)
    install("bigram_pack", BLOCKS["toml"], {"__init__.py": BLOCKS["python"], "bigram.gutr": BLOCKS["gutr"]})
    model, tensors = open_pretrained(checkpoint, heard), load_file(checkpoint / "model.safetensors")
    expected = tensors["embed.weight"][[5, 9, 5]] @ tensors["out.weight"].T
    uzaleat.import_model(checkpoint, model=tmp_path / "m.uleat")
    np.testing.assert_allclose(uzaleat.load(tmp_path / "m.uleat").logits([5, 9, 5]), expected, rtol=0, atol=1e-5)

    export(model, "hf", tmp_path / "out", None, heard)
    np.testing.assert_equal(load_file(tmp_path / "out/model.safetensors"), tensors)
    assert open_pretrained(tmp_path / "out", heard).sizes == model.sizes
    edit(checkpoint / "config.json", activation="tanh")
    with pytest.raises(UzaleatError, match='activation = "tanh", which uzaLEAT does not implement'):
        open_pretrained(checkpoint, heard)


@pytest.mark.full
def test_a_broken_pack_is_named_and_harms_no_other(install, checkpoint, llama, tmp_path, heard):
    entries = "[uzaleat.families]\nbigram = broken_pack:FAMILY\n[uzaleat.models]\nllama = broken_pack:absent.gutr"
    install("broken_pack", entries, {"__init__.py": "1 / 0"})
    with pytest.raises(UzaleatError, match="bigram of the pack broken_pack, as it was imported, failed: ZeroDivision"):
        open_pretrained(checkpoint, heard)
    export(open_pretrained(llama, heard), "hf", tmp_path / "out", None, heard)
    assert open_pretrained(tmp_path / "out", heard).source.pack == "uzaleat"
    install("rival_pack", "[uzaleat.families]\nllama = rival_pack:FAMILY")
    with pytest.raises(UzaleatError, match="rival_pack and uzaleat each have a family called 'llama'"):
        open_pretrained(llama, heard)
