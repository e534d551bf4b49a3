"""What a loop becomes in a plan."""

from dataclasses import dataclass, field

import numpy as np

from uzaleat.graph.fusion import FusedProgram
from uzaleat.graph.plan import Instruction
from uzaleat.graph.shapes import Spec
from uzaleat.graph.tensor import Array, Layout, Op, Tensor

MAX_LOOP_VALUES = 96


@dataclass(frozen=True)
class Repeat(Op):
    """Runs its instructions once for each turn. Its own views list all the memory that they touch."""

    turns: range
    instructions: tuple[Instruction, ...] = field(repr=False)


@dataclass(frozen=True)
class Take(Op):
    """Copies this turn's share of a dense sequence, for the innermost `Repeat`."""

    kernel = "take"


@dataclass(frozen=True)
class Put(Op):
    """Copies a dense result to this turn's share of a sequence."""

    kernel = "put"


@dataclass(frozen=True)
class MapLoop(Op):
    """A whole loop whose body is elementwise, so that each of its N elements runs by itself.

    It takes the first states and the constants as [states + constants, N], and sequences [count, turns, N]. It gives
    the last states [states, N] and outputs [outputs, turns, N]. The recipe's operands are the states, the constants and
    the sequences. Its last steps are the next states and then the outputs.
    """

    fused: FusedProgram
    states: int
    outputs: int
    reverse: bool

    reads = Layout.DENSE

    def infer(self, starts: Tensor, sequences: Tensor) -> list[Spec]:
        return [Spec((self.states, starts.shape[1])), Spec((self.outputs, *sequences.shape[1:]))]

    def reference(self, starts: Array, sequences: Array) -> tuple[Array, Array]:
        states, constants = list(starts[: self.states]), starts[self.states :]
        outputs = np.empty((self.outputs, *sequences.shape[1:]), starts.dtype)
        for turn in range(sequences.shape[1])[:: -1 if self.reverse else 1]:
            values = self.fused.values([*states, *constants, *sequences[:, turn]])
            states, outputs[:, turn] = values[-self.states - self.outputs : -self.outputs], values[-self.outputs :]
        return np.stack(states), outputs
