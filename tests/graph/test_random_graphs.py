"""Fusion, lowering and the memory plan change no result, whatever the graph and the limits."""

import copy
from functools import cache

import pytest

from tests.graph.jobs import largest_error
from tests.graph.random_graphs import random_job
from uzaleat.graph.fusion import Map, MapReduce
from uzaleat.graph.plan import Limits

SEEDS = range(120)
TIGHT = Limits(alignment=16, arena_bytes=2**14, operands=4, program_values=6)


@cache
def solved(seed):
    job = random_job(seed)
    return job, job.interpret()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(backend, seed):
    job, expected = solved(seed)
    if seed % 2:
        backend = copy.copy(backend)
        backend.limits = TIGHT
    assert largest_error(job.run(backend), expected) < 1e-5


def test_plans_keep_to_their_limits():
    plans = [solved(seed)[0].plan(TIGHT) for seed in SEEDS]
    instructions = [one for plan in plans for one in plan.instructions]
    programs = [(one, one.op.recipe) for one in instructions if isinstance(one.op, Map | MapReduce)]
    assert max(len(one.views) for one, _ in programs) == TIGHT.operands
    assert max(len(one.inputs + recipe.numbers + recipe.steps) for one, recipe in programs) == TIGHT.program_values
    assert max(size for plan in plans for size in plan.arenas) <= TIGHT.arena_bytes
    assert max(len(plan.arenas) for plan in plans) > 1
    offsets = {view.block.offset for one in instructions for view in one.views if view.block.variable is None}
    assert {offset % TIGHT.alignment for offset in offsets} == {0}
