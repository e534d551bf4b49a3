"""Trades time for memory: the backward pass computes activations again, so that the forward pass need not keep them.

The forward pass is cut into stretches, where little crosses from one to the next. What crosses is kept, and so is the
last stretch. The same kernels run on the same values, so no bit of the result changes.
"""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence

from uzaleat.graph.ops.views import is_view
from uzaleat.graph.shapes import Axis
from uzaleat.graph.tensor import Node, Tensor, nodes_behind

STRETCH_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # that are tried


def _memory_of(x: Tensor) -> Tensor:
    while is_view(x.node):
        (x,) = x.node.inputs
    return x


class _Forward:
    """The kernels of a forward pass, numbered in running order. A cut at i lies just before kernel i."""

    def __init__(self, nodes: Sequence[Node], backward: Sequence[Node], capacities: Mapping[Axis, int]) -> None:
        kernels = [node for node in nodes if node.inputs and not is_view(node)]
        made = {y: index for index, node in enumerate(kernels) for y in node.outputs}
        last_read = {_memory_of(x): index for index, node in enumerate(kernels) for x in node.inputs}
        self._lives = {y: (index, last_read.get(y, index)) for y, index in made.items()}
        self._sizes = {y: math.prod(capacities[n] if isinstance(n, Axis) else n for n in y.shape) for y in made}

        saved, changes = [0] * (len(kernels) + 1), [0] * (len(kernels) + 1)
        for y in {_memory_of(x) for node in backward for x in node.inputs} & made.keys():
            saved[made[y] + 1] += self._sizes[y]
        for y, (first, last) in self._lives.items():
            changes[first + 1] += self._sizes[y]
            changes[last + 1] -= self._sizes[y]
        self._saved_before = list(itertools.accumulate(saved))  # for the backward pass
        self._crossing = list(itertools.accumulate(changes))

    def _cuts(self, stretches: int) -> list[int]:
        """Each is the narrowest within half a stretch of where it is due."""
        saved, cuts = self._saved_before, set()
        for number in range(1, stretches):
            low, high = (bisect.bisect(saved, saved[-1] * (number + side) / stretches) for side in (-0.5, 0.5))
            due = saved[-1] * number / stretches
            cuts.add(min(range(low, high), key=lambda i: (self._crossing[i], abs(saved[i] - due)), default=0))
        return sorted(cuts - {0})

    def _crossing_any(self, cuts: Sequence[int]) -> set[Tensor]:
        lives = self._lives.items()
        return {y for y, (first, last) in lives if bisect.bisect(cuts, first) < bisect.bisect(cuts, last)}

    def _peak(self, cuts: Sequence[int]) -> int:
        ends = [self._saved_before[cut] for cut in (0, *cuts, -1)]
        longest = max(end - start for start, end in itertools.pairwise(ends))
        return longest + sum(self._sizes[y] for y in self._crossing_any(cuts))

    def dropped(self) -> set[Tensor]:
        cuts = min(map(self._cuts, STRETCH_COUNTS), key=self._peak)
        early = {y for y, (first, _) in self._lives.items() if cuts and first < cuts[-1]}
        return early - self._crossing_any(cuts)


def recompute(
    outputs: Sequence[Tensor], effects: Sequence[Node], capacities: Mapping[Axis, int], chunked: Axis | None
) -> list[Node]:
    """New effects. The forward pass is what `outputs` need; its `chunked` axis never exists whole, and stays as is."""
    forward = nodes_behind(y.node for y in outputs)
    backward = sorted({*nodes_behind(effects)} - {*forward}, key=lambda node: node.serial)
    whole = [node for node in forward if not chunked or node.outputs[0].axis != chunked]
    dropped = _Forward(whole, backward, capacities).dropped()
    for node in forward:  # what the chunks read is needed to the end of their loop
        if chunked and node.outputs[0].axis == chunked:
            dropped -= {_memory_of(x) for x in node.inputs}

    new: dict[Tensor, Tensor] = {}

    def is_missing(x: Tensor) -> bool:
        return x not in new and _memory_of(x) in dropped

    def again(node: Node) -> Node:
        return node.again([new.get(x, x) for x in node.inputs])

    def restore(wanted: Sequence[Tensor]) -> None:
        needed, pending = set(), list(wanted)
        while pending:
            if is_missing(x := pending.pop()) and x.node not in needed:
                needed.add(x.node)
                pending += x.node.inputs
        for node in sorted(needed, key=lambda node: node.serial):
            new.update((old, y) for old, y in zip(node.outputs, again(node).outputs, strict=True) if is_missing(old))

    made = {}
    for node in backward:
        restore(node.inputs)
        made[node] = again(node)
        new.update(zip(node.outputs, made[node].outputs, strict=True))
    return [made[node] for node in effects]
