"""The ways in which training can save memory, and exactly how much it then takes."""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from uzaleat.engine.device import Device
from uzaleat.engine.engine import Engine, MemoryConfig
from uzaleat.graph import Axis
from uzaleat.graph.plan import Backend, Buffer, Plan, held_dtype
from uzaleat.graph.shapes import DType
from uzaleat.graph.tensor import Array

EVERYTHING = 2**53  # bytes


class Footprint(NamedTuple):
    bytes: int  # on the device
    instructions: int = 0  # in all its plans
    streamed: int = 0  # bytes of weights that stay on the disk
    staging: int = 0  # bytes of the host's, through which those pass to a GPU


@dataclass
class _Nothing:
    """Stands for a buffer, or for a loaded plan."""

    shape: tuple[int, ...] = ()
    dtype: DType = "float32"

    def _refuse(self, *arguments: object) -> Array:
        raise AssertionError("a tally holds no values")

    read = read_part = _refuse

    def write(self, values: Array) -> None:
        self._refuse()

    def write_part(self, start: int, values: Array) -> None:
        self._refuse()

    def run(self, feeds: Mapping[str, Array], counts: Mapping[Axis, int]) -> list[Array]:
        return [self._refuse()]


class _Tally:
    """A backend that plans as another does, and only counts what that would allocate."""

    gpu_calls = cpu_fallbacks = 0

    def __init__(self, backend: Backend) -> None:
        self.name, self.precision, self.extra_bytes = backend.name, backend.precision, backend.extra_bytes
        self.avoid_fp16, self.prefer_int8 = backend.avoid_fp16, backend.prefer_int8
        self.limits = replace(backend.limits, memory_bytes=2**62, shares_memory=False)
        self.plan_bytes = self.instructions = 0

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> _Nothing:
        return _Nothing(shape, dtype)

    def hold(self, values: Array) -> _Nothing:
        return _Nothing(values.shape, held_dtype(values))

    def load(self, plan: Plan, variables: Mapping[str, Buffer], scratch: Sequence[Buffer] = ()) -> _Nothing:
        self.plan_bytes += sum(plan.arenas[: plan.own_arenas]) + self.extra_bytes(plan)
        self.instructions += len(plan.instructions)
        return _Nothing()


def footprint(engine: Engine, config: MemoryConfig, decodes: bool) -> Footprint:
    """Of training and scoring, and with `decodes`, of decoding too. The plans are made, and nothing is allocated."""
    tally = _Tally(engine.device.backend)
    twin = engine.twin(Device(tally))
    twin.memory_config = config
    decodes = decodes and not twin.trace.masked and twin.loss.output == "logits"
    _ = twin.weights(), twin.optimizer_state(), twin.updater, decodes and twin.decoder
    twin.validator()
    stream = twin.device.stream
    return Footprint(twin.device.bytes + tally.plan_bytes, tally.instructions, stream.bytes, stream.staging_bytes)


def state_bytes(engine: Engine, config: MemoryConfig) -> int:
    """Of the weights, and the optimiser's state for them: a part of the footprint that needs no planning."""
    twin = engine.twin(Device(_Tally(engine.device.backend)))
    twin.memory_config = config
    _ = twin.weights(), twin.optimizer_state()
    return twin.device.bytes


def slot_bytes(engine: Engine, length: int) -> int:
    """Of a decoder with one slot, once it has read so many tokens. Further slots share some of that."""
    twin = engine.twin(Device(_Tally(engine.device.backend)))
    twin.weights()
    weights = twin.device.bytes
    further = twin.decoder.further_bytes(length)
    return twin.device.bytes + further - weights - twin.device.precomputed_bytes


def _levels(first: MemoryConfig, adapts: bool, rounds: bool) -> Iterator[MemoryConfig]:
    """Fewer bits cost no time, and streaming little, so each is tried first without recomputing."""
    frozen = [first.frozen_bits, *(bits for bits in (16, 8) if rounds and bits < first.frozen_bits)]
    ways = [replace(first, frozen_bits=bits) for bits in frozen]
    ways.append(replace(ways[-1], optimizer_bits=8))
    if rounds:
        ways += [replace(first, frozen_bits=4), replace(first, frozen_bits=4, optimizer_bits=8)]
    if adapts:
        ways += [replace(way, small_chunks=True, window_bytes=0, streamed_bytes=EVERYTHING) for way in ways[-2:]]
    for way in ways:
        yield from (way, replace(way, recomputes=True), replace(way, recomputes=True, small_chunks=True))


def leanest(first: MemoryConfig, context: int, adapts: bool = False, rounds: bool = False) -> MemoryConfig:
    *_, last = _levels(first, adapts, rounds)
    return replace(last, micro_batch=context)


def first_fitting(
    first: MemoryConfig,
    rows: int,
    context: int,
    fits: Callable[[MemoryConfig], bool],
    adapts: bool = False,
    rounds: bool = False,
) -> MemoryConfig | None:
    """`first` if it fits. Else it splits a batch of `rows`, then recomputes, then holds the optimiser in 8 bits.

    If it `rounds` frozen weights, those go to 16 and 8 bits before the optimiser does, and to 4 after it. If it
    `adapts` any, the last resort is to stream them.
    """
    if fits(first):
        return first
    even_splits = {math.ceil(rows / parts) * context for parts in range(1, rows + 1)}
    sizes = sorted({size for size in even_splits if size < first.micro_batch} | {first.micro_batch})
    for level in dict.fromkeys(_levels(first, adapts, rounds)):
        choices = [replace(level, micro_batch=size) for size in sizes]
        if fits(choices[0]):
            return choices[bisect.bisect(choices, False, lo=1, key=lambda choice: not fits(choice)) - 1]
    return None
