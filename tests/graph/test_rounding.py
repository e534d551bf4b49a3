"""Rounding to blocks, and a merge into them that keeps a change far smaller than a step."""

import gguf
import numpy as np
import pytest

from uzaleat.graph.formats import FORMATS
from uzaleat.graph.merging import BAND, MergedMatrix, dithered_bf16, ready_for
from uzaleat.graph.quantization import QuantizedLayout, is_bf16
from uzaleat.graph.rounding import RangeError, rounded

IN_BLOCKS = [form for form, format in FORMATS.items() if not format.is_float]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def held(form, matrix):
    layout = QuantizedLayout(form, *matrix.shape)
    return layout.holding(layout.pack(ready_for(layout, matrix)))


def low_rank(rows, columns):
    return normal(rows, 4, seed=1) @ normal(4, columns, seed=2) / 2


def share(found, change):
    return np.vdot(found, change) / np.vdot(change, change)


@pytest.mark.parametrize("form", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_the_error_is_below_that_of_the_reference_quantizer(form):
    rows, kind = normal(64, 256), gguf.GGMLQuantizationType[form.upper()]
    assert (held(form, rows)[:] - rows).std() < (gguf.dequantize(gguf.quantize(rows, kind), kind) - rows).std()


@pytest.mark.parametrize("form", IN_BLOCKS)
def test_awkward_rows_come_back_within_a_few_steps(form):
    rows = normal(7, 256) * np.float32([1, 0, 0, 1e-3, 300, 1, 1])[:, None]
    rows[2], rows[5], rows[6, 77] = -0.3, abs(rows[5]) + 5, 90
    errors = abs(rounded(rows, FORMATS[form]).values(FORMATS[form]) - rows).max(1)
    assert (errors <= 2.5 * abs(rows).max(1) / 2 ** FORMATS[form].bits).all()


@pytest.mark.parametrize("number", [np.nan, np.inf, 1e11])
@pytest.mark.parametrize("form", ["q4_0", "q4_k"])
def test_a_number_out_of_range_is_refused(form, number):
    rows = normal(2, 256)
    rows[1, 3] = number
    with pytest.raises(RangeError):
        rounded(rows, FORMATS[form])


@pytest.mark.parametrize("form", IN_BLOCKS)
def test_a_merge_keeps_a_change_that_the_nearest_levels_would_lose(form):
    base = held(form, matrix := normal(BAND + 21, 256))
    noise = (base[:] - matrix).std()
    change = 0.05 * noise * low_rank(*matrix.shape)
    change[5] = 0
    moved = held(form, MergedMatrix(base, change, 0))[:] - base[:]
    assert share(moved, change) == pytest.approx(1, abs=0.05)
    assert (moved - change).std() < 0.4 * noise and not moved[5].any()


def test_a_change_worth_less_than_a_step_in_a_column_is_kept_on_average():
    base = held("q4_0", normal(64, 4096))
    change = 5e-4 * low_rank(*base.shape)
    assert share(held("q4_0", MergedMatrix(base, change, 0))[:] - base[:], change) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("size", [0.5, 1.5, 3, 30])
@pytest.mark.parametrize(("before", "after"), [("q4_k", "q4_k"), ("q4_0", "q4_0"), ("q4_0", "q8_0"), ("q8_0", "q4_0")])
def test_a_change_of_any_size_is_kept_in_any_format(before, after, size):
    base = held(before, matrix := normal(512, 256))
    change = size * (base[:] - matrix).std() * low_rank(*matrix.shape)
    change[3] = 20 * matrix[3]  # as a new token's row does, it leaves its old levels far behind
    target, rest = base[:] + change, np.arange(512) != 3
    found = held(after, MergedMatrix(base, change, 0))[:]
    assert share((found - base[:])[rest], change[rest]) == pytest.approx(1, abs=0.1)
    assert (found - target).std() < 1.3 * (held(after, target + 0.2 * matrix)[:] - target - 0.2 * matrix).std()


def test_a_merge_is_the_same_however_it_is_read():
    base, layout = held("q4_0", normal(2 * BAND + 5, 96)), QuantizedLayout("q4_0", 2 * BAND + 5, 96)
    merged = MergedMatrix(base, 0.01 * low_rank(*base.shape), 7)
    whole = held("q4_0", merged)[:]
    for rows in slice(BAND + 40, None), slice(3, 20), slice(BAND - 1, BAND + 1):
        assert np.array_equal(ready_for(layout, merged)[rows], whole[rows])


def test_dither_in_bf16_is_right_on_average_and_leaves_what_is_exact():
    exact = np.float32([0, 1, -1.5, 2**-20])[:, None].repeat(40_000, 1)
    random = np.random.default_rng(0)
    assert np.array_equal(dithered_bf16(exact, random), exact)
    found = dithered_bf16(exact * np.float32(1.001), random)
    assert is_bf16(found)
    np.testing.assert_allclose(found.mean(1, np.float64), 1.001 * exact[:, 0], rtol=5e-5)
