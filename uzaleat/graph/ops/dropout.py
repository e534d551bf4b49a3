"""Dropout and noise. Each draw is a hash of the element's place, so no mask is kept, and results repeat."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from uzaleat.graph.ops.creation import full
from uzaleat.graph.ops.elementwise import abs_, log, sin, sqrt
from uzaleat.graph.ops.leaves import Input, require_float
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.shapes import Spec, fixed_size
from uzaleat.graph.tensor import Array, DecodeState, Gradients, Layout, Node, Op, Tensor

# The seed, the step, and the index in the whole batch of this run's first token.
RANDOM_STATE = Input("random", (3,), "int32")()


def _scramble(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return np.asarray(x ^ (x >> 16))


@dataclass(frozen=True)
class RandomOp(Op):
    """It takes a tensor and the random state, and draws for each of the tensor's elements."""

    per_token: int  # elements for each token; 0 if the tensor has no token axis
    salt: int = field(default=0, kw_only=True)  # tells a model's draws apart; the engine numbers them

    def infer(self, x: Tensor, random: Tensor) -> list[Spec]:
        return [Spec(x.shape)]

    def bits(self, x: Array, random: Array) -> Array:
        seed, step, first = random.astype(np.uint32).reshape(3, 1)
        key = _scramble(_scramble(_scramble(seed) + step) + np.uint32(self.salt))
        place = first * np.uint32(self.per_token) + np.arange(x.size, dtype=np.uint32)
        return _scramble(place * np.uint32(0x9E3779B1) ^ key).reshape(x.shape)


@dataclass(frozen=True)
class Dropout(RandomOp):
    rate: float

    reads = Layout.DENSE
    overwrites = (0,)

    @property
    def threshold(self) -> int:
        """An element whose hash is below this is dropped."""
        return int(self.rate * 2**32)

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [self(grad, node.inputs[1]), None]

    def for_inference(self, inputs: Sequence[Tensor], state: DecodeState | None) -> Tensor:
        return inputs[0]

    def reference(self, x: Array, random: Array) -> Array:
        return np.where(self.bits(x, random) >= self.threshold, x * (1 / (1 - self.rate)), 0)


@dataclass(frozen=True)
class Noise(RandomOp):
    """Uniform: the odd multiples of 2^-24 below 1, so never 0 or 1. Of the tensor, it takes only the shape."""

    reads = Layout.ANY

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [None, None]

    def for_inference(self, inputs: Sequence[Tensor], state: DecodeState | None) -> Tensor:
        return full(inputs[0].shape, 0.5)

    def reference(self, x: Array, random: Array) -> Array:
        return np.asarray((self.bits(x, random) >> 8 | 1) * 2.0**-24, x.dtype if x.dtype.kind == "f" else np.float32)


def _per_token(x: Tensor) -> int:
    return fixed_size(x.shape) if x.axis else 0


@public
def dropout(x: Tensor, rate: float) -> Tensor:
    """In training, zeroes a share `rate` of the values and scales the rest up. Otherwise, `x`."""
    require_float("dropout", x)
    if not 0 <= rate < 1:
        raise GraphError(f"dropout: the rate must be from 0 to below 1, not {rate}")
    return Dropout(_per_token(x), float(rate))(x, RANDOM_STATE) if rate else x


@public
def rand_like(x: Tensor) -> Tensor:
    """In training, uniform noise of the shape of `x`, above 0 and below 1, and new at each step. Otherwise, 0.5."""
    return Noise(_per_token(x))(x, RANDOM_STATE)


@public
def randn_like(x: Tensor) -> Tensor:
    """In training, standard normal noise of the shape of `x`, new at each step. Otherwise, 0."""
    return normal_from(rand_like(x), rand_like(x))


def normal_from(first: Tensor, second: Tensor) -> Tensor:
    """Box and Muller's transform of two uniform numbers. A GPU's logarithm of almost 1 may be just above 0."""
    return sqrt(2 * abs_(log(first))) * sin(math.tau * (second - 0.5))
