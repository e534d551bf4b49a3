"""A pack adds a family with no change to the host. It may be tables, or three functions."""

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

PAGE = (Path(__file__).parents[2] / "docs/family-packs.md").read_text("utf-8")
BLOCKS = dict(re.findall(r"```(gutr|python|toml)\n(.*?)```", PAGE, re.S))
BIGRAM = """fn forward(tokens) { return matmul(embedding(param("embed", [V, H]), tokens), param("out", [H, V])); }"""
FUNCTIONS = """
from uzaleat.interop import Family, Stored

def read_config(config):
    config.expect("activation", "none")
    return {"hidden": config.get("width", 64), "layers": 1, "vocab": config.get("vocab_size", 256), "context": 128}

FAMILY = Family(
    "bigram",
    read_config,
    write_config=lambda values: {"width": values["hidden"], "vocab_size": values["vocab"]},
    stored=lambda name: Stored(f"{name}.weight", transposed=name == "out"),
)
"""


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


def test_the_pack_of_the_manual_takes_a_checkpoint_and_gives_it_back(install, llama, tmp_path, heard):
    install("parallel_pack", BLOCKS["toml"], {"__init__.py": BLOCKS["python"], "parallel.gutr": BLOCKS["gutr"]})
    tensors = {name: x for name, x in load_file(llama / "model.safetensors").items() if "post_attention" not in name}
    save_file(tensors, llama / "model.safetensors")
    edit(llama / "config.json", model_type="parallel", sliding_window=5)
    export(model := open_pretrained(llama, heard), "hf", tmp_path / "out", None, heard)
    np.testing.assert_equal(load_file(tmp_path / "out/model.safetensors"), tensors)
    assert open_pretrained(tmp_path / "out", heard).settings == model.settings and model.settings["window"] == 5
    with pytest.raises(UzaleatError, match="parallel cannot be exported to a GGUF file"):
        export(model, "gguf", tmp_path / "m.gguf", None, heard)


def test_a_family_of_three_functions_imports_and_exports(install, checkpoint, tmp_path, heard):
    with pytest.raises(UzaleatError, match="`uzaleat new NAME --kind family` starts a pack"):
        open_pretrained(checkpoint, heard)
    install(
        "bigram_pack", BLOCKS["toml"].replace("parallel", "bigram"), {"__init__.py": FUNCTIONS, "bigram.gutr": BIGRAM}
    )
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
    install("rival_pack", "[uzaleat.families]\nllama = rival_pack:FAMILY", {"__init__.py": "FAMILY = 1"})
    with pytest.raises(UzaleatError, match="llama of the pack rival_pack"):  # which takes the place of ours
        open_pretrained(llama, heard)
    install("third_pack", "[uzaleat.families]\nllama = third_pack:FAMILY")
    with pytest.raises(UzaleatError, match="rival_pack and third_pack each have a family called 'llama'"):
        open_pretrained(llama, heard)
