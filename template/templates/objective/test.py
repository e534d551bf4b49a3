"""Tests of the installed pack."""

from pathlib import Path

import pytest
import uzaleat

NAME = "{{ pack.entry }}"
SMALL = {"hidden": 32, "layers": 1, "context": 32, "vocab": 300}


def test_it_conforms() -> None:
    assert [finding for finding in uzaleat.check(NAME).findings if finding.ok is False] == []


def test_gamma_discounts_the_cross_entropy(tmp_path: Path) -> None:
    (data := tmp_path / "counting.txt").write_text("one two three four five " * 200)

    def first_loss(label: str, **options: object) -> float:
        return uzaleat.train(data, model=tmp_path / f"{label}.uleat", steps=1, **SMALL, **options).loss

    plain = first_loss("plain")
    assert first_loss("zero", objective=NAME, settings={"gamma": 0}) == pytest.approx(plain, rel=1e-3)
    assert first_loss("high", objective=NAME, settings={"gamma": 100}) < 0.9 * plain
