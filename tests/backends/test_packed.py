"""Quantized matrices beyond the op cases: a stranger's bits, the extremes of the integer sums, and held memory."""

import numpy as np
import pytest

from tests.graph.cases import CASES, f
from tests.graph.cases.general import PACKED_PRODUCTS, packed
from tests.graph.jobs import largest_error, new_job
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.engine.head import PICKED
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.leaves import Constant, Input, Variable
from uzaleat.graph.ops.quantized import QuantizedLayout, QuantizedMatmul, quantized_embedding, quantized_matmul
from uzaleat.graph.ops.updates import add_to
from uzaleat.graph.planner import make_plan
from uzaleat.graph.rewrite import rewrite


def rounded(backend, x, layout, parts):
    job = new_job([len(x)])
    job.outputs = [quantized_matmul(job.leaf((TOKENS, x.shape[1]), x), layout, parts, True)]
    return job.run(backend)[0]


def test_a_rounded_token_gives_the_same_bits_among_any_others(backend):
    x, matrix = np.random.default_rng(0).standard_normal((41, 700)), packed("int8", 83, 700)
    x[::2] *= 1000
    together = rounded(backend, x, *matrix)
    for tokens in (slice(40, 41), slice(3, 6), slice(1, 10), slice(7, 26)):
        np.testing.assert_array_equal(rounded(backend, x[tokens], *matrix), together[tokens])


