"""The GitHub workflows of the project and of its scaffolds."""

import os
import shutil
import subprocess

import pytest
import yaml

import uzaleat
from tests.packs.conftest import ROOT


def run_step(folder, workflow, name, **variables):
    """As GitHub runs it, but with a pip that only prints its arguments."""
    jobs = yaml.safe_load((folder / ".github/workflows" / workflow).read_text())["jobs"].values()
    (step,) = [step for job in jobs for step in job.get("steps", []) if step.get("name") == name]
    command = ["bash", "-ec", 'pip() { printf "[%s]" "$@"; }\n' + step["run"]]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    return done.returncode, done.stdout


def test_the_host_comes_only_from_an_address(here):
    folder = uzaleat.scaffold("net", "gutr")
    for host in "", "uzaleat":
        status, said = run_step(folder, "test.yml", "Install uzaLEAT", UZALEAT_HOST=host)
        assert (status, said.startswith("::error::Set the repository variable UZALEAT_HOST")) == (1, True)
    host = "./a folder/$(pwd)"
    assert run_step(folder, "test.yml", "Install uzaLEAT", UZALEAT_HOST=host) == (0, f"[install][--][{host}]")


def test_publishing_waits_for_a_licence(here):
    folder = uzaleat.scaffold("net", "gutr")
    assert run_step(folder, "publish.yml", "Look for a licence")[0] == 1
    (folder / "LICENSE").write_text("Use it as you like.")
    assert run_step(folder, "publish.yml", "Look for a licence") == (0, "")


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH; conda-forge has it")
@pytest.mark.parametrize("lang", [None, "gutr", "cpp"], ids=["the project", "pure", "native"])
def test_actionlint_finds_nothing(here, lang):
    folder = uzaleat.scaffold("net", lang) if lang else shutil.copytree(ROOT / ".github", here / ".github").parent
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)  # so that it follows one workflow into another
    done = subprocess.run(["actionlint"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
