"""An op from a pack, as a node of the graph has it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from uzaleat.graph.ops.recurrence import Recurrence
from uzaleat.graph.ops.reductions import sum_to
from uzaleat.graph.packs.definition import PackOp, SequenceOp
from uzaleat.graph.shapes import Shape, Spec, show
from uzaleat.graph.tensor import Array, Gradients, Layout, Node, Op, Tensor
from uzaleat.packs import Entry


@dataclass(frozen=True)
class PackCall(Op):
    """Its inputs that are not shared have the same axes before their last, and those are the rows."""

    entry: Entry
    definition: PackOp
    shared: tuple[bool, ...]  # for each input
    width: int
    native: Callable[..., Array] | None = field(default=None, kw_only=True, compare=False)  # in place of `numpy`

    reads = Layout.DENSE

    @property
    def label(self) -> str:
        return self.entry.name

    @property
    def numbers(self) -> list[float]:
        return [float(number) for number in astuple(self.definition)]

    def widths(self, shapes: Sequence[tuple[int, ...]]) -> list[int]:
        """What a kernel is told of each tensor, and then of the result."""
        inputs = zip(shapes, self.shared, strict=False)
        return [*(math.prod(shape) if shared else shape[-1] for shape, shared in inputs), self.width]

    def infer(self, *inputs: Tensor) -> list[Spec]:
        return [Spec((*inputs[self.shared.index(False)].shape[:-1], self.width))]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        where, names = "in `gradient`", self.definition.tensors()
        tensors = node.inputs[: len(names)]
        if not hasattr(self.definition, "gradient"):
            raise self.entry.fault("in training", "has no `gradient`; write one, or use `stop_gradient` on its result")
        with self.entry.blamed(where):
            grads = self.definition.gradient(grad, node.outputs[0], *tensors)
        if not isinstance(grads, list | tuple) or len(grads) != len(names):
            raise self.entry.fault(where, f"gave {grads!r:.60}, and must give a list: one for each of {names}")
        for name, x, term in zip(names, tensors, grads, strict=True):
            shapes = [x.shape, (*grad.shape[:-1], *x.shape)] if name in self.definition.shared else [x.shape]
            if term is not None and not (isinstance(term, Tensor) and term.shape in shapes and term.dtype == x.dtype):
                expected = " or ".join(map(show, shapes))
                raise self.entry.fault(where, f"gave {term!r:.60} for `{name}`, which needs float32 {expected}")
        return [None if term is None else sum_to(term, x.shape) for term, x in zip(grads, tensors, strict=True)]

    def reference(self, *arrays: Array) -> Any:
        return self._computed(arrays)

    def result(self, *arrays: Array) -> Array:
        computed = self.reference(*arrays)
        return np.asarray(computed[0] if isinstance(computed, tuple) else computed)

    def _computed(self, arrays: Sequence[Array], *state: Array) -> Array:
        model = arrays[self.shared.index(False)]
        expected = (math.prod(model.shape[:-1]), self.width)
        given = [
            x.view() if shared else x.reshape(-1, x.shape[-1]) for x, shared in zip(arrays, self.shared, strict=True)
        ]
        for x in given:
            x.flags.writeable = False  # others read this memory too
        with self.entry.blamed("in `numpy`"), np.errstate(all="ignore"):
            result = (self.native or self.definition.numpy)(*state, *given) if model.size else np.empty(expected)
        if not isinstance(result, np.ndarray) or result.shape != expected or result.dtype.kind != "f":
            got = f"{result.dtype} {show(result.shape)}" if isinstance(result, np.ndarray) else f"{result!r:.60}"
            raise self.entry.fault("in `numpy`", f"gave {got}, and must give real numbers of shape {show(expected)}")
        return result.astype(model.dtype, copy=False).reshape(*model.shape[:-1], self.width)


@dataclass(frozen=True)
class PackRecurrence(Recurrence, PackCall):
    """A call of a `SequenceOp`. Its gradient is the pack's own, so it has no third role."""

    definition: SequenceOp
    state: tuple[int, ...]
    causal: bool

    @property
    def label(self) -> str:
        return self.entry.name

    @property
    def looks_ahead(self) -> bool:
        return not self.causal

    def is_shared(self, place: int) -> bool:
        return self.shared[place]

    def state_shape(self, *tensors: Shape) -> Shape:
        return self.state

    def result_shapes(self, *tensors: Shape) -> list[Shape]:
        return [(self.width,)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [*PackCall.gradient(self, node, grad), None]

    def advance(self, state: Array, position: int, *tensors: Array) -> list[Array]:
        return [self._computed(tensors, state)]
