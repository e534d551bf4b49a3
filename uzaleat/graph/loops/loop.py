"""The op that repeats a body, and its gradient, which is another loop that runs the other way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from uzaleat.graph.autodiff import gradients
from uzaleat.graph.loops.body import ROWS, Body, borrowed, depending_on, nodes_between, slot_like
from uzaleat.graph.ops.creation import zeros
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.quantized import QuantizedMatmul
from uzaleat.graph.shapes import Spec, fixed_length
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor

T = TypeVar("T")


class Arguments(NamedTuple):
    """Of a loop, or of one turn of its body."""

    states: Sequence[Tensor]  # as they start
    sequences: Sequence[Tensor]  # each turn takes its share of the first axis
    constants: Sequence[Tensor]  # the same in every turn

    @property
    def flat(self) -> list[Tensor]:
        return [*self.states, *self.sequences, *self.constants]


@dataclass(frozen=True)
class Loop(Op):
    """The body's results are the next states, then outputs. The loop gives the last states, then each output of all
    turns, joined along the first axis. For a gradient, the first outputs must be the states that each turn began with.
    """

    body: Body
    turns: int
    states: int
    sequences: int
    reverse: bool = False

    reads = Layout.DENSE

    def parts(self, values: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        middle = self.states + self.sequences
        return values[: self.states], values[self.states : middle], values[middle:]

    def order(self) -> range:
        return range(self.turns)[:: -1 if self.reverse else 1]

    def infer(self, *inputs: Tensor) -> list[Spec]:
        _, results = self.body.opened(inputs[0].shape[0] if inputs[0].shape else 1)
        joined = [
            Spec((self.turns * fixed_length(y.shape, 0, "join"), *y.shape[1:]), y.dtype) for y in results[self.states :]
        ]
        return [Spec(y.shape) for y in results[: self.states]] + joined

    def reference(self, *arrays: Array) -> tuple[Array, ...]:
        states, sequences, constants = self.parts(arrays)
        shares, outputs = [np.split(x, self.turns) for x in sequences], {}
        for turn in self.order():
            results = self.body.reference([*states, *(x[turn] for x in shares), *constants], len(arrays[0]))
            states, outputs[turn] = results[: self.states], results[self.states :]
        return *states, *map(np.concatenate, zip(*(outputs[turn] for turn in range(self.turns)), strict=True))

    def gradients(self, node: Node, grads: Gradients) -> Gradients:
        slots, results = self.body.opened()
        nexts, outputs = results[: self.states], results[self.states :]
        carried = [slot_like(y) for y in nexts]  # the gradients of the next states
        reached = [
            (y, slot_like(y), grad) for y, grad in zip(outputs, grads[self.states :], strict=True) if grad is not None
        ]
        seeds: dict[Tensor, Tensor] = {}
        for y, seed in [*zip(nexts, carried, strict=True), *((y, seed) for y, seed, _ in reached)]:
            seeds[y] = seeds[y] + seed if y in seeds else seed
        found = gradients(seeds, slots)
        wanted = [index for index, grad in enumerate(found) if grad is not None or index < self.states]
        backward = [zeros(slots[index].shape) if (grad := found[index]) is None else grad for index in wanted]

        # What the forward loop gave out is read again, not computed again.
        by_rows = ROWS in self.body.slots[0].shape
        saved = len(outputs) if by_rows else self.states
        _, sequences, constants = self.parts(slots)
        inside = Arguments(carried, [*sequences, *outputs[:saved], *(seed for _, seed, _ in reached)], constants)
        _, sequences, constants = self.parts(node.inputs)
        outside = Arguments(
            [
                zeros(y.shape) if grad is None else grad
                for y, grad in zip(node.outputs, grads[: self.states], strict=False)
            ],
            [*sequences, *node.outputs[self.states :][:saved], *(grad for _, _, grad in reached)],
            constants,
        )
        if by_rows:
            made = hoisted_loop(inside, backward, outside, self.turns, not self.reverse)
        else:
            sums = sum(index >= self.states + self.sequences for index in wanted)
            made = _summing_loop(inside, backward, sums, outside, self.turns, not self.reverse)
        by_input = dict(zip(wanted, made, strict=True))
        return [by_input.get(index) for index in range(len(slots))]


def _loop(inside: Arguments, results: Sequence[Tensor], outside: Arguments, turns: int, reverse: bool) -> list[Tensor]:
    op = Loop(Body.between(inside.flat, results), turns, len(inside.states), len(inside.sequences), reverse)
    return list(op.node(*outside.flat).outputs)


def plain_loop(inside: Arguments, results: Sequence[Tensor], outside: Arguments, turns: int) -> list[Tensor]:
    """The last states, then the outputs. Its gradient keeps only each turn's states, and runs the turn again."""
    count = len(inside.states)
    made = _loop(inside, [*results[:count], *inside.states, *results[count:]], outside, turns, False)
    return made[:count] + made[2 * count :]


def _summing_loop(
    inside: Arguments, results: Sequence[Tensor], sums: int, outside: Arguments, turns: int, reverse: bool
) -> list[Tensor]:
    """The last `sums` results are added up over the turns, as further states."""
    count, cut = len(inside.states), len(results) - sums
    totals = [slot_like(term) for term in results[cut:]]
    added = [total + term for total, term in zip(totals, results[cut:], strict=True)]
    made = _loop(
        inside._replace(states=[*inside.states, *totals]),
        [*results[:count], *added, *results[count:cut]],
        outside._replace(states=[*outside.states, *(zeros(total.shape) for total in totals)]),
        turns,
        reverse,
    )
    return made[:count] + made[count + sums :] + made[count : count + sums]


def hoisted_loop(
    inside: Arguments, results: Sequence[Tensor], outside: Arguments, turns: int, reverse: bool = False
) -> list[Tensor]:
    """The last states, then the outputs, of a body on ROWS. An output that sums over its rows sums over all turns.

    Only the way from one state to the next stays in the loop. What needs no state is done before it, and what no
    state needs is done after it, each for the rows of all turns at once.
    """
    states, nexts, outputs = inside.states, results[: len(inside.states)], results[len(inside.states) :]
    given, arguments = inside.flat[len(states) :], outside.flat[len(states) :]
    all_rows = turns * fixed_length(outside.states[0].shape, 0, "repeat")

    cycle = depending_on(states, nodes_between(inside.flat, nexts))
    early = sorted(borrowed(states, cycle, nexts), key=lambda x: not x.axis)
    ready = Body.between(given, early).call(arguments, all_rows)

    in_cycle = dict.fromkeys(y for node in cycle for y in node.outputs)
    later = nodes_between([*inside.flat, *in_cycle], outputs)
    needed = {*outputs, *(x for node in later for x in node.inputs)}
    kept = [*states, *(y for y in in_cycle if y in needed or isinstance(y.node.op, Matmul | QuantizedMatmul))]

    count = sum(bool(x.axis) for x in early)
    made = _loop(
        Arguments(states, early[:count], early[count:]),
        [*nexts, *kept],
        Arguments(outside.states, ready[:count], ready[count:]),
        turns,
        reverse,
    )
    finish = Body.between([*given, *early, *kept], outputs)
    return made[: len(states)] + finish.call([*arguments, *ready, *made[len(states) :]], all_rows)
