"""The project's own build of the kernels, with warnings as errors, under other compilers and for ARM."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
ARM = """
[binaries]
c = 'aarch64-linux-gnu-gcc'
python = '{python}'

[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
"""


def require(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")


def build(folder, *options, **environment):
    """The libraries that were built."""
    environment = os.environ | environment | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    for command in (["setup", "--werror", *options, folder, ROOT], ["compile", "-C", folder]):
        run = subprocess.run(["meson", *command], env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
    return list(folder.rglob("libkernels_*.so"))


def build_for_arm(folder):
    """tests/backends/emulated runs it."""
    require("aarch64-linux-gnu-gcc")
    (folder / "arm.ini").write_text(ARM.format(python=sys.executable))
    (library,) = build(folder / "build", "--cross-file", folder / "arm.ini")
    return library


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_native_build_has_no_warning(tmp_path, compiler):
    require(compiler)
    assert build(tmp_path, CC=compiler)
