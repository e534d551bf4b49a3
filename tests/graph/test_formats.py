"""The formats of blocks. Their values are compared with the gguf package's in tests/interop."""

import numpy as np
import pytest

from tests.graph.blocks import BLOCK_FORMS, random_blocks
from uzaleat.graph.formats import FORMATS
from uzaleat.graph.quantization import QuantizedLayout


def weight_in(parts, layout, row, column):
    """Read from the bits, as docs/model-file.md describes them."""
    format, (block, column) = layout.format, divmod(column, layout.format.block)
    codes, scales = (
        part[row // 16, :, row % 16].copy().view("<u4").reshape(layout.blocks, -1)[block] for part in parts.values()
    )
    code = below = 0
    for bits in format.planes:
        word = int(codes[(format.block * below + column * bits) // 32])
        code |= (word >> column % 4 * 8 + column // 4 * bits % 8) % 2**bits << below
        below += bits
    string, numbers = int.from_bytes(scales.tobytes(), "little"), {"minima": 0, "factors": 1, "minimum_factors": 1}
    for name, (_, length, bits) in format.fields.items():
        number = (string >> column * length // format.block * bits) % 2**bits
        numbers[name] = number if bits <= 8 else float(np.array(number, f"u{bits // 8}").view(f"f{bits // 8}"))
        string >>= length * bits
    level = format.table[code] if format.table else code - format.zero
    step = numbers["scales"] * (numbers["factors"] - format.factor_zero)
    return np.float32(step * level + numbers["minima"] * numbers["minimum_factors"])


@pytest.mark.parametrize("form", BLOCK_FORMS)
def test_the_layout_keeps_every_number(form):
    layout = QuantizedLayout(form, 19, 512)
    parts = layout.of_blocks(blocks := random_blocks(layout))
    assert {name: (part.shape, part.dtype) for name, part in parts.items()} == layout.parts
    for before, after in zip(blocks, layout.blocks_in(parts), strict=True):
        np.testing.assert_array_equal(before, None if after is None else after[:19])
    for row in (0, 18):
        assert [weight_in(parts, layout, row, column) for column in range(512)] == layout.unpack(parts)[row].tolist()


@pytest.mark.parametrize("form", FORMATS)
def test_a_stored_matrix_gives_any_rows_and_keeps_its_bits(form):
    layout = QuantizedLayout(form, 1100, 256)
    parts = layout.pack(np.random.default_rng(0).standard_normal((1100, 256), np.float32))
    stored, whole = layout.holding(parts), layout.unpack(parts)
    for rows in (slice(0, 1), slice(15, 17), slice(500, 1100), slice(1099, None)):
        np.testing.assert_array_equal(stored[rows], whole[rows])
    np.testing.assert_equal(layout.pack(stored), parts)
