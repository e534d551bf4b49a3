"""An open device: the objects made on it, and its one queue."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.api import Handle, array, check, output, strings, struct, vk
from uzaleat.backends.vulkan.devices import (
    COOPERATIVE_MATRIX,
    PIPELINE_STATISTICS,
    DeviceInfo,
    compute_family,
    extensions_of,
    features,
)
from uzaleat.backends.vulkan.instance import Instance
from uzaleat.errors import UzaleatError

WAIT_NANOSECONDS = 100_000_000  # Python sees Ctrl-C only between waits


def _close(device: Handle, fence: Handle) -> None:
    vk.vkDeviceWaitIdle(device)
    vk.vkDestroyFence(device, fence, vk.ffi.NULL)
    vk.vkDestroyDevice(device, vk.ffi.NULL)


class Gpu:
    def __init__(self, instance: Instance, physical: Handle, info: DeviceInfo) -> None:
        self.physical, self.info = physical, info
        self.lock = threading.RLock()  # held by whoever uses the queue or the staging memory
        self._complaints, self.command = instance.complaints, instance.command
        family = compute_family(physical, info.vendor)
        assert family
        self._family, self.timestamp_bits = family
        self._in_flight = False

        extensions = sorted(extensions_of(physical) & {"VK_KHR_portability_subset", PIPELINE_STATISTICS})
        extensions += [COOPERATIVE_MATRIX] if info.cooperative_matrix else []
        chain = features(info.has_fp16, info.has_dots, bool(info.cooperative_matrix))[-1]
        self.tells_statistics = PIPELINE_STATISTICS in extensions
        if self.tells_statistics:
            chain = struct(
                "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR", pNext=chain, pipelineExecutableInfo=1
            )
        queue = struct(
            "VkDeviceQueueCreateInfo", queueFamilyIndex=self._family, queueCount=1, pQueuePriorities=array("float", [1])
        )
        request = struct(
            "VkDeviceCreateInfo",
            pNext=chain,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        self.device = output("VkDevice", vk.vkCreateDevice, physical, request, vk.ffi.NULL)
        self._queue = output("VkQueue", vk.vkGetDeviceQueue, self.device, self._family, 0)
        self._fences = array("VkFence", [self.create("Fence", struct("VkFenceCreateInfo"))])
        self._submission = struct("VkSubmitInfo", commandBufferCount=1)
        access = vk.VK_ACCESS_MEMORY_READ_BIT | vk.VK_ACCESS_MEMORY_WRITE_BIT
        self._barrier = struct("VkMemoryBarrier", srcAccessMask=vk.VK_ACCESS_MEMORY_WRITE_BIT, dstAccessMask=access)
        weakref.finalize(self, _close, self.device, self._fences[0])

    def create(self, kind: str, request: Handle, owner: object = None) -> Handle:
        """A `Vk{kind}`. With an `owner`, it is destroyed when that is dropped."""
        handle = output(f"Vk{kind}", getattr(vk, f"vkCreate{kind}"), self.device, request, vk.ffi.NULL)
        if owner is not None:
            self.release_with(owner, getattr(vk, f"vkDestroy{kind}"), handle)
        return handle

    def release_with(self, owner: object, release: Callable[..., None], handle: Handle) -> None:
        weakref.finalize(owner, self._release, release, handle)  # which also keeps the device open until then

    def _release(self, release: Callable[..., None], handle: Handle) -> None:
        with self.lock:
            with suppress(UzaleatError):  # a lost device has finished too
                self.settle()
            release(self.device, handle, vk.ffi.NULL)

    def barrier(self, commands: Handle, shaders_only: bool = False) -> None:
        """What follows sees all that came before: in shaders, and otherwise in copies and on the host too."""
        before = after = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
        if not shaders_only:
            before |= vk.VK_PIPELINE_STAGE_TRANSFER_BIT
            after = before | vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(commands, before, after, 0, 1, self._barrier, 0, vk.ffi.NULL, 0, vk.ffi.NULL)

    def command_pool(self, owner: object) -> Handle:
        return self.create("CommandPool", struct("VkCommandPoolCreateInfo", queueFamilyIndex=self._family), owner)

    def submit(self, commands: Handle) -> None:
        """Runs one command buffer, given as an array, to its end."""
        with self.lock:
            self.settle()
            self._submission[0].pCommandBuffers = commands
            check(vk.vkResetFences(self.device, 1, self._fences))
            result = 0
            try:
                result = vk.vkQueueSubmit(self._queue, 1, self._submission, self._fences[0])
            finally:  # Ctrl-C may come as soon as the call returns
                self._in_flight = result >= 0
            check(result)
            self.settle()
        if self._complaints:
            complaints, self._complaints[:] = self._complaints[:], []
            raise UzaleatError("the Vulkan validation layer reports:\n" + "\n".join(complaints))

    def settle(self) -> None:
        """Waits for the last submission, which Ctrl-C may have left running."""
        sleeps_from = time.perf_counter() + tuning.POLLING_SECONDS * (self.info.kind == "discrete")
        while self._in_flight:
            wait = WAIT_NANOSECONDS * (time.perf_counter() >= sleeps_from)
            result = vk.vkWaitForFences(self.device, 1, self._fences, True, wait)
            self._in_flight = result == vk.VK_TIMEOUT
            check(result)

    @contextmanager
    def at_once(self) -> Iterator[Handle]:
        """A command buffer that runs when the block ends."""
        commands = Commands(self)
        with commands.recording() as handle:
            yield handle
        commands.submit()


class CommandPool:
    """A pool can cost the host hundreds of KiB, so command buffers that end together share one."""

    def __init__(self, gpu: Gpu) -> None:
        self.handle = gpu.command_pool(self)


class Commands:
    """A command buffer, recorded once and submitted any number of times."""

    def __init__(self, gpu: Gpu, pool: CommandPool | None = None) -> None:
        self._gpu, self._pool = gpu, pool or CommandPool(gpu)
        request = struct("VkCommandBufferAllocateInfo", commandPool=self._pool.handle, commandBufferCount=1)
        self._handles = array(
            "VkCommandBuffer", [output("VkCommandBuffer", vk.vkAllocateCommandBuffers, gpu.device, request)]
        )

    @contextmanager
    def recording(self) -> Iterator[Handle]:
        handle = self._handles[0]
        check(vk.vkBeginCommandBuffer(handle, struct("VkCommandBufferBeginInfo")))
        yield handle
        self._gpu.barrier(handle)
        check(vk.vkEndCommandBuffer(handle))

    def submit(self) -> None:
        self._gpu.submit(self._handles)
