"""Reverse-mode gradients, as more graph."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from uzaleat.graph.ops.creation import zeros
from uzaleat.graph.ops.views import Concat, Slice
from uzaleat.graph.origin import traced_at
from uzaleat.graph.tensor import Tensor, nodes_behind


def _assemble(x: Tensor, pieces: Mapping[Slice, Tensor]) -> list[Tensor]:
    """Gradients of slices of `x`, as terms of its shape. Slices that do not overlap share a term."""
    rows: list[list[Slice]] = []
    for cut in sorted(pieces, key=lambda cut: (cut.axis, cut.start)):
        row = next((row for row in rows if row[-1].axis == cut.axis and row[-1].stop <= cut.start), None)
        if row is None:
            rows.append([cut])
        else:
            row.append(cut)

    def joined(row: list[Slice]) -> Tensor:
        axis, parts, reached = row[0].axis, [], 0
        length = x.shape[axis]
        assert isinstance(length, int)
        for cut in [*row, Slice(axis, length, length)]:
            if cut.start > reached:
                parts.append(zeros((*x.shape[:axis], cut.start - reached, *x.shape[axis + 1 :])))
            if cut in pieces:
                parts.append(pieces[cut])
            reached = cut.stop
        return Concat(axis)(*parts)

    return [joined(row) for row in rows]


def gradients(seeds: Mapping[Tensor, Tensor], wrt: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of each tensor in `wrt`, or None where none reaches it. `seeds` has those of the results."""
    nodes = nodes_behind(tensor.node for tensor in seeds)
    depends = set(wrt)
    for node in nodes:
        if depends.intersection(node.inputs):
            depends.update(y for y in node.outputs if y.dtype == "float32")

    totals = dict(seeds)
    pieces: defaultdict[Tensor, dict[Slice, Tensor]] = defaultdict(dict)

    def add(x: Tensor, term: Tensor) -> None:
        totals[x] = totals[x] + term if x in totals else term

    for node in reversed(nodes):
        with traced_at(node.origin):
            for y in node.outputs:
                for term in _assemble(y, pieces.pop(y, {})):
                    add(y, term)
            grads = [totals.get(y) if y in depends else None for y in node.outputs]
            if all(grad is None for grad in grads) or not depends.intersection(node.inputs):
                continue
            if isinstance(node.op, Slice):
                cuts, total = pieces[node.inputs[0]], totals[node.outputs[0]]
                cuts[node.op] = cuts[node.op] + total if node.op in cuts else total
                continue
            for x, grad in zip(node.inputs, node.op.gradients(node, grads), strict=True):
                if grad is not None and x in depends:
                    add(x, grad)
    return [totals.get(x) for x in wrt]
