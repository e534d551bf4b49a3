"""Elementwise primitives. Chains of them fuse into one pass over memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from uzaleat.graph import intervals
from uzaleat.graph.intervals import MAX_EXACT, Interval
from uzaleat.graph.ops.leaves import Number, Operand, as_tensor
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, broadcast_shapes
from uzaleat.graph.tensor import Array, Gradients, Node, Op, Tensor, interval_of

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


def _divided(a: Array, b: Array, n: Array) -> tuple[Array, Array]:
    """The quotient and remainder of a * b by n. NaN where fp32 may have rounded an operand, or n is below 1."""
    a, b, n = (np.trunc(x, dtype=np.float64) for x in (a, b, n))
    is_exact = (abs(a) <= MAX_EXACT) & (abs(b) <= MAX_EXACT) & (n >= 1) & (n <= MAX_EXACT)
    return np.divmod(np.where(is_exact, a * b, np.nan), n)


def _xor(a: Array, b: Array) -> Array:
    """In two's complement. NaN where fp32 may have rounded an operand."""
    is_exact = (abs(a) < MAX_EXACT) & (abs(b) < MAX_EXACT)
    return np.where(is_exact, a.astype(np.int32) ^ b.astype(np.int32), np.nan)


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
    "floor_divide": Formula(lambda a, n: _divided(a, np.ones(()), n)[0], None),
    "product_remainder": Formula(lambda a, b, n: _divided(a, b, n)[1], None),
    "round": Formula(np.rint, None),
    "xor": Formula(_xor, None),
}
_COMPARISONS = ("less", "less_equal", "equal")
# The formulas that give whole numbers when their operands are whole, with the interval of the result.
_INTERVALS: dict[str, Callable[..., Interval | None]] = {
    **dict.fromkeys(("copy", "floor", "round", "trunc", "stop_gradient"), lambda a: a),
    "add": intervals.add,
    "subtract": intervals.subtract,
    "multiply": intervals.multiply,
    "square": lambda a: intervals.multiply(a, a)._replace(low=0.0),
    "maximum": lambda a, b: Interval(max(a.low, b.low), max(a.high, b.high)),
    "minimum": lambda a, b: Interval(min(a.low, b.low), min(a.high, b.high)),
    "abs": lambda a: Interval(0.0, max(-a.low, a.high)),
    "floor_divide": intervals.floor_divide,
    "xor": intervals.xor,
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

    def interval(self, node: Node, *inputs: Interval | None) -> Interval | None:
        if self.formula in _COMPARISONS:
            return Interval(0.0, 1.0)
        if self.formula == "where":
            return intervals.union(*inputs[1:])
        if self.formula == "product_remainder":
            return Interval(0.0, (inputs[2] or Interval()).high - 1)
        overflow = max((x.overflow for x in inputs if x), default=0)
        if self.formula in _INTERVALS and all(x and x.whole for x in inputs):
            result = _spelled_remainder(node) or _INTERVALS[self.formula](*inputs)
            return result and result._replace(overflow=max(result.overflow, overflow))
        if self.formula in ("floor", "round"):
            return Interval()
        is_scaled = self.formula in ("multiply", "divide") and all(
            interval or x.is_known for x, interval in zip(node.inputs, inputs, strict=True)
        )
        return Interval(overflow=overflow, whole=False) if overflow and is_scaled else None

    def reference(self, *arrays: Array) -> Array:
        result = compute(self.formula, *arrays)
        return result.astype(np.int32) if self.formula == "trunc" else result


def _operands_of(x: Tensor, formula: str) -> tuple[Tensor, ...]:
    return x.node.inputs if x.node.op == Elementwise(formula) else ()


def _spelled_remainder(node: Node) -> Interval | None:
    """The interval of `a - floor(a / n) * n`, which is much narrower than those of its terms suggest."""
    if node.op != Elementwise("subtract") or not (factors := _operands_of(node.inputs[1], "multiply")):
        return None
    for quotient, factor in (factors, factors[::-1]):
        (quotient,) = _operands_of(quotient, "trunc") or [quotient]
        if (divided := _operands_of(quotient, "floor_divide")) and divided[0] is node.inputs[0]:
            n = divided[1]
            if n is factor or (isinstance(n.node.op, Number) and n.node.op == factor.node.op):
                return Interval(0.0, (interval_of(n) or Interval()).high - 1)
    return None


def is_divisor(n: Tensor) -> bool:
    interval = interval_of(n)
    return bool(interval and interval.is_exact and interval.low >= 1)


def require_exact(name: str, *operands: Interval | None) -> None:
    """For a function whose result depends on its operands' last digits."""
    if overflow := max(x.overflow if x else 0 for x in operands):
        raise GraphError(
            f"{name}: the whole numbers that this is made from can reach {overflow:,.0f}, and fp32 rounds those past "
            f"{MAX_EXACT:,}; take their remainder first, as in (ids * 31337 + shift(ids)) % n, which is exact"
        )


def _refuse_rounded(name: str, *operands: Interval | None) -> None:
    if intervals.refuses_rounding.get():
        require_exact(name, *operands)


def _fold(formula: str, numbers: list[float]) -> float:
    result = float(compute(formula, *(np.array(float(number)) for number in numbers)))
    if not math.isfinite(result) and all(map(math.isfinite, numbers)):
        raise GraphError(f"{formula}({', '.join(map(str, numbers))}) is not a finite number")
    stays_whole = formula in ("maximum", "minimum", "abs", "square", "multiply", "add", "subtract")
    whole = formula in ("floor", "round", "trunc", "floor_divide", "product_remainder") or (
        stays_whole and all(isinstance(number, int) for number in numbers)
    )
    return int(result) if whole and abs(result) < 2**53 else result


def elementwise(formula: str, *operands: Operand) -> Tensor:
    tensors = [as_tensor(operand) for operand in operands]
    numbers = [tensor.node.op.number for tensor in tensors if isinstance(tensor.node.op, Number)]
    if len(numbers) == len(tensors):
        return Number(_fold(formula, numbers))()
    return Elementwise(formula)(*tensors)


def _unary(formula: str, doc: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return elementwise(formula, x)

    function.__name__, function.__doc__ = formula, doc
    return public(function)


def _binary(formula: str, doc: str) -> Callable[[Operand, Operand], Tensor]:
    def function(a: Operand, b: Operand) -> Tensor:
        if formula in _COMPARISONS:
            operands = [interval_of(as_tensor(x)) for x in (a, b)]
            if all(x and x.whole for x in operands):
                _refuse_rounded(formula, *operands)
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
stop_gradient = _unary("stop_gradient", "`x`, with no gradient flowing back through it.")


def _exact_quotient(x: Tensor, least: float = -MAX_EXACT) -> Tensor | None:
    """`floor(x)`, if x is `a / n` of whole numbers and a is `least` or more. A GPU's own 6 / 3 may be just below 2."""
    if not (operands := _operands_of(x, "divide")) or not is_divisor(operands[1]):
        return None
    a = interval_of(operands[0])
    return elementwise("floor_divide", *operands) if a and a.is_exact and a.low >= least else None


@public
def floor(x: Operand) -> Tensor:
    """Rounds down."""
    _refuse_rounded("floor", interval_of(x := as_tensor(x)))
    return elementwise("floor", x) if (quotient := _exact_quotient(x)) is None else quotient


@public
def round_(x: Operand) -> Tensor:
    """Rounds to the nearest whole number, and at a tie to the even. No gradient flows back through it."""
    _refuse_rounded("round", interval_of(x := as_tensor(x)))
    return elementwise("round", x)


@public
def sign(x: Operand) -> Tensor:
    """1 above zero, -1 below it, and else 0."""
    return elementwise("less", 0, x) - elementwise("less", x, 0)


@public
def to_int(x: Operand) -> Tensor:
    """Rounds towards zero, to whole numbers that can index an `embedding`."""
    _refuse_rounded("to_int", interval_of(x := as_tensor(x)))
    return elementwise("trunc", x if (quotient := _exact_quotient(x, 0)) is None else quotient)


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
