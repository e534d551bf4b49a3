"""A plan as command buffers, which are recorded once and submitted for every run."""

import struct
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.api import Handle
from uzaleat.backends.vulkan.devices import STORAGE_BUFFERS, DeviceInfo
from uzaleat.backends.vulkan.gpu import CommandPool, Commands
from uzaleat.backends.vulkan.kernels import KERNELS
from uzaleat.backends.vulkan.launch import FAULT, Launch, Setting
from uzaleat.backends.vulkan.memory import Memory, Region, aligned, record_copy
from uzaleat.backends.vulkan.pauses import OnHost
from uzaleat.backends.vulkan.pipelines import Layout, Pipelines, built_in
from uzaleat.backends.vulkan.placement import Placement
from uzaleat.backends.vulkan.schedule import Dispatch, Piece, Repeated, in_order, submissions
from uzaleat.backends.vulkan.timestamps import seconds_of_each
from uzaleat.graph.loops.kernels import Repeat
from uzaleat.graph.origin import GraphError
from uzaleat.graph.plan import ITEM_BYTES, Buffer, Instruction, Plan, View
from uzaleat.graph.shapes import Axis
from uzaleat.graph.tensor import Array

# As kernel.glsl has them: the storage buffers, then the arguments and the counts; and a piece's push constants.
MAX_AXES = 8
PUSH_BYTES = ITEM_BYTES * (1 + STORAGE_BUFFERS)

NO_FAULT = 2**31 - 1


class _Port(NamedTuple):
    """A value that crosses between the host and the device in every run."""

    device: Region
    host: Region
    array: Array  # the host's side


class _Recording(NamedTuple):
    budget: float
    submissions: list[Commands]
    pauses: list[OnHost | None]  # what follows each submission
    dispatches: int


def _add_launches(instruction: Instruction, setting: Setting, launches: list[Launch]) -> list[int | Repeated]:
    """Gives the numbers that they have in `launches`."""
    if isinstance(op := instruction.op, Repeat):
        return [Repeated(op.turns, [item for one in op.instructions for item in _add_launches(one, setting, launches)])]
    first = len(launches)
    try:
        launches += [replace(one, instruction=setting.number) for one in KERNELS[type(op)](op, instruction, setting)]
    except GraphError as error:
        raise GraphError(str(error), instruction.origin) from None
    return list(range(first, len(launches)))


def launches_of(plan: Plan, device: DeviceInfo, half: bool) -> tuple[list[Launch], list[int | Repeated]]:
    """The launches, and the order in which they run."""
    launches: list[Launch] = []
    numbered = enumerate(plan.instructions)
    order = [item for number, one in numbered for item in _add_launches(one, Setting(device, half, number), launches)]
    return launches, order


def _layout(pipelines: Pipelines) -> Layout:
    return pipelines.layout(STORAGE_BUFFERS, 2, PUSH_BYTES)


def pipeline_of(launch: Launch, pipelines: Pipelines, with_statistics: bool = False) -> Handle:
    if launch.on_host:
        return None
    spirv = launch.spirv or built_in(launch.build)
    return pipelines.get(spirv, _layout(pipelines), launch.specialization, launch.on_matrices, with_statistics)


