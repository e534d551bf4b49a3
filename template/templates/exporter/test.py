"""Tests of the installed pack."""

from pathlib import Path

import uzaleat
from safetensors.numpy import load_file

NAME = "{{ pack.entry }}"
SMALL = {"hidden": 32, "layers": 1, "context": 32, "vocab": 300}


def test_it_conforms() -> None:
    assert [finding for finding in uzaleat.check(NAME).findings if finding.ok is False] == []


def test_an_export_in_fp16_replaces_an_earlier_one(tmp_path: Path) -> None:
    data, path, out = tmp_path / "counting.txt", tmp_path / "m.uleat", tmp_path / "m.safetensors"
    data.write_text("one two three four five " * 200)
    uzaleat.train(data, model=path, steps=2, **SMALL)

    with uzaleat.load(path) as model:
        model.export(out, format=NAME)
        expected = {name: values.astype("float16").tobytes() for name, values in load_file(out).items()}
        model.export(out, format=NAME, quantize="fp16")
    assert {name: values.tobytes() for name, values in load_file(out).items()} == expected
