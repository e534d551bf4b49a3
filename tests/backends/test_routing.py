"""top_k and the experts' products, where the table of cases does not reach."""

from dataclasses import replace

import numpy as np

from tests.backends.vulkan.devices import new_vulkan, open_vulkan
from tests.graph.cases import Case, f, ids, real, whole
from tests.graph.jobs import largest_error
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.vulkan import tuning
from uzaleat.graph import TOKENS as T
from uzaleat.graph import Evaluator


def test_top_k_puts_nan_first_and_takes_both_zeros_as_equal(backend):
    values = np.array([-0.0, np.inf, -np.inf, np.nan, 0.0, -1, -np.nan, 2], np.float32)
    top, indices = (Evaluator(backend).read(x) for x in f.top_k(f.tensor(values), len(values)))
    assert list(indices) == [3, 6, 1, 7, 0, 4, 5, 2]
    np.testing.assert_array_equal(top, values[indices])


def test_more_ranks_than_a_shader_finds_in_one_launch(monkeypatch):
    monkeypatch.setattr(tuning, "LONGEST_DEPTH", 30)
    job = Case(lambda x: f.top_k(x, 11), (whole(T, 37),)).job()
    assert largest_error(job.run(open_vulkan()), job.interpret()) == 0


def test_experts_that_are_larger_than_a_binding():
    job = Case(f.expert_matmul, (real(T, 19), real(23, 19, 37), ids(T, 3, below=23))).job()
    backend = new_vulkan(lambda device: replace(device, binding_bytes=2**14))
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


def test_any_number_of_threads_gives_the_same_bits():
    job = Case(f.expert_matmul, (real(T, 101), real(3, 101, 67), ids(T, 2, below=3)), (701,)).job()
    assert len({b"".join(x.tobytes() for x in job.run(CpuBackend(threads))) for threads in (1, 2, 7)}) == 1
