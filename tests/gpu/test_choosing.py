"""`devices`, `--gpu` and `--device`."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from uzaleat.backends import vulkan


@pytest.fixture
def pretend(device, monkeypatch):
    """Makes the machine seem to have one device, with some facts changed."""
    real = chosen_device()
    return lambda **facts: monkeypatch.setattr(vulkan, "list_devices", lambda: [replace(real, **facts)])


def test_devices_lists_each_with_its_limits(script, device):
    found, real = json.loads(script("devices", "--json").stdout), chosen_device()
    assert found["cpu"]["instruction_set"] in found["cpu"]["instruction_sets"]
    assert found["vulkan_problem"] is None
    listed = found["gpus"][device]
    assert (listed["name"], listed["binding_bytes"]) == (real.name, real.binding_bytes)
    assert listed["chosen"] == (real.kind != "software")
    shown = script("devices").stdout
    assert f"Device {device}" in shown and real.name in shown


def test_devices_says_what_is_missing(script, without_vulkan):
    env, advice = without_vulkan
    found = json.loads(script("devices", "--json", env=env).stdout)
    assert found["gpus"] == [] and advice in found["vulkan_problem"]
    shown = script("devices", env=env).stdout
    assert shown.startswith("CPU: ") and advice in shown


@pytest.mark.full
def test_without_vulkan_gpu_warns_and_device_fails(script, without_vulkan, notes, tiny_flags):
    env, advice = without_vulkan
    flags = ["train", "--data", notes, *tiny_flags, "--steps=2", "--json"]
    done = script(*flags, "--gpu", "--precision=half", env=env)
    assert "warning: --gpu cannot be used" in done.stderr and advice in done.stderr
    result = json.loads(done.stdout)
    assert result["device"].startswith("cpu") and result["gpu_calls"] == 0
    assert advice in script(*flags, "--device=0", env=env, status=1).stderr
    assert uzaleat.load().info()["step"] == 2


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"kind": "software"}, "only the software device"),
        (
            {"kind": "discrete", "usable": False, "api_version": "1.0.9"},
            "has Vulkan 1.0.9, and 1.1 with compute shaders is needed",
        ),
    ],
)
def test_gpu_passes_over_a_device_that_is_no_use(train, pretend, heard, facts, reason):
    pretend(**facts)
    assert train(gpu=True, monitor=heard).device.startswith("cpu")
    assert "--gpu cannot be used" in heard.warnings and reason in heard.warnings


def test_gpu_takes_a_real_one(train, pretend, trusted):
    pretend(kind="integrated")
    result = train(gpu=True, precision="fp32", steps=1)
    assert chosen_device().name in result.device
    assert result.command.endswith("--gpu --precision fp32")


@pytest.mark.parametrize("also", [[], ["--gpu"]])
def test_device_takes_no_other(failure, device, here, notes, also):
    assert "there is no Vulkan device 99; `uzaleat devices`" in failure("train", "--data", notes, "--device=99", *also)
    assert list(here.iterdir()) == []


def test_the_cpu_never_imports_vulkan(here, notes):
    code = (
        "import sys, uzaleat, uzaleat.cli;"
        "uzaleat.train(sys.argv[1], steps=2, hidden=32, layers=1); uzaleat.load().generate('A', max_tokens=2);"
        "print('vulkan' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, notes], text=True) == "False\n"
