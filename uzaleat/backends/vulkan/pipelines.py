"""Shaders compiled for a device, and the descriptor sets that give them their buffers."""

import functools
from collections.abc import Mapping, Sequence
from importlib.resources import files

from uzaleat.backends.vulkan.api import Handle, array, check, listed, output, struct, structure_type, text, vk
from uzaleat.backends.vulkan.gpu import Gpu
from uzaleat.backends.vulkan.memory import Region

MAX_CACHED_BYTES = 2**27  # past this, the cache on disk starts again
_STATISTIC_FIELDS = "b32", "i64", "u64", "f64"  # by VkPipelineExecutableStatisticFormatKHR

Statistics = dict[str, float]


@functools.cache
def built_in(shader: str) -> bytes:
    return (files("uzaleat.backends.vulkan") / "spirv" / f"{shader}.spv").read_bytes()


class Layout:
    """A shader's bindings, all in set 0: storage buffers, then uniform buffers. And its push constants."""

    def __init__(self, gpu: Gpu, storage: int, uniform: int, push_bytes: int) -> None:
        self._gpu = gpu
        self._types = [vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER] * storage + [
            vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
        ] * uniform
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        bindings = array("VkDescriptorSetLayoutBinding", [(i, kind, 1, stage) for i, kind in enumerate(self._types)])
        request = struct("VkDescriptorSetLayoutCreateInfo", bindingCount=len(bindings), pBindings=bindings)
        self._set_layouts = array("VkDescriptorSetLayout", [gpu.create("DescriptorSetLayout", request, self)])
        request = struct(
            "VkPipelineLayoutCreateInfo",
            setLayoutCount=1,
            pSetLayouts=self._set_layouts,
            pushConstantRangeCount=push_bytes > 0,
            pPushConstantRanges=array("VkPushConstantRange", [(stage, 0, push_bytes)]),
        )
        self.handle = gpu.create("PipelineLayout", request, self)

    def descriptor_sets(self, bindings: Sequence[Mapping[int, Region]], owner: object) -> list[Handle]:
        """A set for each mapping. They last as long as `owner`, which must also keep the regions."""
        count = max(len(bindings), 1)
        sizes = array("VkDescriptorPoolSize", [(kind, self._types.count(kind) * count) for kind in set(self._types)])
        request = struct("VkDescriptorPoolCreateInfo", maxSets=count, poolSizeCount=len(sizes), pPoolSizes=sizes)
        pool = self._gpu.create("DescriptorPool", request, owner)
        request = struct(
            "VkDescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=1, pSetLayouts=self._set_layouts
        )
        sets = [output("VkDescriptorSet", vk.vkAllocateDescriptorSets, self._gpu.device, request) for _ in bindings]
        writes = [
            {
                "sType": structure_type("VkWriteDescriptorSet"),
                "dstSet": one,
                "dstBinding": slot,
                "descriptorCount": 1,
                "descriptorType": self._types[slot],
                "pBufferInfo": vk.ffi.new("VkDescriptorBufferInfo *", (allocation.handle, offset, size)),
            }
            for one, regions in zip(sets, bindings, strict=True)
            for slot, (allocation, offset, size) in regions.items()
        ]
        vk.vkUpdateDescriptorSets(self._gpu.device, len(writes), array("VkWriteDescriptorSet", writes), 0, vk.ffi.NULL)
        return sets

    def record(self, commands: Handle, pipeline: Handle, buffers: Handle, push: bytes, groups: Sequence[int]) -> None:
        """One dispatch."""
        compute = vk.VK_PIPELINE_BIND_POINT_COMPUTE
        vk.vkCmdBindPipeline(commands, compute, pipeline)
        vk.vkCmdBindDescriptorSets(commands, compute, self.handle, 0, 1, [buffers], 0, vk.ffi.NULL)
        if push:
            vk.vkCmdPushConstants(commands, self.handle, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(push), push)
        vk.vkCmdDispatch(commands, *groups)


