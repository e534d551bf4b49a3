"""Timing work by the device's own clock."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from uzaleat.backends.vulkan.api import Handle, check, output, struct, vk
from uzaleat.backends.vulkan.gpu import Commands, Gpu
from uzaleat.errors import UzaleatError

Job = TypeVar("Job")


def seconds_of_each(gpu: Gpu, jobs: Sequence[Job], record: Callable[[Handle, Job], None]) -> list[float]:
    """Each job has a submission to itself."""
    if not gpu.timestamp_bits:
        raise UzaleatError(f"{gpu.info.name} has no clock for its compute queue; leave out --profile")
    properties = output("VkPhysicalDeviceProperties", vk.vkGetPhysicalDeviceProperties, gpu.physical)
    ticks, seconds = vk.ffi.new("uint64_t[2]"), []
    for job in jobs:
        commands = Commands(gpu)
        request = struct("VkQueryPoolCreateInfo", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
        pool = gpu.create("QueryPool", request, commands)
        with commands.recording() as handle:
            vk.vkCmdResetQueryPool(handle, pool, 0, 2)
            vk.vkCmdWriteTimestamp(handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, 0)
            record(handle, job)
            vk.vkCmdWriteTimestamp(handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, 1)
        commands.submit()
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        check(vk.vkGetQueryPoolResults(gpu.device, pool, 0, 2, vk.ffi.sizeof(ticks), ticks, 8, flags))
        seconds.append((ticks[1] - ticks[0]) % 2**gpu.timestamp_bits * properties.limits.timestampPeriod / 1e9)
    return seconds
