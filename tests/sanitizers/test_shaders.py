"""Bad ids on Vulkan, with the validation layer checking each access that a shader makes to a buffer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.vulkan.devices import chosen_device, validates

pytestmark = pytest.mark.full

# With the checks, a software driver needs minutes to compile the shaders of experts and of recurrences.
CHOSEN = "test_id_outside_its_table and vulkan and not floor and not expert"
STRAY = """
import struct, tests.sanitizers.watching_shaders
from tests.backends.vulkan.devices import open_vulkan
from tests.backends.vulkan.test_dispatch import SCALE
gpu = open_vulkan()
gpu.dispatch(SCALE, [gpu.allocate((size,), "float32") for size in (7, 8)], struct.pack("f", 3), (2, 1, 1))
"""


def watched(*arguments):
    chosen_device()
    if not validates():
        pytest.skip("the Vulkan validation layer is not installed")
    variables = os.environ | {"VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_GPU_ASSISTED_EXT"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True)


def test_no_lookup_or_loss_strays():
    flags = ["-qx", "-p", "tests.sanitizers.watching_shaders", "-p", "no:cacheprovider"]
    done = watched("-m", "pytest", *flags, "tests/backends/test_bad_ids.py", "-k", CHOSEN)
    assert done.returncode == 0, done.stdout[-6000:]


def test_a_planted_stray_read_is_found():
    assert "out of bounds" in watched("-c", STRAY).stderr
