"""The example pack's sparsemax, against its definition."""

import numpy as np
import pytest
import torch

from tests.backends.vulkan.devices import open_vulkan
from tests.graph.jobs import largest_error, new_job
from uzaleat import ops
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.graph import TOKENS as T


def sparsemax_by_bisection(z):
    """The threshold is what makes the row sum to 1. A last step of Newton's method carries its gradient."""
    low, high = z.detach().amax(-1, keepdim=True) - 1, z.detach().amax(-1, keepdim=True)
    for _ in range(60):
        middle = (low + high) / 2
        is_low = (z - middle).relu().sum(-1, keepdim=True) > 1
        low, high = middle.where(is_low, low), high.where(is_low, middle)
    excess = (z - low).relu().sum(-1, keepdim=True) - 1
    return (z - low - excess / (z > low).sum(-1, keepdim=True)).relu()


@pytest.mark.parametrize("kind", [ReferenceBackend, CpuBackend, pytest.param(open_vulkan, marks=pytest.mark.full)])
@pytest.mark.parametrize(("shape", "temperature"), [((37,), 1), ((3, 5), 4.0), ((1,), 0.5)])
def test_the_example_against_torch(kind, shape, temperature):
    job = new_job([9, 4])
    x = job.noise((T, *shape))
    job.outputs = [ops.sparsemax(x, temperature)]
    seeds, grads = job.differentiate([x])
    job.outputs += grads
    given, upstream = (torch.tensor(job.values[leaf.node.op.name]).double() for leaf in (x, *seeds.values()))
    expected = sparsemax_by_bisection(given.requires_grad_() / temperature)
    expected.backward(upstream)
    assert largest_error(job.run(kind()), [expected.detach().numpy(), given.grad.numpy()]) < 1e-5


def test_the_example_on_ties_masks_and_large_values(backend):
    job = new_job([3])
    rows = [[2, 2, 2, 2], [-np.inf, 0.5, 0, -np.inf], [3e38, -3e38, 3e38, 0]]
    job.outputs = [ops.sparsemax(job.leaf((T, 4), np.array(rows)))]
    assert job.run(backend)[0].tolist() == [[0.25] * 4, [0, 0.75, 0.25, 0], [0.5, 0, 0.5, 0]]
