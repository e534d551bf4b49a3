"""An op from a pack, as a node of the graph has it."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from uzaleat.graph.ops.reductions import sum_to
from uzaleat.graph.packs.definition import PackOp
from uzaleat.graph.shapes import Spec, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor
from uzaleat.packs import Entry


@dataclass(frozen=True)
class PackCall(Op):
    """Its inputs that are not shared have the same axes before their last, and those are the rows."""

    entry: Entry
    definition: PackOp
    shared: tuple[bool, ...]  # for each input
    width: int

    reads = Layout.DENSE

    @property
    def label(self) -> str:
        return self.entry.name

    @property
    def numbers(self) -> list[float]:
        return [float(number) for number in astuple(self.definition)]

    def widths(self, shapes: Sequence[tuple[int, ...]]) -> list[int]:
        """What a kernel is told of each input, and then of the result."""
        inputs = zip(shapes, self.shared, strict=True)
        return [*(math.prod(shape) if shared else shape[-1] for shape, shared in inputs), self.width]

    def infer(self, *inputs: Tensor) -> list[Spec]:
        return [Spec((*inputs[self.shared.index(False)].shape[:-1], self.width))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        where, names = "in `gradient`", self.definition.tensors()
        if not hasattr(self.definition, "gradient"):
            raise self.entry.fault("in training", "has no `gradient`; write one, or use `stop_gradient` on its result")
        with self.entry.blamed(where):
            grads = self.definition.gradient(grad, node.outputs[0], *node.inputs)
        if not isinstance(grads, list | tuple) or len(grads) != len(names):
            raise self.entry.fault(where, f"gave {grads!r:.60}, and must give a list: one for each of {names}")
        for name, x, term in zip(names, node.inputs, grads, strict=True):
            shapes = [x.shape, (*grad.shape[:-1], *x.shape)] if name in self.definition.shared else [x.shape]
            if term is not None and not (isinstance(term, Tensor) and term.shape in shapes and term.dtype == x.dtype):
                expected = " or ".join(map(show, shapes))
                raise self.entry.fault(where, f"gave {term!r:.60} for `{name}`, which needs float32 {expected}")
        return [None if term is None else sum_to(term, x.shape) for term, x in zip(grads, node.inputs, strict=True)]

    def reference(self, *arrays: Array) -> Array:
        model = arrays[self.shared.index(False)]
        expected = (math.prod(model.shape[:-1]), self.width)
        given = [
            x.view() if shared else x.reshape(-1, x.shape[-1]) for x, shared in zip(arrays, self.shared, strict=True)
        ]
        for x in given:
            x.flags.writeable = False  # others read this memory too
        with self.entry.blamed("in `numpy`"), np.errstate(all="ignore"):
            result = self.definition.numpy(*given) if model.size else np.empty(expected)
        if not isinstance(result, np.ndarray) or result.shape != expected or result.dtype.kind != "f":
            got = f"{result.dtype} {show(result.shape)}" if isinstance(result, np.ndarray) else f"{result!r:.60}"
            raise self.entry.fault("in `numpy`", f"gave {got}, and must give real numbers of shape {show(expected)}")
        return result.astype(model.dtype, copy=False).reshape(*model.shape[:-1], self.width)
