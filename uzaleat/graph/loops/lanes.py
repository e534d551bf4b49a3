"""Runs a recurrence over segments that lie in lanes: one after another within a lane, and the lanes side by side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from uzaleat.graph.loops.body import ROWS, Body, Slot, slot_like
from uzaleat.graph.loops.loop import Arguments, hoisted_loop, plain_loop
from uzaleat.graph.ops.creation import zeros
from uzaleat.graph.ops.elementwise import where
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.views import reshape
from uzaleat.graph.shapes import Spec, fixed_size
from uzaleat.graph.tensor import Op, Tensor

# A state this large, and this many times what a token brings and takes, is kept only once in each stretch of turns.
LARGE_STATE, LARGE_SHARE = 2048, 4


def stretch_of(turns: int) -> int:
    """Near the square root, which keeps the fewest states in all."""
    return 1 << math.ceil(math.log2(turns) / 2)


def whole_stretches(turns: int) -> int:
    return -(-turns // stretch_of(turns)) * stretch_of(turns)


@dataclass(frozen=True)
class Lanes:
    """The first three tensors are [turns * count], turn by turn."""

    count: int
    turns: int
    tokens: Tensor  # which token a lane reads in a turn
    starts: Tensor  # 1 where its state starts afresh
    live: Tensor  # 0 where it has nothing to read
    places: Tensor  # [tokens]: where each token lies among those


def _choose(flags: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(reshape(flags, (ROWS, *[1] * (len(b.shape) - 1))), a, b)


@dataclass(frozen=True)
class Scan(Op):
    """Takes the first states, the sequences and the constants of a step on ROWS. It gives the step's outputs.

    No backend sees it: it is `laid` in lanes first, once their number and length are known.
    """

    step: Body
    states: int
    sequences: int

    sequence = True

    def infer(self, *inputs: Tensor) -> list[Spec]:
        outputs = self.step.opened()[1][self.states :]
        return [Spec((inputs[self.states].shape[0], *y.shape[1:]), y.dtype) for y in outputs]

    def laid(
        self, inputs: Sequence[Tensor], lanes: Lanes, held: Sequence[Tensor] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and each lane's last states. In decoding, the lanes go on from the states that they `held`."""
        middle = self.states + self.sequences
        firsts, sequences, constants = inputs[: self.states], inputs[self.states : middle], inputs[middle:]
        slots = [Slot(spec)() for spec in self.step.slots]
        states, afresh = slots[: self.states], [slot_like(first) for first in firsts]
        start, live = (Slot(Spec((ROWS,)))() for _ in range(2))
        begun = [_choose(start, first, state) for first, state in zip(afresh, states, strict=True)]
        results = self.step.call([*begun, *slots[self.states :]])
        if held:
            results[: self.states] = [_choose(live, new, old) for new, old in zip(results, states, strict=False)]

        inside = Arguments(states, [start, live, *slots[self.states : middle]], [*afresh, *slots[middle:]])
        outside = Arguments(
            held or [zeros((lanes.count, *first.shape)) for first in firsts],
            [lanes.starts, lanes.live, *(Gather()(x, lanes.tokens) for x in sequences)],
            [*firsts, *constants],
        )
        state, token = (
            sum(fixed_size(x.shape) for x in xs) for xs in (states, [*inside.sequences, *results[self.states :]])
        )
        stretch = stretch_of(lanes.turns)
        if state >= max(LARGE_STATE, LARGE_SHARE * token) and stretch < lanes.turns and lanes.turns % stretch == 0:
            made = _in_stretches(inside, results, outside, lanes, stretch)
        else:
            made = hoisted_loop(inside, results, outside, lanes.turns)
        return [Gather()(y, lanes.places) for y in made[self.states :]], made[: self.states]


def _in_stretches(
    inside: Arguments, results: Sequence[Tensor], outside: Arguments, lanes: Lanes, stretch: int
) -> list[Tensor]:
    """A loop of short loops. The gradient runs each short one again, so only its states exist at one time."""
    middle = Arguments(
        [slot_like(state) for state in outside.states],
        [Slot(Spec((stretch * lanes.count, *x.shape[1:]), x.dtype))() for x in outside.sequences],
        [slot_like(constant) for constant in outside.constants],
    )
    return plain_loop(middle, hoisted_loop(inside, results, middle, stretch), outside, lanes.turns // stretch)
