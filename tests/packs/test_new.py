"""What `uzaleat new` and cookiecutter write, and what they refuse."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest

import uzaleat

ROOT = Path(__file__).parents[2]
FORMS = [("cpp", False), ("python", False), ("gutr", False), ("cpp", True), ("python", True), ("gutr", True)]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("lang", "five_functions"), FORMS)
def test_a_pack_is_complete_and_tidy(here, tool, lang, five_functions):
    folder = uzaleat.scaffold("Tiny-Net2", lang, five_functions)
    model = "src/tiny_net2/model." + lang.replace("python", "py")
    native = ["meson.build", "include/uzaleat.h", "include/uzaleat.hpp"] * (lang == "cpp")
    plain = [".gitignore", "README.md", "pyproject.toml", "src/tiny_net2/__init__.py", "tests/test_model.py"]
    assert sorted(contents(folder)) == sorted([model, *native, *plain])

    pyproject = tomllib.loads((folder / "pyproject.toml").read_text())
    project = pyproject["project"]
    assert list(project["entry-points"]["uzaleat.models"]) == ["Tiny-Net2"]
    needs = [pyproject["build-system"]["requires"], project["dependencies"], project["optional-dependencies"]]
    assert "uzaleat" not in str(needs).lower()

    for task in (["check"], ["format", "--check"]):
        ours = ["--no-cache", "--config", ROOT / "pyproject.toml"]
        assert subprocess.call([tool("ruff"), *task, *ours, folder]) == 0


def test_the_headers_are_the_sdks(here):
    headers = {name: (ROOT / "sdk/include" / name).read_bytes() for name in ("uzaleat.h", "uzaleat.hpp")}
    assert contents(uzaleat.scaffold("net", "cpp") / "include") == headers


def test_the_command_says_what_comes_next_and_leaves_nothing_else(script, here):
    done = script("new", "net", "--lang", "gutr", env={"HOME": str(here)})
    assert "pip install ./net" in done.stdout
    assert "uzaleat train --arch net" in done.stdout
    assert [path.name for path in here.iterdir()] == ["net"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((name, "cannot name a pack") for name in ["", "a b", "2b", "a-", "../a", "a.b", "é", "a\n", "a" * 65]),
        *((name, "cannot name a pack") for name in ["{{ 'a' }}", "{% a %}", "'\"\\"]),
        *((name, "Python itself uses") for name in ["json", "Random", "class", "test"]),
        ("GPT", "already has a model called gpt"),
        ("numpy", "would replace the installed numpy"),
        ("prompt_toolkit", "would replace the installed prompt"),
        ("uzaleat", "uzaLEAT itself uses"),
    ],
)
def test_a_bad_name_is_refused(here, name, reason):
    with pytest.raises(uzaleat.UzaleatError, match=reason):
        uzaleat.scaffold(name, "python")
    assert list(here.iterdir()) == []


def test_a_language_that_does_not_exist_is_refused(script, here):
    assert "cpp, python, gutr" in script("new", "net", "--lang", "go", status=2).stderr
    assert list(here.iterdir()) == []


def test_an_existing_folder_is_left_alone(script, here):
    (here / "net").mkdir()
    (here / "net/README.md").write_text("mine")
    assert "already exists" in script("new", "net", "--lang", "cpp", status=1).stderr
    assert contents(here) == {"net/README.md": b"mine"}


@pytest.fixture
def cookiecutter(here, tool, monkeypatch):
    monkeypatch.setenv("HOME", str(here))

    def cookiecutter(*arguments, typed=""):
        command = [tool("cookiecutter"), "template", "--output-dir", here / "out", *arguments]
        return subprocess.run(command, cwd=ROOT, input=typed, capture_output=True, text=True)

    return cookiecutter


def test_cookiecutter_makes_the_same_pack(here, cookiecutter):
    assert cookiecutter("--no-input", "name=given", "lang=cpp", "five_functions=yes").returncode == 0
    assert contents(here / "out/given") == contents(uzaleat.scaffold("given", "cpp", five_functions=True))
    assert cookiecutter(typed="asked\n3\nn\n").returncode == 0
    assert contents(here / "out/asked") == contents(uzaleat.scaffold("asked", "gutr"))


def test_cookiecutter_refuses_without_a_traceback(here, cookiecutter):
    done = cookiecutter("--no-input", "name=json")
    assert done.returncode == 1
    assert re.fullmatch(r"Python itself uses the name json.*\n", done.stdout + done.stderr)
    assert not (here / "out").exists()
