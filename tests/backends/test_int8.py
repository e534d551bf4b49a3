"""`--precision int8`, beside its roundings done in NumPy. tests/backends/emulated runs these on other CPUs."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graph.cases.general import packed
from tests.graph.jobs import largest_error, new_job
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.cpu.library import instruction_sets
from uzaleat.graph import TOKENS
from uzaleat.graph.formats import FORMATS
from uzaleat.graph.ops.leaves import Constant
from uzaleat.graph.ops.quantized import Quantize, QuantizedMatmul

DEPTH = 512  # that shares a step


@pytest.fixture(params=instruction_sets())
def int8(request):
    return CpuBackend(2, request.param, "int8")


def job_of(form, tokens, rows, columns, transposed):
    """With the matrix as [depth, width]. The activations are whole steps, so their rounding loses nothing."""
    (layout, parts), job = packed(form, rows, columns), new_job([tokens])
    parts, depth = parts[: len(layout.panel_parts)], rows if transposed else columns
    codes = job.rng.integers(-63, 64, (tokens, depth))
    codes[:, ::64], codes[:, 1::64] = 127, 0
    steps = 2.0 ** job.rng.integers(-3, 3, (tokens, -(-depth // 64))).repeat(64, 1)[:, :depth]
    job.outputs = [QuantizedMatmul(layout, transposed=transposed)(job.leaf((TOKENS, depth), codes * steps), *parts)]
    matrix = layout.unpack({name: part.node.op.array for name, part in zip(layout.panel_parts, parts, strict=True)})
    return job, matrix if transposed else matrix.T


def assert_is_rounded(backend, form, tokens, rows, columns, transposed):
    """A weight that lies halfway between two codes may go either way, so each such widens the bound by its half."""
    job, matrix = job_of(form, tokens, rows, columns, transposed)
    x, (result,) = job.values["leaf2"].astype(np.float64), job.run(backend)
    blocks = np.split(matrix.astype(np.float64), range(DEPTH, len(matrix), DEPTH))
    steps = np.vstack([np.broadcast_to(abs(block).max(0).clip(1e-30) / 127, block.shape) for block in blocks])
    is_tied = abs(matrix / steps % 1 - 0.5) < 1e-4
    expected = x @ np.where(is_tied, matrix, np.rint(matrix / steps) * steps)
    assert (abs(result - expected) <= 0.5 * abs(x) @ (is_tied * steps) + 1e-5 * abs(expected).max()).all()
    assert 1e-4 < largest_error([result], [x @ matrix]) < 2e-2


@pytest.mark.parametrize("transposed", [False, True])
def test_each_format_is_rounded_to_the_nearest(int8, transposed):
    for form in FORMATS:
        assert_is_rounded(int8, form, 21, 70, 256, transposed)


@pytest.mark.parametrize("transposed", [False, True])
def test_so_is_any_shape(int8, transposed):
    for tokens, rows, columns in (17, 3, 5), (29, 1061, 37), (19, 33, 1093):
        assert_is_rounded(int8, "q8_0", tokens, rows, columns, transposed)


def test_no_sum_of_the_largest_codes_saturates(int8):
    (layout, _), job = packed("bf16", 16, 128), new_job([17])
    (part,) = layout.pack(np.ones((16, 128), np.float32) * np.resize([1, -1], 16)[:, None]).values()
    x = np.resize([[1.0, 0], [0, -1], [1, -1], [1, 1], [-1, -1]], (17, 2))
    job.outputs = [QuantizedMatmul(layout)(job.leaf((TOKENS, 128), np.tile(x, 64)), Constant(part)())]
    assert largest_error(job.run(int8), job.interpret()) < 1e-2  # half of 127 steps is no whole number


def test_threads_do_not_change_the_bits(int8):
    job, _ = job_of("q4_0", 67, 531, 1088, True)
    one, five = (job.run(CpuBackend(threads, int8.instruction_set, "int8")) for threads in (1, 5))
    assert one[0].tobytes() == five[0].tobytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_its_own_row_or_column(int8, bad):
    (layout, _), job = packed("bf16", 20, 70), new_job([17])
    matrix, x = np.ones((20, 70), np.float32), np.ones((17, 70))
    matrix[3, 66] = x[5, 1] = bad
    job.outputs = [QuantizedMatmul(layout)(job.leaf((TOKENS, 70), x), Constant(*layout.pack(matrix).values())())]
    rows, columns = np.indices((17, 20))
    np.testing.assert_array_equal(np.isfinite(job.run(int8)[0]), (rows != 5) & (columns != 3))


def test_products_share_a_rounding_and_add_to_each_other():
    backend, job = CpuBackend(1, None, "int8"), new_job([20])
    x, matrices = job.noise((TOKENS, 64)), [packed("q8_0", rows, 64) for rows in (48, 32)]
    job.outputs = [QuantizedMatmul(layout)(x, *parts) for layout, parts in matrices]
    job.outputs += job.differentiate([x])[1]
    ops = [one.op for one in job.plan(backend.limits).instructions]
    assert ops.count(Quantize()) == 3 and len(ops) == 7
    assert largest_error(job.run(backend), job.interpret()) < 2e-2
    backend.limits = replace(backend.limits, adds_products=False)
    assert len(job.plan(backend.limits).instructions) == 8


def test_a_few_tokens_stay_in_fp32(int8):
    job, _ = job_of("bf16", 5, 70, 256, False)
    assert largest_error(job.run(int8), job.interpret()) < 1e-5
