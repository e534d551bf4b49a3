"""Submissions are cut by the time that they take, here on a made-up clock."""

import itertools
from types import SimpleNamespace

import numpy as np

from tests.graph.cases import CASES
from tests.graph.jobs import largest_error
from uzaleat.backends.vulkan import program, tuning
from uzaleat.backends.vulkan.gpu import Commands


def test_a_slow_device_gets_short_submissions_and_a_fast_one_few(vulkan, monkeypatch):
    job = CASES["matmul 1031x67x263"].job()
    loaded = vulkan.load(job.plan(vulkan.limits), {})
    submit, submitted = Commands.submit, []
    monkeypatch.setattr(Commands, "submit", lambda commands: submitted.append(submit(commands)))

    def submissions_after_one_of(seconds):
        clock = itertools.count(0, seconds)
        monkeypatch.setattr(program, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
        for _ in range(2):
            submitted.clear()
            assert largest_error(loaded.run(job.values, job.counts), job.interpret()) < 1e-5
            clock = itertools.count(0, tuning.SUBMISSION_SECONDS)
        return len(submitted)

    assert submissions_after_one_of(tuning.SUBMISSION_SECONDS) == 1
    assert 10 <= submissions_after_one_of(10 * tuning.SUBMISSION_SECONDS) <= 20
    assert submissions_after_one_of(tuning.SUBMISSION_SECONDS / 20) == 1


def test_a_profile_times_every_instruction(vulkan):
    job = CASES["tanh"].job()
    loaded = vulkan.load(job.plan(vulkan.limits), {})
    loaded.run(job.values, job.counts, seconds := np.zeros(len(loaded.plan.instructions)))
    assert seconds.size and seconds.all()
