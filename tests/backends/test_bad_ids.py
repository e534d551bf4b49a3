"""An id outside its table is an error with a place, and never a stray read or write."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graph.cases import CASES, f
from tests.graph.cases.general import packed
from tests.graph.jobs import new_job
from uzaleat.graph import TOKENS, GraphError
from uzaleat.graph.ops.experts import ExpertContract, OrderByExpert
from uzaleat.graph.ops.indexing import ScatterAdd
from uzaleat.graph.ops.loss import CrossEntropy, CrossEntropyGrad
from uzaleat.graph.ops.quantized import quantized_embedding

USERS_OF_IDS = {
    "embedding": lambda noise, ids: f.embedding(noise((7, 3)), ids),
    "its gradient": lambda noise, ids: ScatterAdd((7, 3))(noise((TOKENS, 3)), ids),
    "packed embedding": lambda noise, ids: quantized_embedding(*packed("int8", 7, 3), ids),
    "expert_matmul": lambda noise, ids: f.expert_matmul(noise((TOKENS, 3)), noise((7, 3, 5)), ids),
    "the experts' gradient": lambda noise, ids: ExpertContract(7)(
        noise((TOKENS, 3)), noise((TOKENS, 5)), ids, OrderByExpert(7)(ids)
    ),
    "cross-entropy": lambda noise, ids: CrossEntropy()(noise((TOKENS, 7)), ids),
    "the loss's gradient": lambda noise, ids: CrossEntropyGrad()(
        noise((TOKENS, 7)), ids, noise((TOKENS,)), noise((TOKENS,))
    ),
}


@pytest.mark.parametrize("user", USERS_OF_IDS)
@pytest.mark.parametrize("bad", [-1, 7, 2**31 - 1, -(2**31)])
def test_id_outside_its_table(backend, user, bad):
    job = new_job([3])
    job.outputs = [USERS_OF_IDS[user](job.noise, job.leaf((TOKENS,), np.array([0, bad, 6])))]
    with pytest.raises(GraphError, match="outside its table"):
        job.run(backend)


def test_a_segment_that_would_overwrite_what_it_sees_in_a_ring(backend):
    job = replace(CASES["cached attention of widths 24 and 16 in a ring"], segments=(1, 36, 1, 7)).job()
    with pytest.raises(GraphError, match="outside its table"):
        job.run(backend)


@pytest.mark.parametrize(("column", "value"), [(2, 131), (2, -1), (3, 4), (3, -1)])
def test_position_or_slot_outside_the_cache(backend, column, value):
    job = CASES["cached attention in a window of 0"].job()
    job.values["segments"][0, column] = value
    with pytest.raises(GraphError, match="outside its table"):
        job.run(backend)


@pytest.mark.parametrize(("place", "value"), [(0, -1), (1, 2), (4, 531)])
def test_a_ring_outside_the_cache(backend, place, value):
    job = CASES["cached attention in a window of 0"].job()
    job.outputs[0].node.inputs[6].node.op.array[place] = value
    with pytest.raises(GraphError, match="outside its table"):
        job.run(backend)


@pytest.mark.parametrize(
    "name",
    [
        "kept shift",
        "kept wkv7 of width 19",
        "kept causal_conv of 4 taps",
        "kept linear_attention with a decay by head and beta",
    ],
)
@pytest.mark.parametrize("slot", [-1, 5])
def test_slot_outside_the_kept_state(backend, name, slot):
    job = CASES[name].job()
    job.values["segments"][0, 3] = slot
    with pytest.raises(GraphError, match="outside its table"):
        job.run(backend)
