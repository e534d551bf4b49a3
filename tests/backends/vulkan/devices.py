"""The device that tests run on: the best GPU, or else a software one. Any validation message fails a test."""

import os
from functools import cache

import pytest

from uzaleat.backends.vulkan import VulkanBackend, best_device, list_devices, tuning
from uzaleat.backends.vulkan.instance import open_instance
from uzaleat.errors import UzaleatError

IN_CI = os.environ.get("CI", "").lower() in ("true", "1")


def chosen_device():
    try:
        devices = list_devices()
    except UzaleatError as error:
        (pytest.fail if IN_CI else pytest.skip)(f"no Vulkan device: {error}")
    return best_device(devices) or devices[0]


@cache
def validates():
    """CI must have the layer. Elsewhere the tests run without it if they have to."""
    try:
        return IN_CI or bool(open_instance(True))
    except UzaleatError:
        return False


def new_vulkan(restrict=None, precision="fp32", trusted=True):
    return VulkanBackend(chosen_device().index, precision, restrict=restrict, validate=validates(), trusted=trusted)


open_vulkan = cache(new_vulkan)


def take_sizes(monkeypatch, **sizes):
    """Whatever the device is."""
    for name in ("ROOMY", "LEAN"):
        monkeypatch.setattr(tuning, name, getattr(tuning, name)._replace(**sizes))
