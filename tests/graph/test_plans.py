"""The work and the memory that planning saves. That it changes no result is for the random graphs to show."""

import pytest

from tests.graph.cases import f
from tests.graph.jobs import SPARE_ROWS, new_job
from uzaleat.graph import TOKENS, GraphError
from uzaleat.graph.plan import ITEM_BYTES, Limits

WIDTH = 64
ACTIVATION_BYTES = 100 * WIDTH * ITEM_BYTES


def plan_of(function, **limits):
    job = new_job([100 - SPARE_ROWS])
    job.outputs = [function(job.noise((TOKENS, WIDTH)), job.noise((WIDTH, WIDTH)))]
    return job.plan(Limits(**limits))


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x, w: f.silu(x * w[0] + 1) * x, ["Map"]),
        (lambda x, w: f.sum(f.exp(x) * x), ["MapSum"]),
        (lambda x, w: x @ w + x @ w, ["Matmul", "Map"]),
        (lambda x, w: f.reshape(x[:, 1:] @ f.transpose(w)[1:], [-1, 8, 8]), ["Matmul"]),
        (lambda x, w: f.concat([f.exp(x), f.sin(x)]), ["Map", "Map"]),
    ],
    ids=["a chain fuses", "so does a sum after it", "repeats merge", "views are free", "parts are written in place"],
)
def test_kernels(function, kernels):
    assert [type(one.op).__name__ for one in plan_of(function).instructions] == kernels


def test_a_long_chain_reuses_its_memory():
    def chain(x, w):
        for _ in range(20):
            x = f.tanh(x @ w)
        return x

    taken = sum(plan_of(chain).arenas)
    assert taken < 5 * ACTIVATION_BYTES  # the input, the output, two that take turns, and the weight


def test_a_tensor_larger_than_an_arena_is_refused():
    with pytest.raises(GraphError, match="over this device's"):
        plan_of(f.matmul, arena_bytes=ACTIVATION_BYTES - 1)
