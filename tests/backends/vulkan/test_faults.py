"""What is missing or goes wrong gets a message that says what to do."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.backends.vulkan.devices import chosen_device, new_vulkan, validates
from tests.engine.samples import built_in, random_batch
from tests.graph.cases import CASES
from uzaleat.backends.vulkan import DeviceInfo, VulkanBackend, tuning
from uzaleat.backends.vulkan.api import vk
from uzaleat.backends.vulkan.gpu import WAIT_NANOSECONDS, Gpu
from uzaleat.errors import UzaleatError

LIST = "from uzaleat.backends.vulkan import list_devices; list_devices()"
NO_LOADER = "raise OSError('Cannot find Vulkan SDK version')"


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_importing_needs_no_vulkan():
    assert python("import sys, uzaleat.backends.vulkan; print('vulkan' in sys.modules)").stdout == "False\n"


def test_no_loader(tmp_path):
    (tmp_path / "vulkan.py").write_text(NO_LOADER)
    assert "UzaleatError: the Vulkan loader is missing; install it" in python(LIST, PYTHONPATH=str(tmp_path)).stderr


def test_no_driver(tmp_path):
    chosen_device()
    nowhere = str(tmp_path / "none.json")
    last_line = python(LIST, VK_DRIVER_FILES=nowhere, VK_ICD_FILENAMES=nowhere).stderr.splitlines()[-1]
    assert "UzaleatError" in last_line and "install your GPU's Vulkan driver" in last_line


@pytest.mark.parametrize("index", [-1, 99])
def test_no_such_device(index):
    chosen_device()
    with pytest.raises(UzaleatError, match=f"no Vulkan device {index}; `uzaleat devices` lists"):
        VulkanBackend(index)


def test_a_device_that_is_too_old():
    with pytest.raises(UzaleatError, match=r"has Vulkan 1\.0\.9.*update its driver"):
        new_vulkan(lambda device: replace(device, usable=False, api_version="1.0.9"))


def test_half_where_there_is_none():
    assert new_vulkan(DeviceInfo.at_floor, "auto").precision == "fp32"
    with pytest.raises(UzaleatError, match="use --precision fp32"):
        new_vulkan(DeviceInfo.at_floor, "half")
    with pytest.raises(UzaleatError, match="must be auto, fp32, half or int8"):
        new_vulkan(precision="fp8")


def test_a_model_too_large_for_the_device():
    engine = built_in("gpt2", new_vulkan(lambda device: replace(device, memory_bytes=2**20)))
    with pytest.raises(UzaleatError, match="choose a smaller model"):
        engine.train_step(random_batch([5]), 0.01)


def test_a_tensor_too_large_for_one_allocation(vulkan):
    with pytest.raises(UzaleatError, match="can allocate at once"):
        vulkan.allocate((vulkan.info.allocation_bytes // 4 + 1,), "float32")


def test_memory_that_the_driver_refuses(vulkan, monkeypatch):
    monkeypatch.setattr(vk, "vkAllocateMemory", lambda *_: vk.VK_ERROR_OUT_OF_DEVICE_MEMORY)
    with pytest.raises(UzaleatError, match="too little free memory; close other programs"):
        vulkan.allocate((2**20,), "float32")


@pytest.mark.parametrize("command", ["vkQueueSubmit", "vkWaitForFences"])
def test_a_lost_device(monkeypatch, command):
    buffer, real = new_vulkan().allocate((3,), "float32"), getattr(vk, command)

    def lost(*arguments):
        if command == "vkWaitForFences":
            real(*arguments[:-1], 2**63)
        return vk.VK_ERROR_DEVICE_LOST

    monkeypatch.setattr(vk, command, lost)
    with pytest.raises(UzaleatError, match=r"GPU was lost.*resumes from the last checkpoint"):
        buffer.read()


def test_ctrl_c_ends_a_wait_and_the_device_goes_on(vulkan, monkeypatch):
    monkeypatch.setattr(tuning, "POLLING_SECONDS", 0)
    buffer, waits, wait = vulkan.allocate((3,), "int32"), [], vk.vkWaitForFences

    def busy(*arguments):
        waits.append(arguments[-1])
        if len(waits) < 3:
            return vk.VK_TIMEOUT
        monkeypatch.setattr(vk, "vkWaitForFences", wait)
        raise KeyboardInterrupt

    monkeypatch.setattr(vk, "vkWaitForFences", busy)
    with pytest.raises(KeyboardInterrupt):
        buffer.write(7)
    assert waits == [WAIT_NANOSECONDS] * 3 and WAIT_NANOSECONDS < 10**9 / 2
    assert buffer.read().tolist() == [7, 7, 7]


def test_the_validation_layer_notices_a_missing_barrier(monkeypatch):
    backend, barrier = new_vulkan(), Gpu.barrier
    if not validates():
        pytest.skip("the Khronos validation layer is not installed")
    monkeypatch.setattr(
        Gpu, "barrier", lambda gpu, commands, shaders_only=False: shaders_only or barrier(gpu, commands)
    )
    with pytest.raises(UzaleatError, match="SYNC-HAZARD"):
        CASES["softmax"].job().run(backend)
