"""Each of these has one mistake."""

import numpy as np

from samples.good import MixInBoth, MixInNumpy
from uzaleat import ops


class _Twice(ops.PackOp):
    def width(self, x):
        return x.shape[-1]

    def numpy(self, x):
        return 2 * x


class NoGradient(_Twice):
    pass


class NoSubclass:
    pass


class NoWidth(ops.PackOp):
    def numpy(self, x):
        return x


class NumberAsParameter(_Twice):
    def numpy(self, x, factor=2):
        return factor * x


class TooManyTensors(_Twice):
    def numpy(self, a, b, c, d, e, f, g, h):
        return a


class AllShared(_Twice):
    shared = ("x",)


class TextField(_Twice):
    mode: str = "fast"


class KernelUnnamed(_Twice):
    kernel = "libkernels.so"


class ZeroWidth(_Twice):
    def width(self, x):
        return 0


class WrongShape(_Twice):
    def numpy(self, x):
        return x[:, 1:]


class Raises(_Twice):
    def numpy(self, x):
        return x[len(x)]


class Interrupted(_Twice):
    def numpy(self, x):
        raise KeyboardInterrupt


class WritesItsInput(_Twice):
    def numpy(self, x):
        x *= 2
        return x


class LibraryMissing(_Twice):
    kernel = "libabsent.so:twice"


class FunctionMissing(_Twice):
    kernel = "libkernels.so:absent"


class Crashes(_Twice):
    kernel = "libkernels.so:crash"


class ShaderMissing(_Twice):
    shader = "absent.spv"


class ShaderUncompiled(_Twice):
    shader = "mix.comp"


class ShaderOfAnother(_Twice):
    shader = "mix.spv"


class GradientNoList(_Twice):
    def gradient(self, grad, result, x):
        return 2 * grad


class GradientMisshapen(_Twice):
    def gradient(self, grad, result, x):
        return [ops.sum(grad)]


class GradientWrong(_Twice):
    def gradient(self, grad, result, x):
        return [2.1 * grad]


class KernelWrong(_Twice):
    kernel = "libkernels.so:twice_but_the_last"


class MixesRows(_Twice):
    def numpy(self, x):
        return x - x.mean(0)


class NotFinite(_Twice):
    def numpy(self, x):
        return np.log(x)


class ExampleUnsuited(MixInNumpy):
    @classmethod
    def example(cls, random, rows):
        return super().example(random, rows) | {"gain": 1.0, "scale": np.ones((rows, 2))}


class ShaderWrong(MixInBoth):
    kernel = None

    def numpy(self, x, w, scale):
        return super().numpy(x, w, scale) + 0.01
