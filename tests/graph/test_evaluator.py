"""Reading a lazy tensor, and the cache of plans behind that."""

import pytest

from tests.graph.cases import f
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.graph import TOKENS, Evaluator, GraphError
from uzaleat.graph.evaluator import CACHED_PLANS


class CountingBackend(ReferenceBackend):
    loads = 0

    def load(self, plan, variables):
        self.loads += 1
        return super().load(plan, variables)


@pytest.fixture
def counter():
    return CountingBackend()


def test_other_constants_share_a_plan_but_not_its_results(counter):
    read = Evaluator(counter).read
    first, second = (read(f.tensor(values) * 2) for values in ([1, 2], [3, 4]))
    assert (first.tolist(), second.tolist(), counter.loads) == ([2, 4], [6, 8], 1)


def test_another_structure_has_its_own_plan(counter):
    read, a, b = Evaluator(counter).read, f.tensor([5]), f.tensor([3])
    graphs = [a - b, b - a, a - a, a + b, a * 2, a * 2 + 5, f.tensor([[5]]) * 3]
    assert [read(graph).item() for graph in graphs] == [2, -2, 0, 8, 10, 15, 15]
    assert counter.loads == len(graphs)


def test_the_plan_that_has_waited_longest_is_dropped(counter):
    read, x = Evaluator(counter).read, f.arange(2)
    for number in [*range(CACHED_PLANS), 0, CACHED_PLANS, 0]:
        read(f.arange(number + 1) + x[0])
    assert counter.loads == CACHED_PLANS + 1
    read(f.arange(2) + x[0])
    assert counter.loads == CACHED_PLANS + 2


@pytest.mark.parametrize("tensor", [f.param("w", [2]) + 1, f.ones([TOKENS]), f.sum(f.ones([TOKENS]))])
def test_what_depends_on_a_run_cannot_be_read(counter, tensor):
    with pytest.raises(GraphError, match="has no values yet"):
        Evaluator(counter).read(tensor)


def test_a_vast_tensor_is_refused_before_memory_is_taken(counter):
    with pytest.raises(GraphError, match="the limit is"):
        Evaluator(counter).read(f.ones([2**15, 2**15]) * 2)
    assert counter.loads == 0
