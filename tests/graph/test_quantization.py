"""The packed layout, which model files store, and what the ops on it mean. The op cases take it from there."""

import struct
import tracemalloc
from itertools import product

import numpy as np
import pytest
import torch

from tests.graph.cases import f
from tests.graph.cases.general import PACKED_PRODUCTS, packed
from tests.graph.jobs import new_job
from uzaleat.graph import TOKENS, GraphError
from uzaleat.graph.ops.leaves import Constant
from uzaleat.graph.ops.quantized import Quantize, QuantizedLayout, quantized_embedding, quantized_matmul
from uzaleat.graph.plan import Limits

FORMS = ["bf16", "int8"]


def matrix_of(rows, columns):
    return np.random.default_rng(columns).standard_normal((columns, rows), np.float32).T


def weight_in(data, layout, row, column):
    """Read from the bytes, as docs/model-file.md describes them."""
    panel, lane, blocks = row // 16, row % 16, -(-layout.columns // 64)
    if layout.form == "bf16":
        place = ((panel * -(-layout.columns // 2) + column // 2) * 16 + lane) * 4 + column % 2 * 2
        return struct.unpack("<f", b"\0\0" + data["codes"][place : place + 2])[0]
    code = data["codes"][((panel * blocks * 16 + column // 4) * 16 + lane) * 4 + column % 4]
    (scale,) = struct.unpack_from("<f", data["scales"], ((panel * blocks + column // 64) * 16 + lane) * 4)
    centre, factor = np.frombuffer(data["columns"], "<f4")[column :: layout.columns] if "columns" in data else (0, 1)
    return centre + factor * (code - 128) * scale


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(35, 131), (40, 5)])
def test_the_layout(form, shape):
    layout, matrix = QuantizedLayout(form, *shape), matrix_of(*shape)
    matrix[:, 1] = matrix[:, 1] / 10 + 1
    parts = layout.pack(matrix)
    assert {name: (part.shape, part.dtype) for name, part in parts.items()} == layout.parts
    data = {name: part.tobytes() for name, part in parts.items()}
    read = [weight_in(data, layout, *place) for place in product(*map(range, shape))]
    assert layout.unpack(parts).ravel().tolist() == np.float32(read).tolist()
    assert read == pytest.approx(matrix.ravel(), abs=0.02)


def test_bf16_rounds_as_torch_does():
    bits = np.random.default_rng(0).integers(2**32, size=(301, 1031), dtype=np.uint32)
    bits[0, :6] = 0x3F808000, 0x3F818000, 0x7F800000, 0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF
    layout, matrix = QuantizedLayout("bf16", 301, 1031), bits.view(np.float32)
    np.testing.assert_array_equal(layout.unpack(layout.pack(matrix)), torch.tensor(matrix).bfloat16().float())


def test_int8_is_within_half_a_step_of_its_own_block():
    layout, matrix = (
        QuantizedLayout("int8", 301, 1024),
        matrix_of(301, 1024) * np.float32(10) ** (np.arange(1024) // 64 - 8),
    )
    errors, sizes = (abs(x).reshape(301, -1, 64).max(-1) for x in (layout.unpack(layout.pack(matrix)) - matrix, matrix))
    assert (errors <= sizes / 253.8).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(1, 1), (17, 65), (2003, 190)])
def test_packing_again_changes_nothing(form, shape):
    layout, matrix = QuantizedLayout(form, *shape), matrix_of(*shape)
    matrix[3:4], matrix[5:6] = 0, 1e-42
    matrix[:, 7:8] = matrix[:, 7:8] / 100 - 2
    parts = layout.pack(matrix)
    np.testing.assert_equal(layout.pack(layout.unpack(parts)), parts)


@pytest.mark.parametrize("form", FORMS)
def test_converting_takes_little_memory_besides_its_result(form):
    layout, matrix = QuantizedLayout(form, 8192, 1024), matrix_of(8192, 1024)
    tracemalloc.start()
    try:
        parts = layout.pack(matrix)
        size = sum(part.nbytes for part in parts.values())
        assert tracemalloc.get_traced_memory()[1] < size + 2**22
        layout.unpack(parts)
        assert tracemalloc.get_traced_memory()[1] < size + matrix.nbytes + 2**22
    finally:
        tracemalloc.stop()
    assert size / matrix.nbytes == pytest.approx({"bf16": 1 / 2, "int8": 17 / 64}[form], rel=1e-3)


@pytest.mark.parametrize(("kind", "error"), [("bf16", 0.002), ("int8", 0.007), ("rounded", 0.011)])
def test_a_product_is_near_that_of_the_matrix(kind, error):
    (form, rounds), matrix, job = PACKED_PRODUCTS[kind], matrix_of(37, 203), new_job([29])
    layout, x = QuantizedLayout(form, 37, 203), job.noise((TOKENS, 203))
    parts = [Constant(part)() for part in layout.pack(matrix).values()]
    job.outputs = [quantized_matmul(x, layout, parts, rounds), x @ f.transpose(f.tensor(matrix))]
    ours, exact = job.interpret()
    assert np.linalg.norm(ours - exact) < error * np.linalg.norm(exact)


def test_a_head_bears_a_huge_activation_on_a_nearly_constant_column():
    """As GPT-2's last norm and tied embedding have."""
    matrix, job = matrix_of(2000, 128), new_job([29])
    matrix[:, 70] = matrix[:, 70] / 150 - 2
    layout, x = QuantizedLayout("int8", 2000, 128), job.noise((TOKENS, 128)) + f.tensor(500.0 * (np.arange(128) == 70))
    parts = [Constant(part)() for part in layout.pack(matrix).values()]
    job.outputs = [quantized_matmul(x, layout, parts, True), x @ f.transpose(f.tensor(matrix))]
    job.outputs += [quantized_embedding(layout, parts, f.to_int(f.arange(2000)))]
    ours, exact, rows = job.interpret()
    assert np.sqrt(np.mean(np.square(ours - exact))) < 0.02 * exact.std(1).mean()
    assert abs(rows - layout.unpack(layout.pack(matrix))).max() < 1e-6
    assert abs(rows - matrix).max() < 0.03


@pytest.mark.parametrize("value", [0, 3])
def test_a_tall_matrix_that_does_not_vary(value):
    layout = QuantizedLayout("int8", 100, 5)
    assert layout.unpack(layout.pack(np.full((100, 5), value, np.float32))) == pytest.approx(value, rel=1e-3)


def test_products_of_one_input_share_its_rounding():
    job = new_job([3])
    x = job.noise((TOKENS, 70))
    job.outputs = [quantized_matmul(x, *packed("int8", rows, 70), True) for rows in (5, 6, 7)]
    assert sum(isinstance(one.op, Quantize) for one in job.plan(Limits()).instructions) == 1


def test_a_rounded_product_refuses_a_gradient():
    job = new_job([3])
    x = job.noise((TOKENS, 70))
    job.outputs = [quantized_matmul(x, *packed("int8", 5, 70), True)]
    with pytest.raises(GraphError, match="has no gradient"):
        job.differentiate([x])


def test_what_does_not_fit_is_refused():
    x, (layout, parts) = f.ones([3, 70]), packed("int8", 5, 70)
    with pytest.raises(GraphError, match="matmul takes"):
        quantized_matmul(x[:, 1:], layout, parts, True)
    with pytest.raises(GraphError, match="only for a matrix of integers"):
        quantized_matmul(x, *packed("bf16", 5, 70), True)
    with pytest.raises(GraphError, match="has codes int32"):
        quantized_matmul(x, QuantizedLayout("int8", 17, 70), parts, False)
    with pytest.raises(GraphError, match="has codes int32"):
        quantized_embedding(layout, parts[:1], f.to_int(x))
    with pytest.raises(GraphError, match="whole-number ids"):
        quantized_embedding(layout, parts, x)
    with pytest.raises(ValueError, match="expected a matrix of shape"):
        layout.pack(matrix_of(70, 5))
