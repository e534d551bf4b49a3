"""Two packs of ops: the example, which pip builds away from the checkout, and `samples`, with good and bad ones."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.backends.roster import backend_fixture
from tests.packs.glslang import GLSLANG, require_glslang
from uzaleat.locations import sdk_folder

EXAMPLE = Path(__file__).parents[2] / "examples/ops/sparsemax"
SAMPLES = Path(__file__).parent / "samples"

backend = backend_fixture(slow=["vulkan at the floor"])


def register(site, pack, ops):
    """Writes the metadata of a pack, as pip would."""
    info = site / f"{pack}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {pack}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[uzaleat.ops]\n" + "".join(f"{name} = {ops[name]}\n" for name in ops))


def install_example(site, folder):
    shutil.copytree(EXAMPLE, folder)
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    variables = os.environ | {"PATH": path, "PKG_CONFIG_PATH": str(sdk_folder())}
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--target", site, folder]
    subprocess.run(pip, env=variables, check=True)


def install_samples(site):
    """Each class is the op of its name, in snake case."""
    folder, headers = shutil.copytree(SAMPLES, site / "samples"), f"-I{sdk_folder() / 'include'}"
    subprocess.run(
        ["cc", headers, "-fPIC", "-shared", "kernels.c", "-lm", "-o", "libkernels.so"], cwd=folder, check=True
    )
    subprocess.run([GLSLANG, "--target-env", "vulkan1.1", headers, "-o", "mix.spv", "mix.comp"], cwd=folder, check=True)
    ops = {
        re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower(): f"samples.{file.stem}:{name}"
        for file in folder.glob("*.py")
        for name in re.findall(r"^class ([A-Z]\w+)", file.read_text(), re.M)
    }
    register(site, "samples", ops)


@pytest.fixture(scope="session")
def op_site(tmp_path_factory):
    require_glslang()
    site = tmp_path_factory.mktemp("site")
    install_example(site, tmp_path_factory.mktemp("example") / EXAMPLE.name)
    install_samples(site)
    return site


@pytest.fixture(autouse=True)
def installed(op_site, monkeypatch):
    monkeypatch.syspath_prepend(op_site)
    monkeypatch.setenv("PYTHONPATH", str(op_site))


@pytest.fixture
def add_pack(tmp_path, op_site, installed, monkeypatch):
    """Installs one more, for this test."""

    def add_pack(pack, **ops):
        register(tmp_path, pack, ops)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", f"{op_site}{os.pathsep}{tmp_path}")

    return add_pack
