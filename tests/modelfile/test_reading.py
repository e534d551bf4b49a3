import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import uzaleat
from uzaleat.errors import OptionError

MODEL = Path("model.uleat")


@pytest.fixture(autouse=True)
def copy(here, trained):
    shutil.copy(trained, MODEL)


def rewrite(metadata=None, facts=None, tensors=None):
    """Replaces some of the file's entries. A tensor of None is removed."""
    with safe_open(MODEL, "numpy") as file:
        old = file.metadata()
    new = {"uzaleat.facts": json.dumps(json.loads(old["uzaleat.facts"]) | (facts or {}))} | (metadata or {})
    kept = {name: values for name, values in (load_file(MODEL) | (tensors or {})).items() if values is not None}
    MODEL.unlink()
    save_file(kept, MODEL, old | new)


SPOILED = {
    "cut in the header": (lambda: os.truncate(MODEL, 100), "cut off"),
    "cut by a byte": (lambda: os.truncate(MODEL, MODEL.stat().st_size - 1), "cut off"),
    "text": (lambda: MODEL.write_text("Dear diary, today"), "not a uzaLEAT model"),
    "other safetensors": (lambda: save_file({"w": np.zeros(2)}, MODEL), "not a uzaLEAT model"),
    "newer": (lambda: rewrite({"uzaleat.format": "9"}), "format version 9.*upgrade"),
    "no JSON": (lambda: rewrite({"uzaleat.facts": "{"}), "damaged"),
    "no facts": (lambda: rewrite({"uzaleat.facts": "[]"}), "damaged"),
    "impossible size": (lambda: rewrite(facts={"sizes": {"hidden": -1}}), "damaged"),
    "wrong count": (lambda: rewrite(facts={"parameters": 7}), "damaged"),
    "lost weight": (lambda: rewrite(tensors={"weights.head": None}), "damaged.*weights.head"),
    "wrong shape": (lambda: rewrite(tensors={"weights.head": np.zeros(1, np.float32)}), "damaged.*weights.head"),
    "bad tokenizer": (lambda: rewrite(tensors={"tokenizer": np.uint8([255])}), "damaged"),
}


@pytest.mark.parametrize(("spoil", "message"), SPOILED.values(), ids=SPOILED)
def test_a_spoiled_file_is_named_and_never_overwritten(here, train, spoil, message):
    spoil()
    before = MODEL.read_bytes()
    for use in (lambda: uzaleat.load().generate(), train):
        with pytest.raises(uzaleat.UzaleatError, match=f"model.uleat.*{message}") as caught:
            use()
        assert not isinstance(caught.value, OptionError)
    assert MODEL.read_bytes() == before
    assert [path.name for path in here.iterdir()] == ["model.uleat"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "does not exist"), (".", "not a file"), ("empty", "is empty"), ("x" * 300, "cannot read|not exist")],
    ids=["absent", "folder", "empty", "long name"],
)
def test_a_path_with_no_model(name, message):
    Path("empty").touch()
    with pytest.raises(uzaleat.UzaleatError, match=message):
        uzaleat.load(name)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read anything")
def test_a_file_that_may_not_be_read():
    MODEL.chmod(0)
    with pytest.raises(uzaleat.UzaleatError, match="Permission denied"):
        uzaleat.load()


def test_the_file_alone_is_enough(here, trained, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "empty"))
    assert uzaleat.load().generate("The", seed=1).text == uzaleat.load(trained).generate("The", seed=1).text != ""


def test_a_finished_file_holds_the_weights_and_the_tokenizer():
    tensors = load_file(MODEL)
    assert tensors.pop("tokenizer").dtype == np.uint8
    assert all(name.startswith("weights.") for name in tensors)
    assert sum(values.size for values in tensors.values()) == uzaleat.load().info()["parameters"]