@pytest.mark.parametrize("tokens", [4, 20])
def test_the_largest_codes_sum_exactly(backend, tokens):
    """A pair of products must not saturate 16 bits. With steps and scales of 1, the result is the integer sum."""
    pairs = np.array([[127, -127], [127, 0], [64, 63], [-64, -63]] * (tokens // 4))
    weights = np.array([[255, 255], [0, 0], [255, 0], [0, 255]] * 16)
    x, weights = np.tile(pairs, 64), np.tile(weights, 64)
    words = weights.astype(np.uint8).view(np.int32).reshape(4, 16, 32).swapaxes(1, 2)
    parts = [Constant(words)(), Constant(np.ones((4, 2, 16), np.float32))()]
    result = rounded(backend, x * 1.0, QuantizedLayout("int8", 64, 128), parts)
    np.testing.assert_allclose(result, x @ (weights - 128).T, rtol=0, atol=0.25)


def test_even_activations_do_not_saturate(backend):
    layout = QuantizedLayout("int8", 16, 64)
    parts = [Constant(part)() for part in layout.pack(np.ones((16, 64))).values()]
    assert rounded(backend, np.ones((1, 64)), layout, parts) == pytest.approx(64, rel=0.01)


def test_rounding_keeps_zeros_and_hides_no_overflow(backend):
    x = np.zeros((4, 70))
    x[1, 69], x[2, 3], x[3, 17] = np.nan, np.nan, np.inf
    result = rounded(backend, x, *packed("int8", 5, 70))
    assert not result[0].any()
    assert not np.isfinite(result[1:]).any()


@pytest.mark.parametrize("kind", PACKED_PRODUCTS)
@pytest.mark.parametrize("tokens", [1, 19])
def test_any_bits_are_a_matrix(backend, kind, tokens):
    """Its padding too is noise, and in bf16 NaN. Only the exponents of the weights themselves are kept moderate."""
    (form, rounds), job = PACKED_PRODUCTS[kind], new_job([tokens])
    layout = QuantizedLayout(form, 21, 67)
    codes = job.rng.integers(2**32, size=layout.parts["codes"].shape, dtype=np.uint32)
    if form == "bf16":
        codes &= 0xBFFFBFFF
        codes[:, -1] |= 0xFFFF0000
        codes[-1, :, 5:] = 0xFFFFFFFF
    scales = job.rng.standard_normal((2, 2, 16), np.float32)
    scales[-1, :, 5:] = np.nan
    parts = [Constant(part)() for part in (codes.view(np.int32), scales)[: len(layout.parts)]]
    x = job.leaf((TOKENS, 67), job.rng.choice([-5.0, 0.0, 5.0], (tokens, 67)) * (np.arange(67) % 2))
    job.outputs = [quantized_matmul(x, layout, parts, rounds)]
    job.outputs += [] if rounds else job.differentiate([x])[1]
    job.outputs += [quantized_embedding(layout, parts, f.to_int(f.arange(21)))]
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


@pytest.mark.parametrize("form", ["bf16", "int8"])
def test_a_tied_head_in_chunks(backend, form):
    job, matrix = new_job([9], counts={PICKED: 23}), packed(form, 301, 37)
    bias, picks = job.noise((37,)), job.leaf((PICKED,), job.rng.integers(9, size=23))
    x = f.embedding(quantized_embedding(*matrix, job.leaf((TOKENS,), job.rng.integers(301, size=9))) * bias, picks)
    job.outputs = [f.cross_entropy(quantized_matmul(x * 0.1, *matrix, False), picks)]
    job.outputs += job.differentiate([bias])[1]
    assert largest_error(job.run(backend, (PICKED, 10)), job.interpret()) < 1e-5


@pytest.mark.parametrize("form", ["bf16", "int8"])
def test_under_recomputation(backend, form):
    job, matrix = new_job([9]), packed(form, 37, 37)
    bias = job.noise((37,))
    x = job.noise((TOKENS, 37))
    for _ in range(6):
        x = f.tanh(quantized_matmul(x + bias, *matrix, False) * 0.1)
    job.outputs = [x]
    job.effects = add_to(job.leaf((37,), np.zeros(37), Variable), *job.differentiate([bias])[1])
    plan = make_plan(job.outputs, job.effects, job.counts, backend.limits, recomputes=True)
    assert sum(isinstance(one.op, QuantizedMatmul) for one in plan.instructions) > 12
    variables = {name: backend.allocate((37,), "float32") for name in plan.variables}
    results = backend.load(plan, variables).run(job.values, job.counts)
    assert largest_error([*results, *(buffer.read() for buffer in variables.values())], job.interpret()) < 1e-5


def barely_aligned(values):
    memory = np.empty(values.size + 16, values.dtype)
    copy = memory[(4 - memory.ctypes.data) % 64 // 4 :][: values.size].reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize(
    "name",
    [
        "matmul 1x401x1031",
        "matmul 1031x67x263",
        "matmul of 5 by a transpose",
        "embedding of many",
        "layer_norm of width 263",
        "expert_matmul by 49x65",
        *(f"{kind} matmul {size}" for kind in PACKED_PRODUCTS for size in ("1x577x301", "17x70x149")),
        "int8 embedding 37x67",
    ],
)
def test_held_values_need_only_four_bytes_of_alignment(backend, name):
    job = CASES[name].job()
    expected, held = job.interpret(), {}

    def as_variable(node, inputs):
        (y,), op = node.outputs[:1], node.op
        if y.axis or not isinstance(op, Constant | Input):
            return None
        name = str(len(held))
        held[name] = backend.hold(barely_aligned(op.array if isinstance(op, Constant) else job.values[op.name]))
        return [Variable(name, y.shape, y.dtype)()]

    job.outputs, _ = rewrite(job.outputs, [], as_variable)
    assert held
    assert largest_error(backend.load(job.plan(backend.limits), held).run(job.values, job.counts), expected) < 1e-5


@pytest.mark.parametrize("host", [CpuBackend, ReferenceBackend])
def test_the_host_holds_the_memory_itself(host):
    values = np.zeros((3, 5), np.int32)
    host().hold(values).write_part(4, np.array([7, 8]))
    assert values.ravel()[3:7].tolist() == [0, 7, 8, 0]


@pytest.mark.parametrize(
    "values", [np.zeros(3), np.zeros((3, 5), np.float32).T, np.zeros(9, np.uint8)[1:].view(np.int32)]
)
def test_what_kernels_cannot_read_is_not_held(backend, values):
    with pytest.raises(ValueError, match="dense, aligned float32 or int32"):
        backend.hold(values)


@pytest.mark.parametrize("kind", PACKED_PRODUCTS)
@pytest.mark.parametrize("tokens", [1, 3, 23])
def test_ranges_of_rows_are_joined_and_cut_in_place(backend, kind, tokens):
    (form, rounds), job = PACKED_PRODUCTS[kind], new_job([tokens])
    x = job.leaf((TOKENS, 75), job.rng.choice([-5.0, 0.0, 5.0], (tokens, 75)) * (np.arange(75) % 2))
    x = x if rounds else x[:, 3:70]
    products = [quantized_matmul(x, *packed(form, rows, x.shape[-1]), rounds) for rows in (19, 32, 5)]
    job.outputs = [f.concat(products, -1)]
    job.outputs += [] if rounds else job.differentiate([x])[1]
    steps = [one for one in job.plan(backend.limits).instructions if isinstance(one.op, QuantizedMatmul)]
    assert {(one.inputs if one.op.transposed else one.outputs)[0].strides[0] for one in steps} == {56}
    assert largest_error(job.run(backend), job.interpret()) < 1e-5
