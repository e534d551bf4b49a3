"""A plugin's own shader."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.backends.vulkan.devices import new_vulkan
from uzaleat.backends.cpu import CpuBackend
from uzaleat.errors import UzaleatError

SCALE = Path(__file__).with_name("scale.spv").read_bytes()
FACTOR = struct.pack("f", 3)


def test_it_runs_on_variables(vulkan):
    x, y = (vulkan.allocate((8,), "float32") for _ in range(2))
    x.write(np.arange(8))
    calls = vulkan.gpu_calls
    vulkan.dispatch(SCALE, [x, y], FACTOR, (2, 1, 1))
    vulkan.dispatch(SCALE, [y, x], FACTOR, (1, 1, 1))
    assert x.read().tolist() == [0, 9, 18, 27, 4, 5, 6, 7]
    assert vulkan.gpu_calls == calls + 2


@pytest.fixture(scope="module")
def weak():
    return new_vulkan(lambda device: replace(device.at_floor(), binding_bytes=64))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"spirv": b"#version 450\n" * 4}, "not SPIR-V"),
        ({"spirv": SCALE[:-1]}, "not SPIR-V"),
        ({"spirv": SCALE[:36]}, "cut short"),
        ({"spirv": SCALE[:4] + struct.pack("I", 0x10600) + SCALE[8:]}, "newer than 1.3"),
        ({"spirv": SCALE.replace(b"main", b"mane")}, "no compute entry point"),
        ({"spirv": SCALE.replace(struct.pack("4I", 17, 4, 1, 1), struct.pack("4I", 17, 64, 4, 1))}, "128 threads"),
        ({"sizes": [4]}, "uses binding 1"),
        ({"sizes": []}, "1 to 8 buffers"),
        ({"sizes": [4] * 9}, "1 to 8 buffers"),
        ({"sizes": [4, 17]}, "over the 64"),
        ({"push": b""}, "was given none"),
        ({"push": bytes(6)}, "multiple of 4"),
        ({"push": bytes(132)}, "up to 128"),
        ({"groups": (65536, 1, 1)}, "three counts"),
        ({"groups": (1, -1, 1)}, "three counts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused(weak, change, message):
    call = {"spirv": SCALE, "sizes": [4, 4], "push": FACTOR, "groups": (1, 1, 1)} | change
    buffers = [weak.allocate((size,), "float32") for size in call["sizes"]]
    with pytest.raises(UzaleatError, match=message):
        weak.dispatch(call["spirv"], buffers, call["push"], call["groups"])


def test_a_buffer_from_elsewhere_is_refused(vulkan, weak):
    for other in (weak, CpuBackend(1)):
        with pytest.raises(UzaleatError, match="must be on the device"):
            vulkan.dispatch(SCALE, [other.allocate((4,), "float32")] * 2, FACTOR, (1, 1, 1))
