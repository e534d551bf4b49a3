"""Normalisation along the last axis."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from uzaleat.graph.ops.leaves import require_float
from uzaleat.graph.ops.views import reshape
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, fixed_length, show
from uzaleat.graph.tensor import Array, Gradients, Node, Op, Tensor


@dataclass(frozen=True)
class Normalize(Op):
    """Gives the normalised values and the factor that scaled each row. The gradient needs these, and not `x`."""

    center: bool
    eps: float

    overwrites = (0,)
    on_last_axis = True

    def infer(self, x: Tensor) -> list[Spec]:
        require_float("a norm", x)
        fixed_length(x.shape, -1, "normalise")
        if not self.eps >= 0:
            raise GraphError(f"a norm's eps cannot be {self.eps}")
        return [Spec(x.shape), Spec(x.shape[:-1])]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [NormalizeGrad(self.center)(grad, *node.outputs)]

    def reference(self, x: Array) -> tuple[Array, Array]:
        if self.center:
            x = x - x.mean(-1, keepdims=True)
        factor = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps)
        return x * factor, factor[..., 0]


@dataclass(frozen=True)
class NormalizeGrad(Op):
    center: bool

    overwrites: ClassVar[tuple[int, ...]] = (0, 1)

    def infer(self, grad: Tensor, y: Tensor, factor: Tensor) -> list[Spec]:
        return [Spec(y.shape)]

    def reference(self, grad: Array, y: Array, factor: Array) -> Array:
        result: Array = grad - y * (grad * y).mean(-1, keepdims=True)
        if self.center:
            result -= grad.mean(-1, keepdims=True)
        result *= factor[..., None]
        return result


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@public
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Scales the last axis to a mean square of 1, then by `weight`."""
    return _affine(Normalize(False, eps)(x), weight, None)


@public
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Brings the last axis to mean 0 and variance 1, then applies `weight` and `bias`."""
    return _affine(Normalize(True, eps)(x), weight, bias)


@public
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`layer_norm` within each of `groups` equal parts of the last axis."""
    width = fixed_length(x.shape, -1, "normalise")
    if groups < 1 or width % groups:
        raise GraphError(f"group_norm: the {width} of {show(x.shape)} does not divide into {groups} groups")
    grouped = reshape(x, (*x.shape[:-1], groups, width // groups))
    return _affine(reshape(Normalize(True, eps)(grouped), x.shape), weight, bias)
