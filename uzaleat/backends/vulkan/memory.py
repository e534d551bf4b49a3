"""Memory on the device, and the way to and from it."""

import math
import weakref
from typing import NamedTuple

import numpy as np

from uzaleat.backends.vulkan.api import Handle, array, check, output, struct, vk
from uzaleat.backends.vulkan.gpu import Gpu
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import ITEM_BYTES
from uzaleat.graph.shapes import DType
from uzaleat.graph.tensor import Array

ALIGNMENT = 256  # of a binding, on any device
STAGING_BYTES = 2**24
SLAB_BYTES = 2**22  # small buffers share an allocation, since a device may grant only 4,096
SMALL_BYTES = 2**19


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Allocation:
    """A Vulkan buffer with memory of its own: the device's, or with `mapped`, memory that the host sees as `bytes`."""

    def __init__(self, gpu: Gpu, size: int, mapped: bool = False) -> None:
        usage = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        usage |= vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
        self.handle = gpu.create("Buffer", struct("VkBufferCreateInfo", size=size, usage=usage), self)
        needs = output("VkMemoryRequirements", vk.vkGetBufferMemoryRequirements, gpu.device, self.handle)
        *preferred, last = _memory_types(gpu, needs.memoryTypeBits, mapped)
        for kind in [*preferred, last]:
            request = struct("VkMemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=kind)
            try:
                memory = output("VkDeviceMemory", vk.vkAllocateMemory, gpu.device, request, vk.ffi.NULL)
                break
            except UzaleatError:
                if kind == last:
                    raise
        gpu.release_with(self, vk.vkFreeMemory, memory)
        check(vk.vkBindBufferMemory(gpu.device, self.handle, memory, 0))
        if mapped:
            pointer = output("void *", vk.vkMapMemory, gpu.device, memory, 0, size, 0)
            self.bytes = np.frombuffer(vk.ffi.buffer(pointer, size), np.uint8)


def _memory_types(gpu: Gpu, allowed: int, mapped: bool) -> list[int]:
    """Those that will do, the best first. Only a device that shares the machine's memory may spill into it."""
    memory = output("VkPhysicalDeviceMemoryProperties", vk.vkGetPhysicalDeviceMemoryProperties, gpu.physical)
    if mapped:
        needed = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        wanted = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
    else:
        wanted = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        needed = wanted if gpu.info.kind == "discrete" else 0
    ordinary = 2 * vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT  # the flags from here on need features
    flags = {i: memory.memoryTypes[i].propertyFlags for i in range(memory.memoryTypeCount) if allowed >> i & 1}
    fitting = [i for i, has in flags.items() if has & needed == needed and has < ordinary]
    return sorted(fitting, key=lambda i: not flags[i] & wanted)


class Region(NamedTuple):
    """Some bytes of an allocation, which it keeps alive."""

    allocation: Allocation
    offset: int
    size: int

    def part(self, offset: int, size: int) -> "Region":
        assert 0 <= offset <= offset + size <= self.size, "a part lies outside its region"
        return Region(self.allocation, self.offset + offset, size)

    def mapped(self) -> Array:
        """Good only while the allocation lives."""
        return self.allocation.bytes[self.offset : self.offset + self.size]


def record_copy(commands: Handle, source: Region, target: Region) -> None:
    span = array("VkBufferCopy", [(source.offset, target.offset, target.size)])
    vk.vkCmdCopyBuffer(commands, source.allocation.handle, target.allocation.handle, 1, span)


class Memory:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._staging = self.mapped(STAGING_BYTES)
        self._slab: weakref.ref[Allocation] | None = None
        self._slab_used = 0

    def mapped(self, size: int) -> Region:
        return Region(Allocation(self.gpu, size, mapped=True), 0, size)

    def take(self, size: int) -> Region:
        """Device memory, with whatever it held before."""
        if size > self.gpu.info.allocation_bytes:
            raise UzaleatError(
                f"a tensor of {size >> 20:,} MiB is over the {self.gpu.info.allocation_bytes >> 20:,} MiB that this "
                "GPU can allocate at once; choose a smaller model or vocabulary, or leave out --gpu"
            )
        if size > SMALL_BYTES:
            return Region(Allocation(self.gpu, size), 0, size)
        with self.gpu.lock:
            slab = self._slab() if self._slab else None
            if slab is None or self._slab_used + size > SLAB_BYTES:
                slab = Allocation(self.gpu, SLAB_BYTES)
                self._slab, self._slab_used = weakref.ref(slab), 0
            self._slab_used += aligned(size)
            return Region(slab, self._slab_used - aligned(size), size)

    def fill(self, region: Region, word: int) -> None:
        with self.gpu.at_once() as commands:
            vk.vkCmdFillBuffer(commands, region.allocation.handle, region.offset, region.size, word)

    def write(self, region: Region, values: Array) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        with self.gpu.lock:
            self.gpu.settle()
            for start in range(0, len(data), self._staging.size):
                piece = data[start : start + self._staging.size]
                self._staging.mapped()[: len(piece)] = piece
                with self.gpu.at_once() as commands:
                    record_copy(commands, self._staging, region.part(start, len(piece)))

    def read(self, region: Region) -> Array:
        data = np.empty(region.size, np.uint8)
        with self.gpu.lock:
            for start in range(0, len(data), self._staging.size):
                piece = data[start : start + self._staging.size]
                with self.gpu.at_once() as commands:
                    record_copy(commands, region.part(start, len(piece)), self._staging.part(0, len(piece)))
                piece[:] = self._staging.mapped()[: len(piece)]
        return data


class VulkanBuffer:
    def __init__(self, memory: Memory, shape: tuple[int, ...], dtype: DType) -> None:
        self.memory, self.shape, self.dtype = memory, shape, dtype
        self.region = memory.take(math.prod(shape) * ITEM_BYTES)
        memory.fill(self.region, 0)

    def read(self) -> Array:
        return self.memory.read(self.region).view(self.dtype).reshape(self.shape)

    def write(self, values: Array) -> None:
        values = np.asarray(values, self.dtype)
        whole = np.broadcast_to(values, self.shape)
        if any(whole.strides):
            self.memory.write(self.region, whole)
        else:
            self.memory.fill(self.region, int(np.array(whole.flat[0]).view(np.uint32)))

    def read_part(self, start: int, count: int) -> Array:
        return self.memory.read(self.region.part(start * ITEM_BYTES, count * ITEM_BYTES)).view(self.dtype)

    def write_part(self, start: int, values: Array) -> None:
        part = self.region.part(start * ITEM_BYTES, len(values) * ITEM_BYTES)
        self.memory.write(part, np.asarray(values, self.dtype))
