"""AdamW with its two moments in 8 bits each."""

from dataclasses import dataclass

import numpy as np

from uzaleat.graph.ops.updates import AdamW
from uzaleat.graph.tensor import Array

BLOCK = 256  # elements that share their scales
_HALF = BLOCK // 2
_MAX_ROOT, _MAX_DIRECTION = 255, 127
_MIN_SCALE = np.float32(1e-30)


def quantized_shapes(elements: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of the codes, which are whole numbers, and of the scales."""
    blocks = -(-elements // BLOCK)
    return (blocks, _HALF), (blocks, 2)


def _dither(count: int, step: int, per_element: int, per_step: int) -> Array:
    """In [0, 1). Evenly spread over the steps, so that changes too small for a code add up to the right one."""
    turns = np.arange(count, dtype=np.uint32) * np.uint32(per_element) + np.uint32(step * per_step % 2**32)
    return np.asarray((turns >> 8) * 2.0**-24, np.float32).reshape(-1, BLOCK)


def pack(mean: Array, variance: Array, step: int, eps: float) -> tuple[Array, Array]:
    """The codes and the scales of flat moments.

    Kept are the variance's root, and the direction: the mean over that root plus `eps`. The direction is bounded, so
    a root that rounds to 0 cannot blow a step up. A code is the square root of a value's share of its block's largest,
    rounded at random. A word has elements j and j + 128 of a block in its halves, each a root below a direction.
    """
    mean, variance = (np.pad(x, (0, -len(x) % BLOCK)).reshape(-1, BLOCK) for x in (mean, variance))
    root = np.sqrt(variance)
    direction = mean / (root + eps)

    def coded(size: Array, most: int, dither: Array) -> tuple[Array, Array]:
        scale = np.maximum(size.max(1, keepdims=True), _MIN_SCALE)
        return np.minimum(most * np.sqrt(size / scale) + dither, most).astype(np.uint32), scale

    roots, root_scale = coded(root, _MAX_ROOT, _dither(root.size, step, 0x9E3779B1, 0xC13FA9A9))
    sizes, size_scale = coded(abs(direction), _MAX_DIRECTION, _dither(root.size, step, 0x85EBCA6B, 0x91E10DA5))
    halves = roots | sizes << 8 | (direction < 0).astype(np.uint32) << 15
    return (halves[:, :_HALF] | halves[:, _HALF:] << 16).view(np.int32), np.hstack([root_scale, size_scale])


def unpack(codes: Array, scales: Array, eps: float) -> tuple[Array, Array]:
    """The flat mean and variance, in whole blocks."""
    halves = np.hstack([codes, codes >> 16])
    root = scales[:, :1] * np.square((halves & _MAX_ROOT).astype(scales.dtype) / _MAX_ROOT)
    size = scales[:, 1:] * np.square((halves >> 8 & _MAX_DIRECTION).astype(scales.dtype) / _MAX_DIRECTION)
    return (np.where(halves >> 15 & 1, -size, size) * (root + eps)).ravel(), np.square(root).ravel()


@dataclass(frozen=True)
class QuantizedAdamW(AdamW):
    """It takes codes and scales in place of the two moments. A fifth entry of `schedule` is the step."""

    def reference(
        self, weight: Array, grad: Array, codes: Array, scales: Array, schedule: Array, norm: Array
    ) -> tuple[()]:
        mean, variance = (x[: weight.size].reshape(weight.shape) for x in unpack(codes, scales, self.eps))
        super().reference(weight, grad, mean, variance, schedule, norm)
        if np.isfinite(norm):
            codes[...], scales[...] = pack(mean.ravel(), variance.ravel(), int(schedule[4]), self.eps)
        return ()
