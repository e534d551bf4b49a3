"""Matrices in any format of blocks, with every number drawn at random."""

import numpy as np

from uzaleat.graph.formats import FORMATS, Blocks

BLOCK_FORMS = [form for form, format in FORMATS.items() if not format.is_float]


def random_blocks(layout, seed=0):
    return Blocks.drawn(layout.format, layout.rows, layout.blocks, np.random.default_rng(seed))
