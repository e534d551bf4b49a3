"""Ops that change variables. They have no outputs; a plan lists them as its effects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.graph.ops.elementwise import Elementwise
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.origin import GraphError
from uzaleat.graph.shapes import Spec, show
from uzaleat.graph.tensor import Array, Layout, Node, Op, Tensor


@dataclass(frozen=True)
class AddTo(Op):
    """`variable += value`. The value's kernel may do the adding early, so nothing else may read the variable."""

    def infer(self, variable: Tensor, value: Tensor) -> list[Spec]:
        return []

    def reference(self, variable: Array, value: Array) -> tuple[()]:
        variable += value
        return ()


@dataclass(frozen=True)
class Assign(Op):
    def infer(self, variable: Tensor, value: Tensor) -> list[Spec]:
        if not isinstance(variable.node.op, Variable):
            raise GraphError(f"{variable} is a result, and only a variable or a weight can be assigned")
        if value.shape != variable.shape:
            raise GraphError(f"cannot assign shape {show(value.shape)} to shape {show(variable.shape)}")
        return []

    def reference(self, variable: Array, value: Array) -> tuple[()]:
        variable[...] = value
        return ()


@dataclass(frozen=True)
class AdamW(Op):
    """One step for one weight, which also clips and then clears its gradient. A norm that is not finite moves nothing.

    `schedule` holds the rate, the weight decay, and the two bias corrections 1 - beta ** step.
    """

    beta1: float
    beta2: float
    clip: float  # the largest norm of all gradients together
    lr: float  # a factor on the rate
    decay: bool
    eps: float = 1e-8

    reads = Layout.DENSE

    def infer(self, *inputs: Tensor) -> list[Spec]:
        return []

    def reference(
        self, weight: Array, grad: Array, mean: Array, variance: Array, schedule: Array, norm: Array
    ) -> tuple[()]:
        if np.isfinite(norm):
            rate, decay, correction1, correction2 = schedule[:4]
            grad *= min(1, self.clip / (float(norm) + 1e-6))
            mean += (1 - self.beta1) * (grad - mean)
            variance += (1 - self.beta2) * (grad * grad - variance)
            weight *= 1 - rate * self.lr * decay * self.decay
            weight -= rate * self.lr / correction1 * mean / (np.sqrt(variance / correction2) + self.eps)
        grad[...] = 0
        return ()


def assign(variables: Sequence[Tensor], values: Sequence[Tensor]) -> list[Node]:
    """Every value is copied before any is stored, since one may be a view of a variable that changes."""
    if len(variables) != len(values):
        raise GraphError(f"cannot assign {len(values)} values to {len(variables)} variables")
    copies = [Elementwise("copy")(value) for value in values]
    return [Assign().node(variable, copy) for variable, copy in zip(variables, copies, strict=True)]


def add_to(variable: Tensor, value: Tensor) -> list[Node]:
    """Adds each term of a sum apart, so that the kernel that makes a term can put it straight into the variable."""
    effects, terms = [], [value]
    opened = set()  # a sum that is used again stays whole, or sums of sums would multiply out
    while terms:
        term = terms.pop()
        is_sum = term.node.op == Elementwise("add") and all(part.shape == term.shape for part in term.node.inputs)
        if is_sum and term not in opened:
            opened.add(term)
            terms += reversed(term.node.inputs)
        else:
            effects.append(AddTo().node(variable, term))
    return effects
