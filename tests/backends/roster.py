"""The backends under test. One more line in `BACKENDS` puts a new one through every op case and engine test."""

from functools import partial

import pytest

from tests.backends.vulkan.devices import open_vulkan
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.cpu.library import instruction_sets
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.backends.vulkan import DeviceInfo

BACKENDS = {
    "reference": ReferenceBackend,
    **{name: partial(CpuBackend, 2, name) for name in instruction_sets()},
    "vulkan": open_vulkan,
    "vulkan at the floor": partial(open_vulkan, DeviceInfo.at_floor),
}


def backend_fixture(slow=()):
    @pytest.fixture(
        name="backend",
        scope="session",
        params=[pytest.param(name, marks=[pytest.mark.full] * (name in slow)) for name in BACKENDS],
    )
    def backend(request):
        return BACKENDS[request.param]()

    return backend


# A software driver takes long to compile the shaders of many different graphs.
backend = backend_fixture(slow=["vulkan", "vulkan at the floor"])
