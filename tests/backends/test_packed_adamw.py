"""AdamW with its moments in 8 bits."""

import numpy as np
import pytest

from tests.graph.jobs import new_job
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.quantized_adamw import QuantizedAdamW, pack, unpack

EPS = 1e-8


def moments(count, rng):
    root = 10.0 ** rng.uniform(-4, -2, count)
    return (root * rng.normal(0, 0.3, count)).astype(np.float32), np.square(root).astype(np.float32)


@pytest.mark.parametrize("count", [1, 255, 256, 1000, 40_000])
def test_a_step_agrees_with_the_reference_but_for_a_rare_code(backend, count):
    job = new_job([1])
    starts = [*job.rng.normal(0, 0.01, (2, count)), *pack(*moments(count, job.rng), 6, EPS)]
    variables = [job.leaf(values.shape, values, Variable) for values in starts]
    schedule, norm = job.leaf((5,), np.array([0.01, 0.1, 0.52, 0.3, 7])), job.leaf((), np.array(2.0))
    job.effects = [QuantizedAdamW(0.9, 0.95, clip=1.0, lr=1.0, decay=True).node(*variables, schedule, norm)]
    (weights, grads, codes, scales), expected = job.run(backend), job.interpret()
    np.testing.assert_allclose(weights, expected[0], atol=1e-7)
    np.testing.assert_allclose(scales, expected[3], rtol=1e-5)
    assert not grads.any()
    steps = abs(codes.view(np.uint8).astype(int) - expected[2].view(np.uint8))
    assert steps.max() <= 1 and steps.mean() < 0.002


def test_codes_keep_each_moment_to_a_small_share_of_its_block():
    mean, variance = moments(4096, np.random.default_rng(0))
    found_mean, found_variance = unpack(*pack(mean, variance, 1, EPS), EPS)
    assert abs(np.sqrt(found_variance) - np.sqrt(variance)).max() < 0.01 * np.sqrt(variance.max())
    assert abs(found_mean / np.sqrt(found_variance) - mean / np.sqrt(variance)).max() < 0.02


def test_a_variance_fades_though_each_step_moves_it_by_less_than_a_code():
    variance = np.full(4096, 0.01, np.float32)
    for step in range(200):
        variance[::256] = 1  # which holds each block's scale
        variance = unpack(*pack(0 * variance, variance * np.float32(0.995), step, EPS), EPS)[1]
    assert np.delete(variance, np.s_[::256]).mean() == pytest.approx(0.01 * 0.995**200, rel=0.05)
