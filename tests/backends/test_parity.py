"""Every op case, planned and run on every backend, against the unplanned graph in float64."""

from functools import cache

import pytest

from tests.graph.cases import CASES
from tests.graph.jobs import largest_error


@cache
def solved(name):
    job = CASES[name].job()
    return job, job.interpret()


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(backend, name):
    job, expected = solved(name)
    assert largest_error(job.run(backend), expected) < 1e-5
