"""Tests of the installed pack."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import uzaleat

NAME = "{{ pack.entry }}"


def test_it_conforms() -> None:
    assert subprocess.call([sys.executable, "-m", "uzaleat", "check", NAME]) == 0


def test_a_checkpoint_is_imported_unless_it_asks_for_more(tmp_path: Path) -> None:
    data, path, folder = tmp_path / "counting.txt", tmp_path / "counting.uleat", tmp_path / "checkpoint"
    data.write_text("one two three four five " * 200)
    uzaleat.train(data, arch=NAME, model=path, hidden=32, layers=1, context=32, vocab=300, steps=10)
    with uzaleat.load(path) as model:
        model.export(folder, format="hf")
        uzaleat.import_model(folder, model=tmp_path / "imported.uleat")
        assert (uzaleat.load(tmp_path / "imported.uleat").logits("one two") == model.logits("one two")).all()

    config = json.loads((folder / "config.json").read_text())
    assert (config["model_type"], config["hidden_size"]) == (NAME, 32)
    (folder / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    with pytest.raises(uzaleat.UzaleatError, match="hidden_act"):
        uzaleat.import_model(folder, model=tmp_path / "refused.uleat")
