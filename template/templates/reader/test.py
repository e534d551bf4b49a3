"""Tests of the installed pack."""

from pathlib import Path

import uzaleat

NAME = "{{ pack.entry }}"


def test_it_conforms() -> None:
    assert [finding for finding in uzaleat.check(NAME).findings if finding.ok is False] == []


def test_only_a_line_of_its_own_separates_texts(tmp_path: Path) -> None:
    (path := tmp_path / f"sayings.{NAME}").write_text("%\nHalf is 50%\nof all.\n%\n\n%\nWaste not, want not.")
    assert [record["text"] for record in uzaleat.Records(path)] == ["Half is 50%\nof all.", "Waste not, want not."]
