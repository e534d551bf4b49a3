"""The parser's table is kept in the cache, and the one that is read back parses as the one that was built."""

from pathlib import Path

import pytest
from lark import Lark

from uzaleat.gutr import GutrError, parser
from uzaleat.gutr.parse_table import gutr_parser
from uzaleat.gutr.source import Source

PROGRAMS = sorted(Path(__file__).with_name("programs").rglob("*.gutr"))
new_parser = gutr_parser.__wrapped__


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "uzaleat"


def test_a_stored_table_gives_the_same_trees_and_errors(monkeypatch):
    def outcome(lark, path):
        monkeypatch.setattr(parser, "gutr_parser", lambda: lark)
        try:
            return parser.parse_block(Source(path.name, path.read_text("utf-8", "replace")))
        except GutrError as error:
            return str(error)

    built = new_parser()
    monkeypatch.setattr(Lark, "__init__", lambda *_, **__: pytest.fail("the table was built again"))
    stored = new_parser()
    outcomes = [outcome(built, path) for path in PROGRAMS]
    assert [outcome(stored, path) for path in PROGRAMS] == outcomes
    assert {type(one) for one in outcomes} == {tuple, str}


def test_a_damaged_table_is_built_again(cache):
    new_parser()
    (table,) = cache.glob("gutr/*")
    table.write_bytes(damaged := table.read_bytes().replace(b"SEMICOLON", b"SEMICOLUN"))
    assert new_parser().parse("x = 1;")
    assert table.read_bytes() != damaged


def test_a_cache_folder_that_cannot_be_made_is_no_error(cache):
    cache.touch()
    assert new_parser().parse("x = 1;")
