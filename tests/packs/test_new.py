"""What `uzaleat new` and cookiecutter write, and what they refuse."""

import re
import subprocess
import tomllib

import pytest

import uzaleat
from tests.packs.conftest import OTHER_KINDS, ROOT
from uzaleat.packs import KINDS

FORMS = [("cpp", False), ("python", False), ("gutr", False), ("cpp", True), ("python", True), ("gutr", True)]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_complete_and_tidy(folder, kind, own_files, tool):
    common = [".gitignore", "LICENSE", "README.md", "pyproject.toml", "src/tiny_net2/__init__.py"]
    workflows = [".github/workflows/test.yml", ".github/workflows/publish.yml"]
    assert sorted(contents(folder)) == sorted([*own_files, *common, *workflows, f"tests/test_{kind}.py"])

    pyproject = tomllib.loads((folder / "pyproject.toml").read_text())
    project = pyproject["project"]
    name = {"op": "Tiny_Net2"}.get(kind, "Tiny-Net2")
    assert list(project["entry-points"][KINDS[kind].group]) == [name]
    oldest = "0.1" if kind in ("model", "op") else "0.2"
    assert project["optional-dependencies"].pop("host") == [f"uzaleat>={oldest}"]
    needs = [pyproject["build-system"]["requires"], project["dependencies"], project["optional-dependencies"]]
    assert "uzaleat" not in str(needs).lower()

    for task in (["check"], ["format", "--check"]):
        ours = ["--no-cache", "--config", ROOT / "pyproject.toml"]
        assert subprocess.call([tool("ruff"), *task, *ours, folder]) == 0


@pytest.mark.parametrize(("lang", "five_functions"), FORMS)
def test_a_model_pack_is_complete_and_tidy(here, tool, lang, five_functions):
    model = "src/tiny_net2/model." + lang.replace("python", "py")
    native = ["meson.build", "include/uzaleat.h", "include/uzaleat.hpp"] * (lang == "cpp")
    assert_complete_and_tidy(uzaleat.scaffold("Tiny-Net2", lang, five_functions), "model", [model, *native], tool)


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_a_pack_of_another_kind_is_complete_and_tidy(here, tool, kind):
    more = {"op": ["example.gutr"], "family": ["src/tiny_net2/model.gutr"], "reader": ["example.Tiny-Net2"]}.get(
        kind, []
    )
    assert_complete_and_tidy(uzaleat.scaffold("Tiny-Net2", kind=kind), kind, [f"src/tiny_net2/{kind}.py", *more], tool)


def test_every_example_names_the_oldest_host():
    projects = [tomllib.loads(path.read_text())["project"] for path in ROOT.glob("examples/*/*/pyproject.toml")]
    assert projects
    assert all(re.fullmatch(r"uzaleat>=[\d.]+", *one["optional-dependencies"]["host"]) for one in projects)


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


@pytest.mark.parametrize(
    ("name", "kind", "reason"),
    [
        ("gpt", "family", "already has a model called gpt"),
        ("rms-norm", "op", "rms_norm is built in"),
        ("fn", "op", "fn is built in"),
        ("train", "command", "train is built in"),
        ("AdamW", "optimizer", "already has an optimizer called adamw"),
        *((name, "reader", f"{name} is built in") for name in ["JSONL", "txt", "gz", "parquet", "uleat"]),
        ("Echo", "command", "mine already has a command called echo"),
        ("mine", "op", "would replace the installed mine"),
    ],
)
def test_a_name_that_is_taken_is_refused(here, plant, name, kind, reason):
    plant("mine", {"commands": {"echo": "mine:echo"}})
    (here / "site/mine-1.0.dist-info/top_level.txt").write_text("mine")
    with pytest.raises(uzaleat.UzaleatError, match=reason):
        uzaleat.scaffold(name, kind=kind)
    assert not (here / name).exists()


@pytest.mark.parametrize(("name", "kind"), [("gpt", "command"), ("train", "op"), ("pdf", "reader")])
def test_a_name_is_free_in_another_kind(here, name, kind):
    assert uzaleat.scaffold(name, kind=kind).is_dir()


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--lang go", "cpp, python, gutr, not 'go'"),
        ("", "a model needs --lang"),
        ("--kind oop", "--kind must be one of model, op"),
        ("--kind op --lang python", "--lang is only for a model"),
        ("--kind command --five-functions", "--five-functions is only for a model"),
    ],
)
def test_wrong_flags_are_refused(script, here, flags, reason):
    assert reason in script("new", "net", *flags.split(), status=2).stderr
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
    assert cookiecutter(typed="asked\n\n3\nn\n").returncode == 0
    assert contents(here / "out/asked") == contents(uzaleat.scaffold("asked", "gutr"))
    assert cookiecutter("--no-input", "name=other", "kind=family").returncode == 0
    assert contents(here / "out/other") == contents(uzaleat.scaffold("other", kind="family"))


@pytest.mark.parametrize(
    ("answers", "reason"),
    [("name=json", "Python itself uses"), ("kind=oop", "the kind must be"), ("kind=op lang=cpp", "only a model has")],
)
def test_cookiecutter_refuses_without_a_traceback(here, cookiecutter, answers, reason):
    done = cookiecutter("--no-input", *answers.split())
    assert done.returncode == 1
    assert re.fullmatch(reason + r".*\n", done.stdout + done.stderr)
    assert not (here / "out").exists()
