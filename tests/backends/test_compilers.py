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
ELF_MACHINE = slice(18, 20)
AARCH64 = (183).to_bytes(2, "little")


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


def test_neon_cross_compiles(tmp_path):
    require("aarch64-linux-gnu-gcc")
    (tmp_path / "arm.ini").write_text(ARM.format(python=sys.executable))
    (library,) = build(tmp_path / "build", "--cross-file", tmp_path / "arm.ini")
    assert library.name == "libkernels_neon.so"
    assert library.read_bytes()[ELF_MACHINE] == AARCH64


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_native_build_has_no_warning(tmp_path, compiler):
    require(compiler)
    assert build(tmp_path, CC=compiler)
