"""One function, three times over: in NumPy alone, with a C kernel, and with a shader too."""

import numpy as np

from uzaleat import ops


class MixInNumpy(ops.PackOp):
    """`gain * tanh(x @ w) * scale + offset`, where `scale` has one number for each row."""

    gain: float
    offset: int = 0

    shared = ("w",)

    def width(self, x, w, scale):
        if len(w.shape) != 2 or (x.shape[-1], scale.shape[-1]) != (w.shape[0], 1):
            raise ValueError("it takes x [..., K], w [K, N] and scale [..., 1]")
        return w.shape[1]

    def numpy(self, x, w, scale):
        return self.gain * np.tanh(x @ w) * scale + self.offset

    def gradient(self, grad, result, x, w, scale):
        bent = ops.tanh(x @ w)
        inner = grad * self.gain * scale * (1 - bent * bent)
        for_each_row = ops.reshape(x, [*x.shape, 1]) * ops.reshape(inner, [*inner.shape[:-1], 1, w.shape[1]])
        return [inner @ ops.transpose(w), for_each_row, ops.sum(grad * bent, keepdims=True) * self.gain]

    @classmethod
    def example(cls, random, rows):
        shapes = {"x": (rows, 5), "w": (5, 3), "scale": (rows, 1)}
        return {"gain": 1.5} | {name: random.normal(size=shape) for name, shape in shapes.items()}


class MixInC(MixInNumpy):
    kernel = "libkernels.so:mix"


class MixInBoth(MixInC):
    shader = "mix.spv"
