"""Work for the thread sanitizer. pytest collects this file only when it is named."""

from concurrent.futures import ThreadPoolExecutor

from tests.graph.cases import CASES
from uzaleat.backends.cpu import CpuBackend


def run(job, backend):
    """Not `job.run`, whose first run has two segments in one slot, which no decoder allows."""
    plan = job.plan(backend.limits)
    buffers = {name: backend.allocate(view.shape, view.dtype) for name, view in plan.variables.items()}
    backend.load(plan, buffers).run(job.values, job.counts)


def test_every_case_with_enough_work_to_share():
    backend, jobs = CpuBackend(3), [case.job() for case in CASES.values()]
    large = [job for job in jobs if sum(x.size for x in job.values.values()) > 8000]
    with ThreadPoolExecutor(2) as callers:
        assert len(list(callers.map(run, large, [backend] * len(large)))) > 50
