"""A pytest plugin for a child process. The validation layer knows only where a whole buffer ends, so none is shared."""

from tests.sanitizers.apart import loading_apart
from uzaleat.backends.vulkan import VulkanBackend, memory

memory.SMALL_BYTES = 0
VulkanBackend.load = loading_apart(VulkanBackend.load)
