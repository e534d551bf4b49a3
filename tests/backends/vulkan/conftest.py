import pytest

from tests.backends.vulkan.devices import open_vulkan


@pytest.fixture
def vulkan():
    return open_vulkan()
