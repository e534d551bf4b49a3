"""The CPU backend's threads, and its choice of an instruction set."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.graph.cases import CASES
from tests.graph.jobs import new_job
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.cpu.library import instruction_sets
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.attention import attention


def bits(job, backend):
    return [result.tobytes() for result in job.run(backend)]


@pytest.fixture(scope="module")
def large_jobs():
    """The cases with enough work to share out."""
    jobs = {name: case.job() for name, case in CASES.items()}
    return {name: job for name, job in jobs.items() if sum(x.size for x in job.values.values()) > 8000}


@pytest.mark.parametrize(
    "instruction_set",
    [*(pytest.param(name, marks=pytest.mark.full) for name in instruction_sets()[:-1]), instruction_sets()[-1]],
)
def test_any_number_of_threads_gives_the_same_bits(instruction_set, large_jobs):
    alone, *others = (CpuBackend(threads, instruction_set) for threads in (1, 2, 3, 4, 7))
    assert len(large_jobs) > 50
    for name, job in large_jobs.items():
        expected = bits(job, alone)
        assert [other.name for other in others if bits(job, other) != expected] == [], name


def test_callers_on_several_threads_take_turns():
    backend, job = CpuBackend(2), CASES["matmul 1031x67x263"].job()
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(bits, [job] * 6, [backend] * 6)) == [bits(job, backend)] * 6


def test_the_caller_keeps_its_subnormal_numbers():
    CASES["exp"].job().run(CpuBackend(1))
    assert (np.float32(1e-30) * np.float32(1e-10)).view(np.int32) > 0


def test_the_fastest_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("UZALEAT_ISA", raising=False)
    assert CpuBackend(1).instruction_set == instruction_sets()[-1]


def test_the_environment_can_force_an_instruction_set(monkeypatch):
    monkeypatch.setenv("UZALEAT_ISA", instruction_sets()[0])
    assert CpuBackend(1).instruction_set == instruction_sets()[0]


def test_an_instruction_set_that_this_cpu_lacks_is_refused(monkeypatch):
    foreign = "avx2" if "neon" in instruction_sets() else "neon"
    with pytest.raises(UzaleatError, match="can run only"):
        CpuBackend(1, foreign)
    monkeypatch.setenv("UZALEAT_ISA", foreign)
    with pytest.raises(UzaleatError, match=f"UZALEAT_ISA is '{foreign}'"):
        CpuBackend(1)


@pytest.mark.parametrize("threads", [0, -1, 10**6])
def test_a_senseless_number_of_threads_is_refused(threads):
    with pytest.raises(UzaleatError, match="--threads must be from 1"):
        CpuBackend(threads)


@pytest.mark.parametrize("window", [0, 70])
def test_attention_that_is_cut_up_for_many_threads_gives_the_same_bits(window):
    job = new_job([231])
    q, k, v = (job.noise((TOKENS, heads, 20)) for heads in (2, 1, 1))
    job.outputs = [attention(q, k, v, window=window)]
    job.outputs += job.differentiate([q, k, v])[1]
    assert bits(job, CpuBackend(1)) == bits(job, CpuBackend(2)) == bits(job, CpuBackend(5))