class VulkanProgram:
    def __init__(
        self,
        plan: Plan,
        variables: Mapping[str, Buffer],
        scratch: Sequence[Buffer],
        memory: Memory,
        pipelines: Pipelines,
        launches: Sequence[Launch],
        order: Sequence[int | Repeated],
        count_calls: Callable[[int, int], None],
    ) -> None:
        assert len(plan.axes) <= MAX_AXES
        self.plan = plan
        self._memory, self._gpu, self._pipelines, self._count_calls = memory, memory.gpu, pipelines, count_calls
        self._layout = _layout(pipelines)
        self._placement = Placement(memory, plan, variables, scratch, launches)
        for view, values in plan.constants:
            memory.write(self._placement.region(view), values.astype(view.dtype))
        self._open_ports()
        self._dispatches = in_order(order, self._prepare(launches))
        self._recordings: dict[int, _Recording] = {}

    def _open_ports(self) -> None:
        views = [FAULT, *self.plan.inputs.values(), *self.plan.outputs]
        regions = [self._memory.take(MAX_AXES * ITEM_BYTES), *map(self._placement.region, views)]
        host, used, ports = self._memory.mapped(sum(aligned(region.size) for region in regions)), 0, []
        for view, region in zip([View(FAULT.block, (MAX_AXES,), (1,), "int32"), *views], regions, strict=True):
            part = host.part(used, region.size)
            ports.append(_Port(region, part, part.mapped().view(view.dtype).reshape(view.shape)))
            used += aligned(region.size)
        self._counts, self._fault, *rest = ports
        self._inputs = dict(zip(self.plan.inputs, rest, strict=False))
        self._outputs = rest[len(self._inputs) :]

    def _prepare(self, launches: Sequence[Launch]) -> list[Dispatch]:
        packed = [launch.packed_arguments(self.plan.axes) for launch in launches]
        packed = [data.ljust(aligned(len(data)), b"\0") for data in packed]
        self._arguments = self._memory.take(sum(map(len, packed)))
        self._memory.write(self._arguments, np.frombuffer(b"".join(packed), np.uint8))

        bindings, accesses, offsets, used = [], [], [], 0
        for launch, data in zip(launches, packed, strict=True):
            regions, slack = zip(*map(self._placement.binding, [*launch.reads, *launch.writes]), strict=True)
            uniforms = [self._arguments.part(used, len(data)), self._counts.device]
            bindings.append(dict(enumerate(regions)) | dict(enumerate(uniforms, STORAGE_BUFFERS)))
            accesses.append((regions[: len(launch.reads)], regions[len(launch.reads) :]))
            offsets.append(slack)
            used += len(data)
        pipelines = [pipeline_of(launch, self._pipelines) for launch in launches]
        self._pipelines.save()
        sets = self._layout.descriptor_sets(bindings, self)
        return list(map(Dispatch, launches, pipelines, sets, offsets, accesses))

    def _record_piece(self, commands: Handle, piece: Piece) -> None:
        if (dispatch := piece.dispatch).launch.on_host:
            return
        push = struct.pack(f"{1 + len(dispatch.offsets)}i", piece.first_group, *dispatch.offsets).ljust(
            PUSH_BYTES, b"\0"
        )
        self._layout.record(commands, dispatch.pipeline, dispatch.buffers, push, (piece.groups, 1, 1))

    def _record(self, budget: float) -> _Recording:
        runs = submissions(self._dispatches, budget, self._gpu.info.workgroups[0])
        pool = CommandPool(self._gpu)
        recorded = [Commands(self._gpu, pool) for _ in runs]
        for pieces, commands in zip(runs, recorded, strict=True):
            with commands.recording() as handle:
                if pieces is runs[0]:
                    for port in (self._counts, self._fault, *self._inputs.values()):
                        record_copy(handle, port.host, port.device)
                    self._gpu.barrier(handle)
                for before, piece in zip([*pieces[:1], *pieces], pieces, strict=False):
                    # The pieces of one launch write different elements, but to a checker they share whole bindings.
                    if piece.dispatch.wave != before.dispatch.wave or piece.first_group:
                        self._gpu.barrier(handle, shaders_only=True)
                    self._record_piece(handle, piece)
                if pieces is runs[-1]:
                    self._gpu.barrier(handle)
                    for port in (self._fault, *self._outputs):
                        record_copy(handle, port.device, port.host)
        lasts = [pieces[-1].dispatch.launch if pieces else None for pieces in runs]
        pauses = [OnHost(last, self._memory, self._placement) if last and last.on_host else None for last in lasts]
        return _Recording(budget, recorded, pauses, sum(map(len, runs)) - sum(map(bool, pauses)))

    def run(self, feeds: Mapping[str, Array], counts: Mapping[Axis, int], seconds: Array | None = None) -> list[Array]:
        with self._gpu.lock:
            self._gpu.settle()
            for name, port in self._inputs.items():
                (port.array[: len(feeds[name])] if port.array.ndim else port.array)[...] = feeds[name]
            live = [counts[axis] for axis in self.plan.axes]
            self._counts.array[: len(live)] = live
            self._fault.array[...] = NO_FAULT
            self._submit(max(live, default=0).bit_length(), counts)
            if self._fault.array != NO_FAULT:
                raise self.plan.instructions[int(self._fault.array)].index_error()
            if seconds is not None:
                self._add_times(seconds)
            outputs = zip(self.plan.outputs, self._outputs, strict=True)
            return [(port.array[: counts[view.axis]] if view.axis else port.array).copy() for view, port in outputs]

    def _submit(self, size: int, counts: Mapping[Axis, int]) -> None:
        """Runs of about one `size` share a recording, which is cut again when its submissions prove long or short."""
        if size not in self._recordings:
            self._recordings[size] = self._record(tuning.FIRST_SUBMISSION_WORK)
        recording, longest, fallbacks = self._recordings[size], 0.0, 0
        for commands, pause in zip(recording.submissions, recording.pauses, strict=True):
            began = time.perf_counter()
            commands.submit()
            longest = max(longest, time.perf_counter() - began)
            fallbacks += bool(pause and pause.run(counts))
        self._count_calls(recording.dispatches, fallbacks)
        spare = tuning.SUBMISSION_SECONDS / longest
        if spare < 1 / 2:
            budget = min(recording.budget, sum(dispatch.launch.work for dispatch in self._dispatches)) * spare
            self._recordings[size] = self._record(max(budget, tuning.MIN_SUBMISSION_WORK))
        elif spare > 2 and recording.pauses.count(None) > 1:
            self._recordings[size] = self._record(recording.budget * spare)

    def _add_times(self, seconds: Array) -> None:
        """Repeats the last run, one launch at a time, by the device's own clock. The variables move twice."""
        most_groups = self._gpu.info.workgroups[0]

        def record(commands: Handle, dispatch: Dispatch) -> None:
            for piece in submissions([dispatch], dispatch.launch.work, most_groups)[0]:
                self._record_piece(commands, piece)

        on_device = [dispatch for dispatch in self._dispatches if not dispatch.launch.on_host]
        np.add.at(seconds, [one.launch.instruction for one in on_device], seconds_of_each(self._gpu, on_device, record))
