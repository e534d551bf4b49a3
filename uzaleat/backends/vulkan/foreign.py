"""Running a plugin's own compute shader."""

from collections.abc import Collection, Iterator, Sequence

from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.gpu import Commands
from uzaleat.backends.vulkan.memory import Memory, Region, VulkanBuffer
from uzaleat.backends.vulkan.pipelines import Pipelines
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import Buffer

# SPIR-V's numbers
_MAGIC, _HEADER_WORDS, _VULKAN_1_1 = 0x07230203, 5, 0x10300
_ENTRY_POINT, _EXECUTION_MODE, _VARIABLE, _DECORATE = 15, 16, 59, 71
_COMPUTE, _LOCAL_SIZE, _PUSH_CONSTANT, _BINDING, _SET = 5, 17, 9, 33, 34
_MAIN = [int.from_bytes(b"main", "little"), 0]


def _instructions(spirv: bytes) -> Iterator[list[int]]:
    """Each as its opcode and its operands."""
    words = memoryview(spirv).cast("I").tolist() if len(spirv) % 4 == 0 else []
    if len(words) <= _HEADER_WORDS or words[0] != _MAGIC:
        raise UzaleatError("the shader is not SPIR-V; compile it with `glslang --target-env vulkan1.1`")
    if words[1] > _VULKAN_1_1:
        raise UzaleatError("the shader's SPIR-V is newer than 1.3; compile it with `--target-env vulkan1.1`")
    at = _HEADER_WORDS
    while at < len(words):
        count = words[at] >> 16
        if not 0 < count <= len(words) - at:
            raise UzaleatError("the shader's SPIR-V is cut short or damaged")
        yield [words[at] & 0xFFFF, *words[at + 1 : at + count]]
        at += count


def check_shader(
    spirv: bytes, buffers: int, push_bytes: int, device: DeviceInfo, uniforms: Collection[int] = ()
) -> None:
    """A driver trusts what it is given, and may crash on a shader that asks for what is not there."""
    has_main = False
    for opcode, *operands in _instructions(spirv):
        _, what, value, *rest = *operands, 0, 0, 0
        if opcode == _ENTRY_POINT:
            has_main |= operands[:1] == [_COMPUTE] and operands[2:4] == _MAIN
        elif opcode == _DECORATE and what == _SET and value:
            raise UzaleatError(f"the shader uses descriptor set {value}, and its buffers are in set 0")
        elif opcode == _DECORATE and what == _BINDING and value >= buffers and value not in uniforms:
            raise UzaleatError(f"the shader uses binding {value}, and was given {buffers} buffers")
        elif opcode == _VARIABLE and value == _PUSH_CONSTANT and not push_bytes:
            raise UzaleatError("the shader has push constants, and was given none")
        elif opcode == _EXECUTION_MODE and what == _LOCAL_SIZE and value * rest[0] * rest[1] > device.workgroup_threads:
            raise UzaleatError(f"the shader's workgroup is over this device's {device.workgroup_threads} threads")
    if not has_main:
        raise UzaleatError("the shader has no compute entry point named main")


def _check_arguments(regions: Sequence[Region], push_bytes: int, groups: Sequence[int], device: DeviceInfo) -> None:
    if not 1 <= len(regions) <= device.storage_buffers:
        raise UzaleatError(f"a shader on this device takes 1 to {device.storage_buffers} buffers, not {len(regions)}")
    if (largest := max(region.size for region in regions)) > device.binding_bytes:
        raise UzaleatError(f"a buffer of {largest:,} bytes is over the {device.binding_bytes:,} that this device binds")
    if push_bytes % 4 or push_bytes > device.push_constant_bytes:
        raise UzaleatError(
            f"push constants must be a multiple of 4 bytes, up to {device.push_constant_bytes}; got {push_bytes}"
        )
    if len(groups) != 3 or not all(0 <= count <= most for count, most in zip(groups, device.workgroups, strict=True)):
        raise UzaleatError(f"the workgroups must be three counts up to {device.workgroups}, not {tuple(groups)}")


class ForeignShaders:
    def __init__(self, memory: Memory, pipelines: Pipelines) -> None:
        self._memory, self._pipelines = memory, pipelines
        self._checked: set[tuple[bytes, int, int]] = set()

    def dispatch(self, spirv: bytes, buffers: Sequence[Buffer], push: bytes, groups: Sequence[int]) -> None:
        gpu = self._memory.gpu
        regions = [one.region for one in buffers if isinstance(one, VulkanBuffer) and one.memory is self._memory]
        if len(regions) != len(buffers):
            raise UzaleatError("a shader's buffers must be on the device that runs it")
        _check_arguments(regions, len(push), groups, gpu.info)
        if (key := (spirv, len(regions), len(push))) not in self._checked:
            check_shader(*key, gpu.info)
            self._checked.add(key)
        layout = self._pipelines.layout(len(regions), 0, gpu.info.push_constant_bytes)
        pipeline = self._pipelines.get(spirv, layout, {})
        self._pipelines.save()
        commands = Commands(gpu)
        (bound,) = layout.descriptor_sets([dict(enumerate(regions))], commands)
        with commands.recording() as handle:  # a shader that reads more constants than it was given reads zeros
            layout.record(handle, pipeline, bound, push.ljust(gpu.info.push_constant_bytes, b"\0"), groups)
        commands.submit()
