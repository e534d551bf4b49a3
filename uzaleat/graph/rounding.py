"""Quantization proper: from rows of numbers to the blocks of a format that are nearest to them."""

import numpy as np

from uzaleat.graph.formats import Blocks, Format
from uzaleat.graph.tensor import Array


def _divided(x: Array, by: Array) -> Array:
    return np.asarray(x / np.where(by, by, np.inf), np.float32)


def _extreme(x: Array) -> Array:
    """Along the last axis, the value that is farthest from zero."""
    return np.take_along_axis(x, abs(x).argmax(-1)[..., None], -1)[..., 0]


def _in_factors(wanted: Array, format: Format) -> tuple[Array, Array]:
    """A float for each block and a factor for each group, whose products are near these."""
    wanted, zero = wanted.reshape(len(wanted), -1, format.block // format.group), format.factor_zero
    most = 2**format.factor_bits - 1
    floats = (_extreme(wanted) / (-zero or most)).astype(np.float16)
    factors = (np.rint(_divided(wanted, floats[..., None])) + zero).clip(0, most)
    return floats, factors.astype(np.uint8).reshape(len(wanted), -1)


def _int8(rows: Array, format: Format) -> Blocks:
    blocks = rows.reshape(len(rows), -1, format.group)
    # Scales keep 11 bits, so that weights which were unpacked, with a rounding error, give the same scales again.
    fractions, exponents = np.frexp(abs(blocks).max(-1) / np.float32(format.zero - 1))
    scales = np.ldexp(np.rint(fractions * 2**11), exponents - 11)
    scales[scales < np.finfo(np.float32).tiny] = 0  # kernels take subnormal numbers as zero
    codes = np.rint(_divided(blocks, scales[..., None])) + format.zero
    return Blocks(codes.astype(np.uint8).reshape(rows.shape), scales)


@np.errstate(all="ignore")
def rounded(rows: Array, format: Format) -> Blocks:
    """Of fp32 rows that are whole blocks long."""
    if format.scale_bits == 32:
        return _int8(rows, format)
    groups = rows.reshape(len(rows), -1, format.group)
    levels = np.array(format.table or range(-format.zero, 2**format.bits - format.zero), np.float32)
    lows = np.minimum(groups.min(-1), 0) if format.has_minimum else None
    wanted = _extreme(groups) / levels[0] if lows is None else (groups.max(-1) - lows) / levels[-1]
    (scales, factors), (minima, minimum_factors) = (
        (None, None) if x is None else _in_factors(x, format) if format.factor_bits else (x.astype(np.float16), None)
        for x in (wanted, lows)
    )
    assert scales is not None
    blocks = Blocks(rows, scales, minima, factors, minimum_factors)
    steps, offsets = blocks.steps(format)
    scaled = _divided(groups if offsets is None else groups - offsets[..., None], steps[..., None])
    codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, scaled)
    return blocks._replace(codes=codes.astype(np.uint8).reshape(rows.shape))
