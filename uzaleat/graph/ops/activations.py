"""Activations that are made of primitives."""

from uzaleat.graph.ops.elementwise import (
    abs_,
    exp,
    log,
    maximum,
    minimum,
    normal_cdf,
    sigmoid,
    sqrt,
    stop_gradient,
    where,
)
from uzaleat.graph.ops.leaves import Operand, as_tensor
from uzaleat.graph.ops.reductions import max_, sum_
from uzaleat.graph.public import public
from uzaleat.graph.tensor import Tensor


@public
def relu(x: Operand) -> Tensor:
    """`maximum(x, 0)`."""
    return maximum(x, 0)


@public
def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    return x * sigmoid(x)


@public
def gelu_exact(x: Operand) -> Tensor:
    """`x * normal_cdf(x)`: GELU in the erf form that BERT uses."""
    return x * normal_cdf(x)


@public
def softplus(x: Operand) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    x = as_tensor(x)
    # Unlike relu, this has a slope of one half at zero, where a weight that starts at zero needs it.
    return where(x < 0, 0, x) * 0.5 + relu(x) * 0.5 + log(1 + exp(-abs_(x)))


@public
def rsqrt(x: Operand) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@public
def clamp(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`x`, held between `low` and `high`. Either can be left out."""
    x = as_tensor(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _below_peak(x: Tensor, axis: int) -> Tensor:
    return x - stop_gradient(max_(x, axis, keepdims=True))


@public
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Probabilities along an axis."""
    weights = exp(_below_peak(x, axis))
    return weights / sum_(weights, axis, keepdims=True)


@public
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Log-probabilities along an axis."""
    shifted = _below_peak(x, axis)
    return shifted - log(sum_(exp(shifted), axis, keepdims=True))
