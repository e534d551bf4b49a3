"""Elementwise primitives. Chains of them fuse into one pass over memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from uzaleat.graph.ops.leaves import Number, Operand, as_tensor
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, broadcast_shapes
from uzaleat.graph.tensor import Array, Gradients, Node, Op, Tensor

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBE = 0.044715


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu(x: Array) -> Any:
    return x * _sigmoid(2 * _GELU_SCALE * (x + _GELU_CUBE * x * x * x))


def _gelu_slope(x: Array) -> Any:
    squared = np.minimum(x * x, 1e4)  # the gate is 0 or 1 long before, and 0 times infinity is no number
    gate = _sigmoid(2 * _GELU_SCALE * x * (1 + _GELU_CUBE * squared))
    return gate + x * gate * (1 - gate) * 2 * _GELU_SCALE * (1 + 3 * _GELU_CUBE * squared)


def _normal_cdf(x: Array) -> Any:
    return np.vectorize(math.erfc, otypes=[float])(x.astype(float) / -math.sqrt(2)) / 2


class Formula(NamedTuple):
    compute: Callable[..., Any]
    # From the upstream gradient g, the result y and the operands. None: no gradient flows through.
    gradients: Callable[..., Gradients] | None


FORMULAS = {
    "copy": Formula(lambda a: a, lambda g, y, a: [g]),
    "add": Formula(np.add, lambda g, y, a, b: [g, g]),
    "subtract": Formula(np.subtract, lambda g, y, a, b: [g, -g]),
    "multiply": Formula(np.multiply, lambda g, y, a, b: [g * b, g * a]),
    "divide": Formula(np.divide, lambda g, y, a, b: [g / b, -(g / b) * y]),
    "maximum": Formula(np.maximum, lambda g, y, a, b: [where(a > b, g, 0), where(a > b, 0, g)]),
    "minimum": Formula(np.minimum, lambda g, y, a, b: [where(a < b, g, 0), where(a < b, 0, g)]),
    "less": Formula(np.less, None),
    "less_equal": Formula(np.less_equal, None),
    "equal": Formula(np.equal, None),
    "where": Formula(np.where, lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)]),
    "square": Formula(np.square, lambda g, y, a: [g * (a + a)]),
    "sqrt": Formula(np.sqrt, lambda g, y, a: [g * 0.5 / y]),
    "exp": Formula(np.exp, lambda g, y, a: [g * y]),
    "log": Formula(np.log, lambda g, y, a: [g / a]),
    "sin": Formula(np.sin, lambda g, y, a: [g * elementwise("cos", a)]),
    "cos": Formula(np.cos, lambda g, y, a: [-g * elementwise("sin", a)]),
    "tanh": Formula(np.tanh, lambda g, y, a: [g * (1 - y * y)]),
    "sigmoid": Formula(_sigmoid, lambda g, y, a: [g * y * (1 - y)]),
    "gelu": Formula(_gelu, lambda g, y, a: [g * elementwise("gelu_slope", a)]),
    "gelu_slope": Formula(_gelu_slope, None),
    "normal_cdf": Formula(_normal_cdf, lambda g, y, a: [g * elementwise("exp", a * a * -0.5) * math.tau**-0.5]),
    "abs": Formula(np.abs, lambda g, y, a: [g * ((a > 0) - (a < 0))]),
    "floor": Formula(np.floor, None),
    "trunc": Formula(np.trunc, None),
    "stop_gradient": Formula(lambda a: a, None),
}


def compute(formula: str, *arrays: Array) -> Array:
    """A formula on arrays. All arithmetic is on reals: whole numbers and truths become fp32."""
    reals = [array if array.dtype.kind == "f" else array.astype(np.float32) for array in arrays]
    with np.errstate(all="ignore"):
        return np.asarray(FORMULAS[formula].compute(*reals), np.result_type(*reals))


@dataclass(frozen=True)
class Elementwise(Op):
    formula: str

    def infer(self, *operands: Tensor) -> list[Spec]:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return [Spec(shape, "int32" if self.formula == "trunc" else "float32")]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        from uzaleat.graph.ops.reductions import sum_to

        rule = FORMULAS[self.formula].gradients
        if rule is None:
            return [None] * len(node.inputs)
        partials = rule(grad, node.outputs[0], *node.inputs)
        return [None if g is None else sum_to(g, x.shape) for g, x in zip(partials, node.inputs, strict=True)]

    def reference(self, *arrays: Array) -> Array:
        result = compute(self.formula, *arrays)
        return result.astype(np.int32) if self.formula == "trunc" else result


def _fold(formula: str, numbers: list[float]) -> float:
    result = float(compute(formula, *(np.array(float(number)) for number in numbers)))
    if not math.isfinite(result) and all(map(math.isfinite, numbers)):
        raise GraphError(f"{formula}({', '.join(map(str, numbers))}) is not a finite number")
    stays_whole = formula in ("maximum", "minimum", "abs", "square", "multiply", "add", "subtract")
    whole = formula in ("floor", "trunc") or (stays_whole and all(isinstance(number, int) for number in numbers))
    return int(result) if whole and abs(result) < 2**53 else result


def elementwise(formula: str, *operands: Operand) -> Tensor:
    tensors = [as_tensor(operand) for operand in operands]
    numbers = [tensor.node.op.number for tensor in tensors if isinstance(tensor.node.op, Number)]
    if len(numbers) == len(tensors):
        return Number(_fold(formula, numbers))()
    return Elementwise(formula)(*tensors)


def _unary(formula: str, doc: str, name: str = "") -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return elementwise(formula, x)

    function.__name__, function.__doc__ = name or formula, doc
    return public(function)


def _binary(formula: str, doc: str) -> Callable[[Operand, Operand], Tensor]:
    def function(a: Operand, b: Operand) -> Tensor:
        return elementwise(formula, a, b)

    function.__name__, function.__doc__ = formula, doc
    return public(function)


add = _binary("add", "`a + b`.")
subtract = _binary("subtract", "`a - b`.")
multiply = _binary("multiply", "`a * b`.")
divide = _binary("divide", "`a / b`.")
maximum = _binary("maximum", "The larger of each pair.")
minimum = _binary("minimum", "The smaller of each pair.")
less = _binary("less", "1 where `a < b`, else 0.")
less_equal = _binary("less_equal", "1 where `a <= b`, else 0.")
equal = _binary("equal", "1 where `a == b`, else 0.")
square = _unary("square", "`x * x`.")
sqrt = _unary("sqrt", "The square root.")
exp = _unary("exp", "e to the power of `x`.")
log = _unary("log", "The natural logarithm.")
sin = _unary("sin", "The sine, of radians.")
cos = _unary("cos", "The cosine, of radians.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
gelu = _unary("gelu", "GELU, in the tanh form that GPT-2 uses.")
normal_cdf = _unary(
    "normal_cdf", "The chance that a standard normal number is below `x`: `(1 + erf(x / sqrt(2))) / 2`."
)
abs_ = _unary("abs", "The absolute value.")
floor = _unary("floor", "Rounds down.")
to_int = _unary("trunc", "Rounds towards zero, to whole numbers that can index an `embedding`.", name="to_int")
stop_gradient = _unary("stop_gradient", "`x`, with no gradient flowing back through it.")


@public
def not_equal(a: Operand, b: Operand) -> Tensor:
    """1 where `a != b`, else 0."""
    return 1 - equal(a, b)


@public
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is not zero, else `b`."""
    return elementwise("where", condition, a, b)


@public
def pow_(x: Operand, exponent: Operand) -> Tensor:
    """`x` to a power. Unless `exponent` is a plain whole number, `x` must not be negative."""
    if not isinstance(x, Tensor) and not isinstance(exponent, Tensor):
        try:
            power = math.pow(x, exponent)
        except (ValueError, OverflowError):
            raise GraphError(f"pow({x}, {exponent}) is not a finite number") from None
        whole = isinstance(x, int) and isinstance(exponent, int) and exponent >= 0 and abs(power) < 2**53
        return Number(int(power) if whole else power)()
    if isinstance(exponent, Tensor) or not float(exponent).is_integer():
        return exp(exponent * log(x))
    if exponent < 0:
        return 1 / pow_(x, -exponent)
    if exponent == 0:
        return where(x, 1, 1)
    result = as_tensor(x)
    for bit in f"{int(exponent):b}"[1:]:
        result = square(result) * x if bit == "1" else square(result)
    return result
