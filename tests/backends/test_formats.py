"""The CPU's kernels in every format, against the values that `Blocks` defines."""

import itertools

import numpy as np
import pytest

from tests.graph.blocks import BLOCK_FORMS, random_blocks
from tests.graph.cases import f
from tests.graph.cases.table import tuned
from tests.graph.jobs import largest_error, new_job
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.cpu.library import ffi, has_bf16, instruction_sets, load_kernels
from uzaleat.graph import TOKENS
from uzaleat.graph.formats import FORMATS, Blocks, Format
from uzaleat.graph.ops.leaves import Constant
from uzaleat.graph.ops.quantized import QuantizedLayout, QuantizedMatmul, quantized_embedding, quantized_matmul

TOKENS_IN_EVERY_TILE = 27  # in fours or sixes, they leave a pair and one more


@pytest.fixture(scope="module", params=instruction_sets())
def backend(request):
    return CpuBackend(2, request.param)


def test_the_kernels_have_the_same_table():
    found, numbered = [], load_kernels(instruction_sets()[0]).uz_format_numbered
    for row in itertools.takewhile(bool, map(numbered, itertools.count())):
        fields = {name: getattr(row, name) for name in dir(row)}
        form, table = ffi.string(fields.pop("name")).decode(), fields.pop("table")
        planes = tuple(filter(None, [fields.pop("low_bits"), fields.pop("high_bits")]))
        found.append((form, Format(planes, table=tuple(table[0:16]) if table else (), **fields)))
    assert found == list(FORMATS.items())


def random_matrix(form, rows, columns):
    """Its layout, its parts and its values."""
    layout = QuantizedLayout(form, rows, columns)
    if layout.format.is_float:
        random = np.random.default_rng(0)
        parts = layout.pack(random.standard_normal((rows, columns)) * 2.0 ** random.integers(-24, 1, (rows, columns)))
        values = layout.unpack(parts)
    else:
        blocks = random_blocks(layout)
        parts, values = layout.of_blocks(blocks), blocks.values(layout.format)[:, :columns]
    return layout, [Constant(part)() for part in parts.values()], values


@pytest.mark.parametrize("form", FORMATS)
def test_every_kernel_unpacks_the_exact_values(backend, form):
    (layout, parts, values), job = random_matrix(form, 37, 551), new_job([1])
    job.outputs = [
        quantized_embedding(layout, parts, f.to_int(f.arange(37))),
        QuantizedMatmul(layout, transposed=True)(job.leaf((37, 37), np.eye(37)), *parts),
        quantized_matmul(job.leaf((551, 551), np.eye(551)), layout, parts, False),
        quantized_matmul(job.leaf((11, 551), np.eye(551)[::55]), layout, parts, False),
    ]
    for result, expected in zip(job.run(backend), [values, values, values.T, values.T[::55]], strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("form", BLOCK_FORMS)
@pytest.mark.parametrize("columns", [13, 304, max(tuned("ROUNDED_DEPTH")) + 256])
def test_a_rounded_product_is_right_and_the_same_in_any_tile(backend, form, columns):
    layout, parts, _ = random_matrix(form, 83, columns)
    random = np.random.default_rng(0)
    x = random.integers(-63, 64, (TOKENS_IN_EVERY_TILE, columns)) * 2.0 ** random.integers(
        -2, 2, (TOKENS_IN_EVERY_TILE, 1)
    )
    x[:, ::64], x[:, 1::64] = 127 * 2, 0  # so that no code hangs on a division's last bit

    def job_for(x):
        job = new_job([len(x)])
        job.outputs = [quantized_matmul(job.leaf((TOKENS, columns), x), layout, parts, True)]
        return job

    (together,) = job_for(x).run(backend)
    assert largest_error([together], job_for(x).interpret()) < 1e-5
    for tokens in (slice(22, 23), slice(3, 6), slice(1, 8)):
        np.testing.assert_array_equal(job_for(x[tokens]).run(backend)[0], together[tokens])


@pytest.mark.parametrize("form", BLOCK_FORMS)
@pytest.mark.parametrize("tokens", [4, 20])
def test_no_sum_of_the_largest_codes_saturates(backend, form, tokens):
    layout, job = QuantizedLayout(form, 16, 256), new_job([tokens])
    codes = np.tile(np.array([[1, 1], [0, 0], [1, 0], [0, 1]], np.uint8) * (2**layout.format.bits - 1), (4, 128))
    parts = [Constant(part)() for part in layout.of_blocks(Blocks(codes, *random_blocks(layout)[1:])).values()]
    x = np.tile([[127.0, -127], [127, 0], [64, 63], [-64, -63]], (tokens // 4, 128))
    job.outputs = [quantized_matmul(job.leaf((TOKENS, 256), x), layout, parts, True)]
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("tokens", [1, 7, 2 * max(tuned("ROUNDED_SHARE")) + 7])
def test_threads_do_not_change_the_bits(backend, form, tokens):
    (layout, parts, _), job = random_matrix(form, 291, 768), new_job([tokens])
    x = job.noise((TOKENS, 768))
    job.outputs = [quantized_matmul(x, layout, parts, rounds) for rounds in {False, not layout.format.is_float}]
    job.outputs.append(QuantizedMatmul(layout, transposed=True)(job.outputs[0], *parts))
    alone, *others = (job.run(CpuBackend(threads, backend.instruction_set)) for threads in (1, 2, 7))
    np.testing.assert_equal(others, [alone, alone])


@pytest.mark.parametrize("form", FORMATS)
def test_in_half_precision_each_weight_is_rounded_once(backend, form):
    if not has_bf16(backend.instruction_set):
        pytest.skip("these kernels have no bf16 here")
    (layout, parts, values), job = random_matrix(form, 37, 807), new_job([1])
    job.outputs = [
        QuantizedMatmul(layout, transposed=True)(job.leaf((37, 37), np.eye(37)), *parts),
        quantized_matmul(job.leaf((807, 807), np.eye(807)), layout, parts, False),
    ]
    for result, expected in zip(
        job.run(CpuBackend(2, backend.instruction_set, "half")), [values, values.T], strict=True
    ):
        np.testing.assert_allclose(result, expected, rtol=2**-8)
