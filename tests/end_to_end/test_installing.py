"""Installed as a user would, it trains and writes with no help from the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel():
    run("venv/bin/pip", "wheel", "--no-deps", "--wheel-dir", "wheels", CHECKOUT)
    return next(Path("wheels").glob("uzaleat-*.whl"))


def repository():
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this copy is no git repository")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.full
@pytest.mark.parametrize("origin", [wheel, repository])
def test_an_installed_copy_trains_and_generates(here, notes, tiny_flags, monkeypatch, origin):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--no-compile", origin())
    assert Path(run("venv/bin/python", "-c", "import uzaleat; print(uzaleat.__file__)")).is_relative_to(here)
    trained = json.loads(run("venv/bin/uzaleat", "train", "--data", notes, *tiny_flags, "--steps=60", "--json"))
    written = json.loads(run("venv/bin/uzaLEAT", "generate", "--max-tokens=9", "--seed=1", "--json"))
    assert trained["loss"] < 5
    assert len(written["token_ids"]) == 9

    # The template has hidden files, and mypy reads a package only if it has py.typed.
    run("venv/bin/uzaleat", "new", "mine", "--kind", "command")
    assert Path("mine/.github/workflows/test.yml").is_file()
    use = "import uzaleat; steps: str = uzaleat.train('notes.txt').steps"
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", "venv/bin/python"]
    assert 'has type "int"' in subprocess.run([*mypy, "-c", use], capture_output=True, text=True).stdout
    run(*mypy, "mine/src")
