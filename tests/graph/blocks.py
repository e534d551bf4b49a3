"""Matrices in any format of blocks, with every number drawn at random."""

import numpy as np

from uzaleat.graph.formats import FORMATS, Blocks

BLOCK_FORMS = [form for form, format in FORMATS.items() if not format.is_float]


def random_blocks(layout, seed=0):
    """Its weights are up to about 1. A tenth of its floats are subnormal in fp16, as many are in real files."""
    format, random = layout.format, np.random.default_rng(seed)
    largest = max(map(abs, format.table or [2**format.bits]))
    fields = {"codes": random.integers(2**format.bits, size=(layout.rows, layout.blocks * format.block), dtype="u1")}
    for name, (_, length, bits) in format.fields.items():
        shape = layout.rows, layout.blocks * length
        if bits <= 8:
            fields[name] = random.integers(2**bits, size=shape, dtype="u1")
        else:
            size = 2.0**-format.factor_bits / (largest if name == "scales" else 1)
            sizes = np.where(random.random(shape) < 0.1, 2.0**-16, size)
            fields[name] = (random.uniform(-1, 1, shape) * sizes).astype(f"f{bits // 8}")
    return Blocks(**fields)
