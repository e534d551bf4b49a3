"""Buffers: their values, and their memory's return."""

import numpy as np
import pytest

from tests.backends.vulkan.devices import new_vulkan
from tests.graph.cases import CASES
from uzaleat.backends.vulkan.api import vk
from uzaleat.backends.vulkan.memory import STAGING_BYTES


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("shape", [(), (3, 5), (STAGING_BYTES // 4 + 3, 2)])
def test_a_buffer_starts_as_zeros_and_keeps_what_is_written(vulkan, shape, dtype):
    buffer, neighbour = (vulkan.allocate(shape, dtype) for _ in range(2))
    values = np.arange(1, np.prod(shape) + 1).reshape(shape)
    for written in (values, np.array(-3), values.flat[: shape[-1]] if shape else values):
        buffer.write(written)
        np.testing.assert_array_equal(buffer.read(), np.broadcast_to(written, shape).astype(dtype), strict=True)
    assert not neighbour.read().any()


@pytest.fixture
def allocations(monkeypatch):
    """Those that are live, of the ones made from now on."""
    live, allocate, free = set(), vk.vkAllocateMemory, vk.vkFreeMemory
    monkeypatch.setattr(vk, "vkAllocateMemory", lambda *args: (allocate(*args), live.add(args[-1][0]))[0])
    monkeypatch.setattr(vk, "vkFreeMemory", lambda *args: (live.discard(args[1]), free(*args))[1])
    return live


def test_small_buffers_share_an_allocation_and_memory_returns_when_dropped(request):
    backend = new_vulkan()
    allocations = request.getfixturevalue("allocations")
    buffers = [backend.allocate((size,), "float32") for size in [5] * 100 + [2**20]]
    assert len(allocations) == 2
    del buffers
    assert not allocations

    program = backend.load(CASES["tanh"].job().plan(backend.limits), {})
    assert allocations
    del program
    assert not allocations
