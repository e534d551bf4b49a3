"""Sparsemax, from Martins and Astudillo, "From Softmax to Sparsemax" (2016)."""

import numpy as np

from uzaleat import ops


class Sparsemax(ops.PackOp):
    """Probabilities along the last axis, most of them exactly 0: the nearest ones to `x / temperature`."""

    temperature: float = 1.0

    kernel = "libsparsemax.so:sparsemax_rows"
    shader = "sparsemax.spv"

    def width(self, x: ops.Tensor) -> int:
        if not self.temperature > 0:
            raise ValueError(f"the temperature must be above 0, not {self.temperature}")
        return x.shape[-1]

    def numpy(self, x: np.ndarray) -> np.ndarray:
        z = (x - x.max(1, keepdims=True)) / self.temperature
        falling = -np.sort(-z, axis=1)
        thresholds = (falling.cumsum(1) - 1) / np.arange(1, x.shape[1] + 1)  # if only the largest so many were kept
        return np.maximum(z - thresholds.max(1, keepdims=True), 0)

    def gradient(self, grad: ops.Tensor, result: ops.Tensor, x: ops.Tensor) -> list[ops.Tensor]:
        kept = result > 0
        mean = ops.sum(grad * kept, keepdims=True) / ops.sum(kept, keepdims=True)
        return [kept * (grad - mean) / self.temperature]
