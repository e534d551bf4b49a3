"""The elementwise formulas far from the ordinary: NaN, the infinities, and very large and very small arguments."""

import inspect
import itertools

import numpy as np
import pytest

from tests.graph.cases import f
from uzaleat.graph import Evaluator
from uzaleat.graph.ops.elementwise import FORMULAS, compute, elementwise

SMALL = [0, 1e-30, 1e-8, 1e-3, 0.249, 0.5, 1, 2.5, 9, 20]
LARGE = [80, 86.9, 88.6, 89, 100, 8191, 8193, 1e6, 2**23 + 1, 3e9, 1e18, 3e38, np.inf]
SPECIAL = [np.nan, *(sign * size for size in SMALL + LARGE for sign in (1, -1))]


def arity(formula):
    function = FORMULAS[formula].compute
    return 3 if formula == "where" else getattr(function, "nin", None) or len(inspect.signature(function).parameters)


def assert_formula(backend, formula, operands, atol):
    operands = np.array(operands, np.float32)
    result = elementwise(formula, *map(f.tensor, operands))
    with np.errstate(over="ignore"):
        expected = compute(formula, *operands.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(Evaluator(backend).read(result), expected, rtol=2e-6, atol=atol)


# Errors are relative, down to the smallest normal numbers, except where a formula crosses or nears zero.
ABSOLUTE_ERROR = {"sin": 2e-7, "cos": 2e-7, "gelu": 2e-7, "gelu_slope": 2e-6, "normal_cdf": 1e-8}


@pytest.mark.parametrize("formula", [formula for formula in FORMULAS if formula != "trunc"])
def test_special_values(backend, formula):
    operands = list(zip(*itertools.product(SPECIAL, repeat=arity(formula)), strict=True))
    assert_formula(backend, formula, operands, ABSOLUTE_ERROR.get(formula, 2e-38))


@pytest.mark.parametrize(
    "formula", ["exp", "log", "sin", "cos", "tanh", "sigmoid", "gelu", "gelu_slope", "normal_cdf", "floor"]
)
def test_accuracy_over_the_whole_range(backend, formula):
    sizes = np.geomspace(1e-6, 1e5, 20011)
    assert_formula(backend, formula, [[*-sizes, *sizes]], ABSOLUTE_ERROR.get(formula, 2e-38))


def test_to_int_rounds_towards_zero(backend):
    values = f.tensor([-2.9, -0.5, 0.999, 2**23 + 1, -(2.0**30)])
    assert Evaluator(backend).read(f.to_int(values)).tolist() == [-2, 0, 0, 2**23 + 1, -(2**30)]


@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduction_keeps_a_nan_wherever_it_lies(backend, name, axis):
    values = np.where(np.eye(37), np.nan, 1)
    assert np.isnan(Evaluator(backend).read(getattr(f, name)(f.tensor(values), axis))).all()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("softmax", [0, 0, 1]), ("log_softmax", [-np.inf, -2e4, 0]), ("softplus", [0, 0, 1e4]), ("relu", [0, 0, 1e4])],
)
def test_activations_do_not_overflow(backend, name, expected):
    assert Evaluator(backend).read(getattr(f, name)(f.tensor([-np.inf, -1e4, 1e4]))).tolist() == expected
