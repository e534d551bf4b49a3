"""Matmuls in bf16, on a CPU that has the instruction. tests/backends/emulated runs these on any other."""

import numpy as np
import pytest

from tests.engine.samples import built_in, random_batch
from tests.graph.cases import CASES
from tests.graph.cases.general import packed
from tests.graph.jobs import largest_error, new_job
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.cpu.library import has_bf16, instruction_sets
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.quantized import quantized_matmul
from uzaleat.graph.ops.views import transpose


@pytest.fixture(params=instruction_sets()[-2:])
def half(request):
    if not has_bf16(request.param):
        pytest.skip("this CPU has no bf16 instructions")
    return CpuBackend(2, request.param, "half")


def rounded(x):
    """To 8 significant bits, with ties away from zero."""
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.trunc(256 * fraction + np.copysign(0.5, x)), exponent - 8).astype(x.dtype)


def with_rounded(job):
    return {name: rounded(x) for name, x in job.values.items() if x.dtype.kind == "f"}


def test_products_of_what_bf16_holds_are_as_exact_as_in_fp32(half):
    for name in [name for name in CASES if name.startswith("matmul")]:
        job = CASES[name].job()
        job.values |= with_rounded(job)
        assert largest_error(job.run(half), job.interpret()) < 1e-5, name


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("tokens", "depth", "width"), [(53, 19, 37), (23, 1571, 19), (1571, 21, 19), (19, 50, 531)])
def test_every_operand_is_rounded_to_the_nearest(half, tokens, depth, width, transposed):
    job = new_job([tokens])
    x, w = job.noise((TOKENS, depth)), job.noise((width, depth) if transposed else (depth, width))
    job.outputs = [x @ (transpose(w) if transposed else w)]
    job.outputs += job.differentiate([x, w])[1]
    results = job.run(half)
    assert largest_error(results, job.interpret(with_rounded(job))) < 1e-5 < largest_error(results, job.interpret())


@pytest.mark.parametrize(("tokens", "depth", "width"), [(53, 19, 37), (23, 1571, 19), (19, 50, 1571), (19, 70, 531)])
def test_a_matrix_that_is_held_in_bf16_rounds_only_the_activations(half, tokens, depth, width):
    job = new_job([tokens])
    job.outputs = [quantized_matmul(x := job.noise((TOKENS, depth)), *packed("bf16", width, depth), False)]
    job.outputs += job.differentiate([x])[1]
    results = job.run(half)
    assert largest_error(results, job.interpret(with_rounded(job))) < 1e-5 < largest_error(results, job.interpret())


def test_threads_do_not_change_the_bits(half):
    job = CASES["matmul 1031x67x263"].job()
    one, three = (job.run(CpuBackend(threads, half.instruction_set, "half")) for threads in (1, 3))
    assert [x.tobytes() for x in one] == [x.tobytes() for x in three]


def test_training_follows_fp32(half):
    batch = random_batch([30, 30, 7])
    engines = built_in("gpt2", half), built_in("gpt2", CpuBackend(1))
    in_half, in_fp32 = ([engine.train_step(batch, 0.003) for _ in range(12)] for engine in engines)
    np.testing.assert_allclose(in_half, in_fp32, atol=0.01)
    assert in_half != in_fp32 and in_half[-1] < in_half[0] - 0.5
