"""An assignment is written in place only where that gives what a copy would."""

import random

import numpy as np
import pytest

from tests.backends.roster import backend_fixture
from uzaleat.engine import Device, Workspace
from uzaleat.graph import FUNCTIONS
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.updates import assign
from uzaleat.graph.planner import make_plan

backend = backend_fixture(slow=["vulkan at the floor"])
TERMS = [
    lambda x, flip: x,
    lambda x, flip: flip(x),
    lambda x, flip: x[0] + x * 0,
    lambda x, flip: x @ flip(x) * 0.1,
]


@pytest.mark.parametrize("seed", range(12))
def test_every_value_is_of_the_variables_as_they_were(backend, seed):
    rng, workspace = random.Random(seed), Workspace(Device(backend))
    arrays = list(np.random.default_rng(seed).normal(size=(3, 40, 40)).astype(np.float32))
    variables = [workspace.variable(array.shape) for array in arrays]
    for variable, array in zip(variables, arrays, strict=True):
        workspace.upload(variable, array)
    sums = [
        [(rng.choice(TERMS), rng.choice([own, own, 0, 1, 2])) for _ in range(rng.randint(1, 2))] for own in range(3)
    ]

    def values(xs, flip):
        terms = [[term(xs[index], flip) for term, index in one] for one in sums]
        return [sum(rest, first) for first, *rest in terms]

    workspace.assign(variables, values(variables, FUNCTIONS["transpose"]))
    for variable, expected in zip(variables, values(arrays, np.transpose), strict=True):
        np.testing.assert_allclose(workspace.read(variable), expected, atol=1e-5, rtol=1e-5)


def test_an_elementwise_update_is_one_kernel(backend):
    x, y = Variable("x", (40,))(), Variable("y", (40,))()
    assert len(make_plan([], assign([x], [x * 0.9 + y]), {}, backend.limits).instructions) == 1
