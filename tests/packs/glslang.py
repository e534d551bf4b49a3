"""The shader compiler, which CI must have. Elsewhere the tests that need it are skipped without it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.backends.vulkan.devices import IN_CI

GLSLANG = shutil.which("glslang") or shutil.which("glslangValidator")
SHADER = Path(__file__).parents[2] / "examples/plugins/adagrad/update.comp"


def require_glslang():
    if not GLSLANG:
        (pytest.fail if IN_CI else pytest.skip)("there is no shader compiler; install glslang-tools")


def compile_shader(source, folder):
    """Writes the header that the example's meson.build makes."""
    require_glslang()
    (folder / "update.comp").write_text(source)
    command = [GLSLANG, "--target-env", "vulkan1.1", "--vn", "update_spirv", "-o", "update.h", "update.comp"]
    subprocess.run(command, cwd=folder, check=True)
