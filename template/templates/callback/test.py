"""Tests of the installed pack."""

import json
from pathlib import Path

import uzaleat

NAME = "{{ pack.entry }}"
SMALL = {"hidden": 32, "layers": 1, "context": 32, "vocab": 300}


def test_it_conforms() -> None:
    assert [finding for finding in uzaleat.check(NAME).findings if finding.ok is False] == []


def test_it_logs_the_first_step_the_last_and_every_third(tmp_path: Path) -> None:
    data, log = tmp_path / "counting.txt", tmp_path / "log.jsonl"
    data.write_text("one two three four five " * 200)
    uzaleat.train(data, model=tmp_path / "m.uleat", callback=NAME, settings={"every": 3}, steps=7, log=log, **SMALL)

    records = map(json.loads, log.read_text().splitlines())
    assert [record["step"] for record in records if record.get("largest_weight")] == [1, 3, 6, 7]
