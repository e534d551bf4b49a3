"""Two packs of ops: the example, which pip builds away from the checkout, and `samples`, with good and bad ones."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

from tests.packs.glslang import GLSLANG, require_glslang
from tests.sites import write_metadata
from uzaleat.locations import sdk_folder

EXAMPLE = Path(__file__).parents[2] / "examples/ops/sparsemax"
SAMPLES = Path(__file__).parent / "samples"
_SCRATCH = tempfile.TemporaryDirectory()


def register(site, pack, ops):
    write_metadata(site, pack, "[uzaleat.ops]\n" + "".join(f"{name} = {ops[name]}\n" for name in ops))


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
    for shader in folder.glob("*.comp"):
        subprocess.run(
            [GLSLANG, "--target-env", "vulkan1.1", headers, "-o", shader.with_suffix(".spv"), shader], check=True
        )
    ops = {
        re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower(): f"samples.{file.stem}:{name}"
        for file in folder.glob("*.py")
        for name in re.findall(r"^class ([A-Z]\w+)", file.read_text(), re.M)
    }
    register(site, "samples", ops)


@cache
def site_of_both():
    require_glslang()
    site = Path(_SCRATCH.name, "site")
    install_example(site, site.with_name(EXAMPLE.name))
    install_samples(site)
    return site
