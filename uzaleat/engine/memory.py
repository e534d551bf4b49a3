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


class Footprint(NamedTuple):
    bytes: int  # on the device
    instructions: int  # in all its plans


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
        self.avoid_fp16 = backend.avoid_fp16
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
    _ = twin.weights(), twin.optimizer_state(), twin.updater, decodes and not twin.trace.masked and twin.decoder
    twin.validator()
    return Footprint(twin.device.bytes + tally.plan_bytes, tally.instructions)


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


def leanest(context: int, adapts: bool = False) -> MemoryConfig:
    return MemoryConfig(context, recomputes=True, optimizer_bits=8, frozen_bits=8 if adapts else 32)


def _levels(first: MemoryConfig, adapts: bool) -> Iterator[MemoryConfig]:
    """Fewer bits cost no time, so each is tried without recomputing before it is tried with it."""
    frozen = [bits for bits in (32, 16, 8) if bits <= first.frozen_bits] if adapts else [first.frozen_bits]
    for bits, optimizer_bits in dict.fromkeys([*((bits, first.optimizer_bits) for bits in frozen), (frozen[-1], 8)]):
        for recomputes in dict.fromkeys([first.recomputes, True]):
            yield replace(first, recomputes=recomputes, optimizer_bits=optimizer_bits, frozen_bits=bits)


def first_fitting(
    first: MemoryConfig, rows: int, context: int, fits: Callable[[MemoryConfig], bool], adapts: bool = False
) -> MemoryConfig | None:
    """`first` if it fits. Else it splits a batch of `rows`, then recomputes, then holds the optimiser in 8 bits.

    If it `adapts` frozen weights, those go to 16 and then 8 bits before the optimiser does.
    """
    if fits(first):
        return first
    even_splits = {math.ceil(rows / parts) * context for parts in range(1, rows + 1)}
    sizes = sorted({size for size in even_splits if size < first.micro_batch} | {first.micro_batch})
    for level in _levels(first, adapts):
        choices = [replace(level, micro_batch=size) for size in sizes]
        if fits(choices[0]):
            return choices[bisect.bisect(choices, False, lo=1, key=lambda choice: not fits(choice)) - 1]
    return None
