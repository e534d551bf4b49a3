"""The reference's gradients against finite differences, in float64."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graph.cases import CASES, f
from tests.graph.jobs import new_job
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.updates import add_to
from uzaleat.graph.ops.views import MAX_PARTS

STEP = 1e-6


def slopes(case):
    """For each operand, the slope along a random direction: by its gradient, and by a central difference."""
    job, operands = case.forward()
    seeds, grads = job.differentiate(operands)
    weighted = replace(job, outputs=[f.sum(y * seed, None) for y, seed in seeds.items()])
    for operand, grad in zip(operands, grads, strict=True):
        name = operand.node.op.name
        direction = job.rng.standard_normal(job.values[name].shape)
        above, below = (sum(weighted.interpret({name: job.values[name] + h * direction})) for h in (STEP, -STEP))
        claimed = 0 if grad is None else (replace(job, outputs=[grad]).interpret()[0] * direction).sum()
        yield claimed, (above - below) / (2 * STEP)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.backward and case.smooth])
def test_gradient_is_the_slope(name):
    claimed, measured = zip(*slopes(CASES[name]), strict=True)
    assert claimed == pytest.approx(measured, rel=1e-6, abs=1e-6)


def gradient_at(function, values):
    job = new_job([1])
    x = job.leaf((len(values),), np.array(values, float))
    job.outputs = [f.sum(function(x), None)]
    seeds, (grad,) = job.differentiate([x])
    return replace(job, outputs=[grad / seeds[job.outputs[0]]]).interpret()[0]


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (f.relu, [0], [0]),
        (f.abs, [0], [0]),
        (f.softplus, [0], [0.5]),
        (f.max, [2, 1, 2], [0.5, 0, 0.5]),
        (lambda x: f.maximum(x, x), [3], [1]),
        (lambda x: x * f.stop_gradient(x), [3], [3]),
    ],
)
def test_gradient_where_there_is_no_slope(function, values, expected):
    assert gradient_at(function, values) == pytest.approx(expected)


def test_more_slices_than_a_model_may_concat():
    def alternate_items(x):
        return sum(x[i : i + 1] for i in range(0, MAX_PARTS + 2, 2))

    assert list(gradient_at(alternate_items, [0] * (MAX_PARTS + 2))) == pytest.approx([1, 0] * (MAX_PARTS // 2 + 1))


def test_a_sum_of_shared_terms_is_not_multiplied_out():
    value = f.arange(3)
    for _ in range(16):
        value = value + value
    assert len(add_to(Variable("total", (3,))(), value)) <= 17
