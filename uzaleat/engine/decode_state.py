"""What a decoder keeps of its slots' texts: recurrent states of one size, and KV caches that grow with the text.

A cache is [places, heads, D], and each slot has a ring of those places. A ring doubles when its text needs that, up to
the context, or for a window up to what that sees. Only then does the text go round it, so growing moves no position.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from uzaleat.engine.device import Device
from uzaleat.errors import TextTooLongError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Input, Variable
from uzaleat.graph.plan import ITEM_BYTES, Plan, View
from uzaleat.graph.shapes import Shape, fixed_dims
from uzaleat.graph.tensor import Array

FIRST_BYTES = 2**28  # that the caches may take before there is a text: growing has its cost too
MIN_ROOM = 128  # tokens of a slot; where memory is short, rooms grow by so many
SPARE_SHARE = 0.5  # of the free memory, the most that goes to room which no text needs yet

_STATES = itertools.count()  # so that two decoders of one model share no variable


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass
class _Rings:
    """The caches whose rings are alike."""

    most: int  # places of a slot
    caches: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the shape of a place, by the variable's name

    @property
    def input_name(self) -> str:
        return f"bounds.{self.most}"

    def bounds(self, rooms: Sequence[int]) -> list[int]:
        return [0, *itertools.accumulate(min(room, self.most) for room in rooms)]


class State:
    """The `DecodeState` of all a decoder's plans. A run takes at most `longest` tokens of one slot."""

    def __init__(self, device: Device, slots: int, context: int, longest: int) -> None:
        self._device, self._slots, self._context, self._longest = device, slots, context, longest
        self._prefix = f"state.{next(_STATES)}"
        self._rings: dict[int, _Rings] = {}
        self.rooms = [0] * slots  # the tokens that each slot can hold
        self.feeds: dict[str, Array] = {}
        self._kept: set[str] = set()  # the variables of its recurrent states

    @property
    def is_recurrent(self) -> bool:
        return bool(self._kept)

    def for_another_plan(self) -> "State":
        """Variables are named in order, so that the plans share them."""
        self._names = (f"{self._prefix}.{number}" for number in itertools.count())
        self._cached: dict[tuple[Tensor, Tensor, int], list[Tensor]] = {}
        return self

    def cache(self, keys: Tensor, values: Tensor, window: int) -> Sequence[Tensor]:
        """Layers that share their keys and values share a cache. It has one place until its plan is `fitted`."""
        most = min(self._context, (window or self._context) - 1 + self._longest)
        if (keys, values, most) not in self._cached:
            rings = self._rings.setdefault(most, _Rings(most))
            shapes = {next(self._names): fixed_dims(x.shape[1:]) for x in (keys, values)}
            rings.caches |= shapes
            bounds = Input(rings.input_name, (self._slots + 1,), "int32")()
            self._cached[keys, values, most] = [bounds, *(Variable(name, (1, *x))() for name, x in shapes.items())]
        return self._cached[keys, values, most]

    def kept(self, shape: Shape) -> Tensor:
        self._kept.add(name := next(self._names))
        return Variable(name, (self._slots, *shape))()

    @property
    def fewest_places(self) -> float:
        """That a text can have in any cache before it goes round."""
        return min(self._rings, default=math.inf)

    def _shapes(self, rooms: Sequence[int]) -> dict[str, tuple[int, ...]]:
        places = {most: rings.bounds(rooms)[-1] for most, rings in self._rings.items()}
        return {name: (places[most], *x) for most, rings in self._rings.items() for name, x in rings.caches.items()}

    def _sizes(self, rooms: Sequence[int]) -> list[int]:
        return [ITEM_BYTES * math.prod(shape) for shape in self._shapes(rooms).values()]

    def cache_bytes(self, rooms: Sequence[int]) -> int:
        return sum(self._sizes(rooms))

    def fitted(self, plan: Plan) -> Plan:
        """The plan, on caches of the size that they have now."""
        views: dict[str | None, View] = {}
        for name, shape in self._shapes(self.rooms).items():
            if view := plan.variables.get(name):
                views[name] = replace(view, block=replace(view.block, size=math.prod(shape)), shape=shape)
        instructions = [
            replace(one, inputs=inputs) if inputs != one.inputs else one
            for one in plan.instructions
            for inputs in [tuple(views.get(x.block.variable, x) for x in one.inputs)]
        ]
        variables = {name: views.get(name, view) for name, view in plan.variables.items()}
        return replace(plan, instructions=instructions, variables=variables)

    def _enough(self, room: int) -> int:
        """A room that fills every ring serves for any text."""
        return self._context if room >= max(self._rings, default=0) else room

    def first_rooms(self) -> list[int]:
        room, most = MIN_ROOM, min(FIRST_BYTES, self._device.backend.limits.binding_bytes)
        most = min(most, int(SPARE_SHARE * self._device.spare_bytes()))
        while room < self._context and self.cache_bytes([2 * room] * self._slots) <= most:
            room *= 2
        return [self._enough(room)] * self._slots

    def rooms_for(self, lengths: Sequence[int], read: Sequence[int]) -> list[int]:
        """For texts so long, of which it has `read` so much. Where memory is short, rooms hardly exceed the texts."""
        tight = [self._enough(MIN_ROOM * max(1, math.ceil(length / MIN_ROOM))) for length in lengths]
        doubled = [max(room, self._enough(power_of_two(n))) for room, n in zip(self.rooms, tight, strict=True)]
        limits, held = self._device.backend.limits, self.cache_bytes(self.rooms)
        spare = self._device.spare_bytes(unwritten=held - self.cache_bytes(read))
        for rooms, share in (doubled, SPARE_SHARE), (tight, 1):
            sizes = self._sizes(rooms) or [0]
            is_bound = max(sizes) <= min(limits.binding_bytes, limits.arena_bytes)
            # One cache at a time is there twice.
            if is_bound and sum(sizes) - held + max(sizes) <= share * spare:
                return rooms
        if is_bound:
            lack = f"takes {sum(sizes) + max(sizes) >> 20:,} MiB, and {held + spare >> 20:,} MiB are free for it"
        else:
            lack = f"takes {max(sizes) >> 20:,} MiB in one tensor, which is more than this GPU can bind"
        raise TextTooLongError(
            f"the KV cache for {sum(lengths):,} tokens {lack}; use a shorter text, or give a shorter --context"
        )

    def move(self, rooms: list[int], held: Sequence[int]) -> None:
        """To those rooms, in which each slot keeps its first `held` tokens. Plans must then be `fitted` again."""
        for rings in self._rings.values():
            before, after = rings.bounds(self.rooms), rings.bounds(rooms)
            moves = [(before[slot], after[slot], min(n, rings.most)) for slot, n in enumerate(held) if n]
            for name, shape in rings.caches.items():
                if before != after and self._device.holds(name):
                    self._device.resize(name, (after[-1], *shape), moves)
            self.feeds[rings.input_name] = np.array(after, np.int32)
        self.rooms = rooms

    def drop_caches(self) -> None:
        self.rooms = [0] * self._slots
        for name in self._shapes(self.rooms):
            self._device.forget(name)

    def drop(self) -> None:
        self.drop_caches()
        for name in self._kept:
            self._device.forget(name)
