"""A user's GUTR file, given with --plugin."""

import shlex
from pathlib import Path

import pytest

import uzaleat

GROUPED = """
groups = setting("groups", 1);
tied = setting("tied", false);
require(H % groups == 0, "the width must divide into the groups");
print("width " + string(H));
fn forward(tokens) { return matmul(embedding(param("in", [V, H]), tokens), param("out", [H, V])); }
"""


@pytest.fixture
def plugin(here):
    Path("mine.gutr").write_text(GROUPED)
    return Path("mine.gutr")


def test_it_trains_prints_once_and_needs_its_file_no_more(train, plugin, heard):
    train(plugin=plugin, monitor=heard)
    assert heard.notes.count("width ") == 1
    plugin.unlink()
    assert uzaleat.load().info()["arch"] == "mine"
    assert train().steps == 5


def test_settings_are_checked_against_the_width_that_was_asked_for(train, plugin):
    options = {"plugin": plugin, "hidden": 35, "settings": {"groups": 7}}
    assert train(**options).parameters == 2 * 35 * 300
    assert uzaleat.bench(vocab=10, seconds=0.01, **options).parameters == 2 * 35 * 10


def test_settings_are_stored_and_repeat_as_they_are_printed(train, plugin):
    words = shlex.split(train(plugin=plugin, settings={"tied": True}).command)
    train(plugin=plugin, model="again.uleat", settings=dict(word.split("=") for word in words if "=" in word))
    assert uzaleat.load("again.uleat", settings={"tied": "true"}).info()["settings"] == {"groups": 1, "tied": True}


def test_an_edited_source_is_refused_but_new_line_ends_are_no_edit(train, plugin):
    train(plugin=plugin)
    plugin.write_text(GROUPED, newline="\r\n")
    assert train(plugin=plugin).steps == 5
    plugin.write_text(GROUPED.replace('"out"', '"head"'))
    with pytest.raises(uzaleat.UzaleatError, match=r"mine\.gutr.*model\.uleat.*another text.*new --model"):
        train(plugin=plugin)


def test_a_mistake_is_placed(train, plugin):
    plugin.write_text("fn forward(tokens) {\n    return nothing;\n}")
    with pytest.raises(uzaleat.UzaleatError, match=r"mine\.gutr:2:12"):
        train(plugin=plugin)