class Pipelines:
    """Each is built once in a process, and the driver's work on it is kept on disk."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._file = gpu.info.cache_file("pipelines")
        self._saved = self._file.read()
        if len(self._saved) > MAX_CACHED_BYTES:
            self._saved = b""
        data = vk.ffi.from_buffer(self._saved)
        request = struct("VkPipelineCacheCreateInfo", initialDataSize=len(data), pInitialData=data)
        self._cache = gpu.create("PipelineCache", request, self)
        self._layouts: dict[tuple[int, int, int], Layout] = {}
        self._modules: dict[bytes, Handle] = {}
        self._pipelines: dict[tuple[bytes, Layout, tuple[tuple[int, int], ...]], Handle] = {}
        self._unsaved = False

    def layout(self, storage: int, uniform: int, push_bytes: int) -> Layout:
        key = storage, uniform, push_bytes
        if key not in self._layouts:
            self._layouts[key] = Layout(self._gpu, *key)
        return self._layouts[key]

    def get(
        self,
        spirv: bytes,
        layout: Layout,
        constants: Mapping[int, int],
        full_subgroups: bool = False,
        with_statistics: bool = False,
    ) -> Handle:
        """`constants` are the specialization constants, by their numbers."""
        key = spirv, layout, tuple(constants.items())
        if key not in self._pipelines:
            flags = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR * (with_statistics and self._gpu.tells_statistics)
            self._pipelines[key] = self._build(self._module(spirv), layout, constants, full_subgroups, flags)
            self._unsaved = True
        return self._pipelines[key]

    def statistics(self, pipeline: Handle) -> Statistics:
        """Of one that was first asked for `with_statistics`."""
        if not self._gpu.tells_statistics:
            return {}
        command = self._gpu.command("vkGetPipelineExecutableStatisticsKHR")
        which = struct("VkPipelineExecutableInfoKHR", pipeline=pipeline)
        found = listed("VkPipelineExecutableStatisticKHR", command, self._gpu.device, which, typed=True)
        return {text(one.name): getattr(one.value, _STATISTIC_FIELDS[one.format]) for one in found}

    def _module(self, spirv: bytes) -> Handle:
        if spirv not in self._modules:
            words = array("uint32_t", memoryview(spirv).cast("I").tolist())
            request = struct("VkShaderModuleCreateInfo", codeSize=len(spirv), pCode=words)
            self._modules[spirv] = self._gpu.create("ShaderModule", request, self)
        return self._modules[spirv]

    def _build(
        self, module: Handle, layout: Layout, constants: Mapping[int, int], full_subgroups: bool, flags: int
    ) -> Handle:
        entries = array("VkSpecializationMapEntry", [(number, 4 * i, 4) for i, number in enumerate(constants)])
        values = array("int32_t", list(constants.values()))
        stage = {
            "sType": structure_type("VkPipelineShaderStageCreateInfo"),
            "flags": vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT * full_subgroups,
            "stage": vk.VK_SHADER_STAGE_COMPUTE_BIT,
            "module": module,
            "pName": vk.ffi.new("char[]", b"main"),
            "pSpecializationInfo": array("VkSpecializationInfo", [(len(entries), entries, 4 * len(values), values)]),
        }
        request = struct("VkComputePipelineCreateInfo", flags=flags, stage=stage, layout=layout.handle)
        pipeline = output(
            "VkPipeline", vk.vkCreateComputePipelines, self._gpu.device, self._cache, 1, request, vk.ffi.NULL
        )
        self._gpu.release_with(self, vk.vkDestroyPipeline, pipeline)
        return pipeline

    def save(self) -> None:
        if not self._unsaved:
            return
        self._unsaved = False
        size = vk.ffi.new("size_t *")
        check(vk.vkGetPipelineCacheData(self._gpu.device, self._cache, size, vk.ffi.NULL))
        if size[0] != len(self._saved):
            data = vk.ffi.new("char[]", size[0])
            check(vk.vkGetPipelineCacheData(self._gpu.device, self._cache, size, data))
            self._saved = vk.ffi.buffer(data, size[0])[:]
            self._file.write(self._saved)
