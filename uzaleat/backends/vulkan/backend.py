"""The backend protocol, on one Vulkan device."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from uzaleat.backends.vulkan.devices import DeviceInfo, describe
from uzaleat.backends.vulkan.driver_check import DriverCheck
from uzaleat.backends.vulkan.folding import fold
from uzaleat.backends.vulkan.foreign import ForeignShaders
from uzaleat.backends.vulkan.gpu import Gpu
from uzaleat.backends.vulkan.instance import open_instance
from uzaleat.backends.vulkan.kernels.fused_programs import OPERANDS, VALUES
from uzaleat.backends.vulkan.launch import Setting
from uzaleat.backends.vulkan.memory import ALIGNMENT, STAGING_BYTES, Memory, VulkanBuffer
from uzaleat.backends.vulkan.pipelines import Pipelines
from uzaleat.backends.vulkan.placement import ring_bytes
from uzaleat.backends.vulkan.precision import Entry, Timed, Timer, is_faster, probe, race, resolve, with_fastest_tile
from uzaleat.backends.vulkan.program import VulkanProgram, launches_of
from uzaleat.backends.vulkan.storage import suit_storage
from uzaleat.backends.vulkan.tuning import BREADTH, CHUNK_SHARE, has_int8, has_matrices
from uzaleat.backends.vulkan.windows import MAX_BYTES
from uzaleat.errors import UzaleatError
from uzaleat.graph.int8 import use_int8
from uzaleat.graph.plan import Buffer, Limits, Plan, Precision, Program, held_dtype
from uzaleat.graph.planner import make_plan
from uzaleat.graph.shapes import DType
from uzaleat.graph.tensor import Array

DRIVER_BYTES = 128 * 2**20  # for its compiler, pipelines and command buffers; an allowance, since no driver tells
NOTE_SECONDS = 3.0
SOFTWARE_FACTOR = 3  # such a driver compiles with LLVM, and keeps the code in the host's memory


def _last_stage(plan: Plan, device: DeviceInfo, precision: Precision) -> None:
    fold(plan)
    suit_storage(plan, device, precision == "half" and has_matrices(device))
    if precision == "int8":
        use_int8(plan)


class VulkanBackend:
    """It loads a plan only when the driver has computed the right numbers with each of the plan's pipelines.

    For `training`, it times tiles. `restrict` makes the device seem weaker. For tests, `trusted` leaves that check out,
    and `validate` raises the validation layer's messages.
    """

    cpu_fallbacks = 0  # runs of a pack's op that has no shader

    def __init__(
        self,
        index: int,
        precision: str = "auto",
        *,
        restrict: Callable[[DeviceInfo], DeviceInfo] | None = None,
        validate: bool = False,
        trusted: bool = False,
        training: bool = False,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        instance = open_instance(validate)
        physical = instance.physical_devices()
        if not 0 <= index < len(physical):
            raise UzaleatError(f"there is no Vulkan device {index}; `uzaleat devices` lists those that there are")
        info = describe(instance, index, physical[index])
        self.info = info = restrict(info) if restrict else info
        if not info.usable:
            raise UzaleatError(f"{info.shortcoming}; update its driver")
        self.limits = Limits(
            alignment=ALIGNMENT,
            memory_bytes=info.memory_bytes,
            free_bytes=info.free_bytes,
            shares_memory=info.kind != "discrete",
            host_bytes=STAGING_BYTES + DRIVER_BYTES * (SOFTWARE_FACTOR if info.kind == "software" else 1),
            arena_bytes=min(info.allocation_bytes, MAX_BYTES),
            binding_bytes=min(info.binding_bytes, MAX_BYTES) - ALIGNMENT,
            operands=OPERANDS,
            program_values=VALUES,
            breadth=BREADTH[info.kind],
            pays_for_capacity=True,
            chunk_bytes=int(CHUNK_SHARE * info.memory_bytes) if info.kind == "discrete" else 0,
        )
        gpu = Gpu(instance, physical[index], info)
        self._memory, self._pipelines = Memory(gpu), Pipelines(gpu)
        self._foreign = ForeignShaders(self._memory, self._pipelines)
        self.gpu_calls = 0  # dispatches
        self._check: DriverCheck | None = None
        self._asked, self._trusted, self._training = precision, trusted, training
        self._note, self._noted_at = note, time.monotonic()
        self._settle(resolve(precision, info, self._timer()))
        self.gpu_calls = 0  # without those that were timed

    def _timer(self) -> Timer | None:
        """For what is not remembered."""
        return self._time

    def _time(self, entries: Sequence[Entry], quantized: bool) -> Sequence[Timed]:
        (results, values), before = probe(self.info, quantized), (self.info, self.limits, self._check)
        variables = {name: self.hold(one) for name, one in values.items()}

        def loaded(number: int, entry: Entry) -> Program:
            self._tell("Timing matmuls", number, len(entries))
            self.info, self._check = entry.device, None
            self._use(entry.precision)
            return self.load(make_plan(results, [], {}, self.limits), variables)

        timings = race(itertools.starmap(loaded, enumerate(entries)))
        self.info, self.limits, self._check = before
        return timings

    def _settle(self, precision: Precision) -> None:
        self.info = with_fastest_tile(self.info, self._timer() if self._training and precision != "half" else None)
        self._use(precision)
        self.name = f"vulkan ({self.info.name}, {precision})"
        if not self._trusted:
            self._check = DriverCheck(self._memory, self._pipelines, Setting(self.info, precision == "half", 0))

    def avoid_fp16(self) -> None:
        if self._asked == "auto" and self.precision == "half":
            self._settle("fp32")

    def prefer_int8(self) -> bool:
        if self._asked != "auto" or not has_int8(self.info):
            return False
        usual = self._asked = self.precision
        self._settle("int8" if is_faster("int8", usual, self.info, self._timer()) else usual)
        return self.precision != usual

    def _use(self, precision: Precision) -> None:
        self.precision = precision
        self.limits = replace(self.limits, last_stage=partial(_last_stage, device=self.info, precision=precision))

    def _tell(self, work: str, done: int, count: int) -> None:
        """Of work that is done once for a device, if it lasts."""
        if time.monotonic() - self._noted_at > NOTE_SECONDS:
            self._note(f"{work} for {self.info.name}, once: {done} of {count} are done.")
            self._noted_at = time.monotonic()

    def _count_calls(self, dispatches: int, fallbacks: int = 0) -> None:
        self.gpu_calls += dispatches
        self.cpu_fallbacks += fallbacks

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        return VulkanBuffer(self._memory, shape, dtype)

    def hold(self, values: Array) -> Buffer:
        buffer = VulkanBuffer(self._memory, values.shape, held_dtype(values))
        self._memory.write(buffer.region, values)
        return buffer

    def load(self, plan: Plan, variables: Mapping[str, Buffer], scratch: Sequence[Buffer] = ()) -> Program:
        with self._memory.gpu.lock:
            launches, order = launches_of(plan, self.info, self.precision == "half")
            if self._check:
                self._noted_at = time.monotonic()
                self._check.require_passed(plan, launches, self._tell)
            return VulkanProgram(
                plan, variables, scratch, self._memory, self._pipelines, launches, order, self._count_calls
            )

    def extra_bytes(self, plan: Plan) -> int:
        return ring_bytes(launches_of(plan, self.info, self.precision == "half")[0])

    def dispatch(
        self, spirv: bytes, buffers: Sequence[Buffer], push_constants: bytes, groups: tuple[int, int, int]
    ) -> None:
        """Runs a compute shader's `main` to its end, with the buffers at bindings 0, 1, ... of set 0."""
        with self._memory.gpu.lock:
            self._foreign.dispatch(bytes(spirv), buffers, bytes(push_constants), groups)
        self._count_calls(1)
