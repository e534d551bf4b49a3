"""Fusion, lowering and the memory plan change no result, whatever the graph and the limits."""

import copy
from dataclasses import replace
from functools import cache, partial

import pytest

from tests.graph.jobs import largest_error
from tests.graph.random_graphs import WideGrower, random_assignment, random_job
from uzaleat.graph.fusion import Map, MapReduce
from uzaleat.graph.plan import Limits
from uzaleat.graph.tensor import OPS

SEEDS = range(120)
TIGHT = Limits(alignment=16, arena_bytes=2**13, operands=4, program_values=6)


OTHER_SEEDS = range(40)
SEEDS_ON_VULKAN = 3
KINDS = {"every op": partial(random_job, kind=WideGrower), "assignments": random_assignment}


@cache
def solved(seed, make=random_job):
    job = make(seed)
    return job, job.interpret()


def assert_agrees(backend, job, expected, limits):
    if limits:
        backend = copy.copy(backend)
        backend.limits = limits
    assert largest_error(job.run(backend), expected) < 1e-5


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(backend, seed):
    assert_agrees(backend, *solved(seed), TIGHT if seed % 2 else None)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", OTHER_SEEDS)
def test_other_kinds_of_graph(backend, seed, kind):
    if backend.name.startswith("vulkan") and seed >= SEEDS_ON_VULKAN:
        pytest.skip("a software driver takes seconds to compile each graph's shaders")
    assert_agrees(backend, *solved(seed, KINDS[kind]), replace(TIGHT, arena_bytes=2**22) if seed % 2 else None)


def test_the_graphs_have_every_op_that_a_forward_and_backward_pass_can():
    used = {type(node.op) for seed in OTHER_SEEDS for node in solved(seed, KINDS["every op"])[0].nodes()}
    others = ("Kept", "Cached", "Map", "Adam", "Assign", "Pack", "Quant")  # of decoding, fusion, updates and packs
    others += ("AddToColumns",)  # which only LoRA's rewrite makes
    assert [name for name, op in OPS.items() if op not in used and not name.startswith(others)] == []


def test_plans_keep_to_their_limits():
    plans = [solved(seed)[0].plan(TIGHT) for seed in SEEDS]
    instructions = [one for plan in plans for one in plan.instructions]
    programs = [(one, one.op.fused) for one in instructions if isinstance(one.op, Map | MapReduce)]
    assert max(len(one.views) for one, _ in programs) == TIGHT.operands
    assert max(len(one.inputs + fused.numbers + fused.steps) for one, fused in programs) == TIGHT.program_values
    assert max(size for plan in plans for size in plan.arenas) <= TIGHT.arena_bytes
    assert max(len(plan.arenas) - plan.own_arenas for plan in plans) > 1
    offsets = {view.block.offset for one in instructions for view in one.views if view.block.variable is None}
    assert {offset % TIGHT.alignment for offset in offsets} == {0}
