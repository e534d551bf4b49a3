"""Some drivers compute wrong numbers with no error. So each pipeline is compared with NumPy before its first use.

A pass is remembered on disk, for that build of the driver and of the shader.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from uzaleat.backends.vulkan.api import output, vk
from uzaleat.backends.vulkan.kernels import KERNELS
from uzaleat.backends.vulkan.launch import Launch, Setting
from uzaleat.backends.vulkan.memory import Memory, VulkanBuffer
from uzaleat.backends.vulkan.pipelines import Pipelines, built_in
from uzaleat.backends.vulkan.program import VulkanProgram, launches_of
from uzaleat.backends.vulkan.trial import Trial, shrunk
from uzaleat.backends.vulkan.windows import span
from uzaleat.errors import UzaleatError
from uzaleat.graph.fusion import ADD, Map
from uzaleat.graph.loops.kernels import Repeat
from uzaleat.graph.origin import GraphError
from uzaleat.graph.packs.call import PackCall
from uzaleat.graph.plan import TOLERANCE, Block, Instruction, Pause, Plan, View

ATTEMPTS = 3  # random operands may fall where the last bit decides a result; a fault of the driver shows every time
MAX_REMEMBERED = 2**15

_ROUNDING = "paired_matmul", "int8_matmul"
_VECTOR = View(Block(8), (8,), (1,), "float32")
_ONE_SUM = Instruction(Map(ADD), (_VECTOR, _VECTOR), (_VECTOR,))


def _kernel_calls(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Less those of packs: only a pack knows which operands its op can take, and `uzaleat check` tries it on them."""
    for instruction in instructions:
        if isinstance(instruction.op, Repeat):
            yield from _kernel_calls(instruction.op.instructions)
        elif not isinstance(instruction.op, PackCall | Pause):
            yield instruction


def _launches(instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    return KERNELS[type(instruction.op)](instruction.op, instruction, setting)


@functools.cache
def _digest(driver: bytes, build: str, constants: tuple[tuple[int, int], ...]) -> str:
    numbers = [(number, int(value)) for number, value in constants]
    return hashlib.sha256(driver + built_in(build) + str(numbers).encode()).hexdigest()[:16]


class DriverCheck:
    """Making one tries a single sum, whatever is remembered, which shows that the device computes at all."""

    def __init__(self, memory: Memory, pipelines: Pipelines, setting: Setting) -> None:
        self._memory, self._pipelines, self._setting = memory, pipelines, setting
        properties = output("VkPhysicalDeviceProperties", vk.vkGetPhysicalDeviceProperties, memory.gpu.physical)
        self._driver = bytes(properties.pipelineCacheUUID)
        self._file = memory.gpu.info.cache_file("passed")
        self._passed = self._remembered()
        self._try(_ONE_SUM, self._setting)

    def require_passed(self, plan: Plan, launches: Sequence[Launch], tell: Callable[[str, int, int], None]) -> None:
        """Each new pipeline is tried on the smallest instruction that has it, made smaller still."""
        new = self._keys(launch for launch in launches if not (launch.spirv or launch.on_host)) - self._passed
        if not new:
            return
        count = len(new)
        for one in sorted(_kernel_calls(plan.instructions), key=lambda one: sum(math.prod(x.shape) for x in one.views)):
            if new and (wanted := new & self._keys(_launches(one, self._setting))):
                tell("Compiling and checking shaders", count - len(new), count)
                setting_for = functools.partial(self._setting_with, wanted)
                small = shrunk(one, setting_for)
                self._try(small, setting_for(small) or self._setting)
                new -= wanted
                self._passed |= wanted
        self._file.write(" ".join(self._passed | self._remembered()).encode())  # another process may have added some

    def _remembered(self) -> set[str]:
        return set(self._file.read().decode().split()[:MAX_REMEMBERED])

    def _keys(self, launches: Iterable[Launch]) -> set[str]:
        return {_digest(self._driver, launch.build, tuple(launch.specialization.items())) for launch in launches}

    def _setting_with(self, keys: set[str], instruction: Instruction) -> Setting | None:
        """One under which the instruction has these pipelines. Some serve only tensors that are over a binding."""
        device, largest = self._setting.device, max(map(span, instruction.views))
        for size in (device.binding_bytes, largest * 3 // 4, largest * 3 // 8):
            setting = self._setting._replace(device=replace(device, binding_bytes=min(size, device.binding_bytes)))
            with suppress(GraphError):  # the op cannot be cut so small
                if keys <= self._keys(_launches(instruction, setting)):
                    return setting
        return None

    def _try(self, instruction: Instruction, setting: Setting) -> None:
        trial, device = Trial(instruction), setting.device
        launches, order = launches_of(trial.plan, device, setting.half)
        buffers = {name: VulkanBuffer(self._memory, (words,), "int32") for name, words in trial.words.items()}
        program = VulkanProgram(
            trial.plan, buffers, [], self._memory, self._pipelines, launches, order, lambda *_: None
        )
        rounds = any(launch.half_slots or launch.on_matrices or launch.shader in _ROUNDING for launch in launches)
        tolerance = TOLERANCE["half" if rounds else "fp32"]
        for few in (False, True):
            if not any(trial.passes(program, buffers, few, seed, tolerance) for seed in range(ATTEMPTS)):
                shaders = " and ".join(dict.fromkeys(launch.build for launch in launches))
                raise UzaleatError(
                    f"the driver of {device.name} ({device.driver}) computes wrong numbers: a test of its shader "
                    f"{shaders} did not give the CPU's results. Update the driver, "
                    f"{'try --precision fp32, ' * rounds}choose another --device, or leave out --gpu"
                )
