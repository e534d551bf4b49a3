"""The docs are true: generated pages are current, links lead somewhere, and the Python examples run."""

import re
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest

ROOT = Path(__file__).parents[2]
GENERATED = runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("name", GENERATED)
def test_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text("utf-8") == GENERATED[name](), "run `make docs`"


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([\w./-]+)", page.read_text("utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("notes.txt").write_text(topics["specialnames"], "utf-8")
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S):
        exec(example, {})
        assert capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("*.uleat")} >= {"followed.uleat", "notes.uleat"}


def test_the_architecture_places_every_flag_in_a_file_that_exists():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    flags = set(re.findall(r"(?m)^  (--[a-z-]+)", (ROOT / "docs/commands.md").read_text("utf-8"))) - {"--version"}
    assert len(flags) > 70 and [flag for flag in flags if f"`{flag}`" not in page] == []
    paths = set(re.findall(r"`([\w/]+(?:\.py|/))`", page)) - {"uzaleat/"}
    assert len(paths) > 50 and [path for path in paths if not (ROOT / "uzaleat" / path).exists()] == []
