"""Nothing enters the op table without a case."""

import pytest

from tests.graph.cases import CASES
from uzaleat.graph import FUNCTIONS
from uzaleat.graph.ops.elementwise import FORMULAS, Elementwise
from uzaleat.graph.packs.call import PackCall, PackRecurrence
from uzaleat.graph.plan import Limits
from uzaleat.graph.tensor import OPS


@pytest.fixture(scope="module")
def jobs():
    return [case.job() for case in CASES.values()]


def test_every_op_has_a_case(jobs):
    used = {type(one.op) for job in jobs for one in [*job.nodes(), *job.plan(Limits()).instructions]}
    assert set(OPS.values()) - used == {PackCall, PackRecurrence}  # whose cases need packs, and are in tests/op_packs


def test_every_formula_has_a_case(jobs):
    ops = [node.op for job in jobs for node in job.nodes()]
    assert set(FORMULAS) - {op.formula for op in ops if isinstance(op, Elementwise)} == set()


def test_every_public_function_has_a_case(monkeypatch):
    unused = set(FUNCTIONS)

    def watched(name, function):
        def call(*args, **kwargs):
            unused.discard(name)
            return function(*args, **kwargs)

        return call

    for name, function in FUNCTIONS.items():
        monkeypatch.setitem(FUNCTIONS, name, watched(name, function))
    for case in CASES.values():
        case.forward()
    assert unused == set()
