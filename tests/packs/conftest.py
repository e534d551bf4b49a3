"""A scratch environment outside the checkout, with the examples and one pack of each scaffold installed by pip."""

import json
import os
import runpy
import shlex
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.packs.glslang import GLSLANG, require_glslang
from tests.sites import write_metadata

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(path.parent for path in ROOT.glob("examples/plugins/*/pyproject.toml"))
SCAFFOLDS = {
    "Forward-Cpp": "--lang cpp",
    "forward-py": "--lang python",
    "forward_gutr": "--lang gutr",
    "five-cpp": "--lang cpp --five-functions",
    "FivePy": "--lang python --five-functions",
}
OTHER_KINDS = [kind for kind in runpy.run_path(str(ROOT / "template/uzaleat_template.py"))["KINDS"] if kind != "model"]
OWN_ARITHMETIC = {"elman", "five-cpp"}  # in C++; the speed of the others' code does not matter


def has_shader(folder):
    return any(folder.glob("*.comp"))


class Environment:
    """`folder` holds the environment and the scaffolds."""

    def __init__(self, folder, is_fresh):
        self.folder, self.bin = folder, folder / "env/bin"
        self.path = [self.bin, os.environ["PATH"]]
        venv.create(folder / "env", with_pip=is_fresh, symlinks=True)
        self._is_fresh = is_fresh
        self.site = Path(self.run("python -c 'import site; print(site.getsitepackages()[0])'").strip())
        if is_fresh:
            self.run(f"pip install '{ROOT}' meson ninja pytest")
        else:
            self._borrow_packages()
            self.run("pip install flit-core")

    def run(self, command, cwd=".", typed="", status=0):
        """Runs lines of shell, as someone who has activated the environment. Returns their standard output."""
        variables = os.environ | {"PATH": os.pathsep.join(map(str, self.path))}
        done = subprocess.run(
            ["bash", "-ec", command], cwd=cwd, env=variables, input=typed, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def json(self, command, cwd="."):
        return json.loads(self.run(f"uzaleat {command} --json", cwd))

    def install(self, folders, optimised):
        """A fresh one does it just as a user would."""
        quick = "--no-build-isolation" + " -Csetup-args=-Doptimization=0" * (not optimised)
        self.run(f"pip install {'' if self._is_fresh else quick} {shlex.join(map(str, folders))}")

    def _borrow_packages(self):
        """Sees those of the running environment, uzaLEAT among them, and installs nothing there."""
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
        (self.site / "borrowed.pth").write_text("".join(lines))
        self.path.append(Path(sys.executable).parent)  # for meson
        for script in ("uzaleat", "pytest", "pip"):
            (self.bin / script).write_text(f'#!/bin/sh\nexec "{self.bin}/python" -P -m {script} "$@"\n')
            (self.bin / script).chmod(0o755)


@pytest.fixture(scope="session", params=["borrowing", pytest.param("fresh", marks=pytest.mark.full)])
def environment(request, tmp_path_factory, private_cache):
    return Environment(tmp_path_factory.mktemp(request.param), is_fresh=request.param == "fresh")


@pytest.fixture(scope="session")
def packs(environment):
    """The environment, once it has all the packs."""
    for name, flags in SCAFFOLDS.items():
        environment.run(f"uzaleat new {name} {flags}", environment.folder)
    examples = [folder for folder in EXAMPLES if GLSLANG or not has_shader(folder)]
    folders = [*examples, *(environment.folder / name for name in SCAFFOLDS)]
    for optimised in True, False:
        environment.install([folder for folder in folders if (folder.name in OWN_ARITHMETIC) == optimised], optimised)
    return environment


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Installs a pack for one test and its child processes, by writing what pip would."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site))

    def plant(pack, entries, files=None, host="uzaleat"):
        groups = [[f"[uzaleat.{plural}]", *map(" = ".join, names.items())] for plural, names in entries.items()]
        points = "\n".join(map("\n".join, groups))
        write_metadata(site, pack, points, more=f"Requires-Dist: {host}; extra == 'host'\n")
        for name, text in (files or {}).items():
            (site / name).parent.mkdir(exist_ok=True)
            (site / name).write_text(text)
        monkeypatch.syspath_prepend(site)

    return plant


@pytest.fixture(params=SCAFFOLDS)
def scaffold(request):
    return request.param


@pytest.fixture(params=EXAMPLES, ids=lambda folder: folder.name)
def example(request):
    if has_shader(request.param):
        require_glslang()
    return request.param.name


@pytest.fixture(scope="session")
def toy():
    return "--hidden 64 --layers 2 --context 64 --batch 8 --vocab 512 --sample-every 0"


@pytest.fixture(scope="session")
def tool():
    """The path of a program that was installed with the tests."""
    return lambda name: Path(sys.executable).with_name(name)
