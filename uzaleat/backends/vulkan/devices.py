"""What each Vulkan device is, and what it can do."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from uzaleat.backends.vulkan.api import Handle, listed, output, struct, text, version, vk
from uzaleat.backends.vulkan.instance import Instance, open_instance
from uzaleat.system.cache import CacheFile
from uzaleat.system.memory import machine_memory

Kind = Literal["discrete", "integrated", "virtual", "software"]

COOPERATIVE_MATRIX = "VK_KHR_cooperative_matrix"
MEMORY_BUDGET, PIPELINE_STATISTICS = "VK_EXT_memory_budget", "VK_KHR_pipeline_executable_properties"
STORAGE_BUFFERS = 8  # that kernel.glsl binds; Vulkan promises only 4

_KINDS: dict[int, Kind] = {1: "integrated", 2: "discrete", 3: "virtual"}  # by VkPhysicalDeviceType
_VENDORS = {0x1002: "amd", 0x10DE: "nvidia", 0x8086: "intel", 0x106B: "apple"}  # by PCI id
_BEST_FIRST = ("discrete", "integrated", "virtual")


@dataclass(frozen=True)
class DeviceInfo:
    index: int
    name: str
    kind: Kind
    vendor: str  # in lower case; empty for a rare one
    driver: str
    api_version: str
    usable: bool  # it has Vulkan 1.1, a compute queue, and bindings enough
    memory_bytes: int
    free_bytes: int  # of that, beside what other programs hold now
    allocation_bytes: int  # the largest buffer
    binding_bytes: int  # the most of a buffer that a shader can see
    shared_bytes: int
    workgroup_threads: int
    workgroups: tuple[int, int, int]  # of one dispatch
    storage_buffers: int  # of one shader
    push_constant_bytes: int
    subgroup_size: int
    cooperative_matrix: tuple[int, int, int] | None  # M, N and K of its fp16 products with fp32 sums
    rounds_sums: bool  # it has such a matrix of sums in fp16 too, which attention needs
    has_fp16: bool  # arithmetic
    has_dots: bool  # of 8-bit integers
    tile: tuple[int, ...] = ()  # for its large matmuls in fp32, if timing has found a faster one than the usual

    @property
    def shortcoming(self) -> str:
        """Of one that is not usable."""
        if self.storage_buffers < STORAGE_BUFFERS:
            return f"{self.name} gives a shader {self.storage_buffers} buffers, and {STORAGE_BUFFERS} are needed"
        return f"{self.name} has Vulkan {self.api_version}, and 1.1 with compute shaders is needed"

    def cache_file(self, topic: str) -> CacheFile:
        """The cache file on a topic, for this device and driver."""
        key = hashlib.sha256(f"{self.name}\n{self.driver}\n{self.api_version}".encode()).hexdigest()[:16]
        return CacheFile(f"vulkan/{key}.{topic}")

    def at_floor(self) -> "DeviceInfo":
        """As the weakest device that is supported would describe itself."""
        return replace(
            self,
            allocation_bytes=2**30,
            binding_bytes=2**27,
            shared_bytes=2**14,
            workgroup_threads=128,
            workgroups=(65535, 65535, 65535),
            storage_buffers=STORAGE_BUFFERS,
            push_constant_bytes=128,
            cooperative_matrix=None,
            rounds_sums=False,
            has_fp16=False,
            has_dots=False,
        )


def extensions_of(physical: Handle) -> set[str]:
    offered = listed("VkExtensionProperties", vk.vkEnumerateDeviceExtensionProperties, physical, vk.ffi.NULL)
    return {text(extension.extensionName) for extension in offered}


class QueueFamily(NamedTuple):
    number: int
    timestamp_bits: int


def compute_family(physical: Handle, vendor: str) -> QueueFamily | None:
    """On AMD one that does no graphics, since the desktop would wait behind our work in the other."""
    families = listed("VkQueueFamilyProperties", vk.vkGetPhysicalDeviceQueueFamilyProperties, physical)
    shunned = vk.VK_QUEUE_GRAPHICS_BIT * (vendor == "amd")
    able = (number for number, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
    best = min(able, key=lambda number: families[number].queueFlags & shunned, default=None)
    return None if best is None else QueueFamily(best, families[best].timestampValidBits)


def features(fp16: bool, dots: bool, matrices: bool) -> list[Handle]:
    """Those that these need, switched on, as a chain that runs from the last entry to the first, which is null."""
    wanted = {
        "CooperativeMatrixFeaturesKHR": {"cooperativeMatrix": matrices},
        "Vulkan13Features": {"computeFullSubgroups": matrices, "shaderIntegerDotProduct": dots},
        "Vulkan12Features": {"shaderFloat16": fp16 or matrices, "vulkanMemoryModel": matrices},
        "Vulkan11Features": {"storageBuffer16BitAccess": matrices},
    }
    chain = [vk.ffi.NULL]
    for name, fields in wanted.items():
        if any(fields.values()):
            chain.append(struct(f"VkPhysicalDevice{name}", pNext=chain[-1], **fields))
    return chain


def _offers(physical: Handle, fp16: bool = False, dots: bool = False, matrices: bool = False) -> bool:
    wanted, offered = features(fp16, dots, matrices), features(fp16, dots, matrices)
    vk.vkGetPhysicalDeviceFeatures2(physical, struct("VkPhysicalDeviceFeatures2", pNext=offered[-1]))
    pairs = ((a[0], b[0]) for a, b in zip(wanted[1:], offered[1:], strict=True))
    return all(getattr(b, name) for a, b in pairs for name in {*dir(a)} - {"sType", "pNext"} if getattr(a, name))


def _is_dot_fast(physical: Handle) -> bool:
    """Every driver of Vulkan 1.3 has it, if only as many instructions."""
    found = struct("VkPhysicalDeviceVulkan13Properties")
    vk.vkGetPhysicalDeviceProperties2(physical, struct("VkPhysicalDeviceProperties2", pNext=found))
    return bool(found[0].integerDotProduct4x8BitPackedSignedAccelerated)


def _matrix_shapes(instance: Instance, physical: Handle, sums: int) -> list[tuple[int, int, int]]:
    """Of the products of fp16 matrices whose sums have that type."""
    command = instance.command("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    offered = listed("VkCooperativeMatrixPropertiesKHR", command, physical, typed=True)
    return [
        (one.MSize, one.NSize, one.KSize)
        for one in offered
        if one.AType == one.BType == vk.VK_COMPONENT_TYPE_FLOAT16_KHR
        and one.CType == one.ResultType == sums
        and one.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and {one.MSize, one.NSize, one.KSize} <= {8, 16}
    ]


def _memory_bytes(physical: Handle, kind: Kind, has_budget: bool) -> tuple[int, int]:
    """In all, and free."""
    memory = output("VkPhysicalDeviceMemoryProperties", vk.vkGetPhysicalDeviceMemoryProperties, physical)
    heaps = memory.memoryHeaps[0 : memory.memoryHeapCount]
    sizes = [(heap.size, heap.size) for heap in heaps]
    if has_budget and kind != "software":  # whose memory is the host's, and is planned as that
        budget = struct("VkPhysicalDeviceMemoryBudgetPropertiesEXT")
        vk.vkGetPhysicalDeviceMemoryProperties2(physical, struct("VkPhysicalDeviceMemoryProperties2", pNext=budget))
        left = (max(0, most - used) for most, used in zip(budget[0].heapBudget, budget[0].heapUsage, strict=True))
        sizes = [(heap.size, free) for heap, free in zip(heaps, left, strict=False)]
    if kind == "discrete":
        return max(x for x, heap in zip(sizes, heaps, strict=True) if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
    # The others share the machine's memory, beyond any small heap of their own, and may report more than can be had.
    total, free = (min(sum(x), machine_memory().installed * 3 // 4) for x in zip(*sizes, strict=True))
    return total, free


def describe(instance: Instance, index: int, physical: Handle) -> DeviceInfo:
    basics = output("VkPhysicalDeviceProperties", vk.vkGetPhysicalDeviceProperties, physical)
    api, limits, extensions = basics.apiVersion, basics.limits, extensions_of(physical)
    driver = struct("VkPhysicalDeviceDriverProperties")
    names_driver = api >= version(1, 2) or "VK_KHR_driver_properties" in extensions
    subgroup = struct("VkPhysicalDeviceSubgroupProperties", pNext=driver if names_driver else vk.ffi.NULL)
    sizes = struct("VkPhysicalDeviceMaintenance3Properties", pNext=subgroup)
    if api >= version(1, 1):
        vk.vkGetPhysicalDeviceProperties2(physical, struct("VkPhysicalDeviceProperties2", pNext=sizes))
    kind, vendor = _KINDS.get(basics.deviceType, "software"), _VENDORS.get(basics.vendorID, "")
    memory_bytes, free_bytes = _memory_bytes(physical, kind, api >= version(1, 1) and MEMORY_BUDGET in extensions)
    has_matrices = api >= version(1, 3) and COOPERATIVE_MATRIX in extensions and _offers(physical, matrices=True)
    has_bindings = limits.maxPerStageDescriptorStorageBuffers >= STORAGE_BUFFERS
    shapes, rounded_shapes = (
        _matrix_shapes(instance, physical, sums) if has_matrices else []
        for sums in (vk.VK_COMPONENT_TYPE_FLOAT32_KHR, vk.VK_COMPONENT_TYPE_FLOAT16_KHR)
    )
    shape = max(shapes, default=None)
    return DeviceInfo(
        index=index,
        name=text(basics.deviceName),
        kind=kind,
        vendor=vendor,
        driver=f"{text(driver[0].driverName)} {text(driver[0].driverInfo)}".strip() or f"{basics.driverVersion:#x}",
        api_version=f"{api >> 22 & 127}.{api >> 12 & 1023}.{api & 4095}",
        usable=api >= version(1, 1) and has_bindings and compute_family(physical, vendor) is not None,
        memory_bytes=memory_bytes,
        free_bytes=free_bytes,
        allocation_bytes=sizes[0].maxMemoryAllocationSize,
        binding_bytes=limits.maxStorageBufferRange,
        shared_bytes=limits.maxComputeSharedMemorySize,
        workgroup_threads=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        workgroups=tuple(limits.maxComputeWorkGroupCount),
        storage_buffers=limits.maxPerStageDescriptorStorageBuffers,
        push_constant_bytes=limits.maxPushConstantsSize,
        subgroup_size=subgroup[0].subgroupSize,
        cooperative_matrix=shape,
        rounds_sums=shape in rounded_shapes,
        has_fp16=api >= version(1, 2) and _offers(physical, fp16=True),
        has_dots=api >= version(1, 3)
        and _offers(physical, dots=True)
        and (kind == "software" or _is_dot_fast(physical)),
    )


def list_devices() -> list[DeviceInfo]:
    """Never empty: with no loader, driver or device it raises an error that says what to install."""
    instance = open_instance(False)
    return [describe(instance, index, physical) for index, physical in enumerate(instance.physical_devices())]


def best_device(devices: Sequence[DeviceInfo]) -> DeviceInfo | None:
    """The best real GPU: a discrete one before an integrated one, and then the one with most memory."""
    real = [device for device in devices if device.usable and device.kind in _BEST_FIRST]
    return min(real, key=lambda device: (_BEST_FIRST.index(device.kind), -device.memory_bytes), default=None)
