"""Dropout. Its mask is a hash of the element's place, so nothing is kept for the gradient and results repeat."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
class Dropout(Op):
    rate: float
    per_token: int  # elements for each token; 0 if the tensor has no token axis
    salt: int = 0  # tells a model's dropouts apart; the engine numbers them

    reads = Layout.DENSE
    overwrites = (0,)

    @property
    def threshold(self) -> int:
        """An element whose hash is below this is dropped."""
        return int(self.rate * 2**32)

    def infer(self, x: Tensor, random: Tensor) -> list[Spec]:
        return [Spec(x.shape)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [self(grad, node.inputs[1]), None]

    def for_inference(self, inputs: Sequence[Tensor], state: DecodeState | None) -> Tensor:
        return inputs[0]

    def reference(self, x: Array, random: Array) -> Array:
        seed, step, first = random.astype(np.uint32).reshape(3, 1)
        key = _scramble(_scramble(_scramble(seed) + step) + np.uint32(self.salt))
        place = first * np.uint32(self.per_token) + np.arange(x.size, dtype=np.uint32)
        kept = _scramble(place * np.uint32(0x9E3779B1) ^ key) >= self.threshold
        return np.where(kept.reshape(x.shape), x * (1 / (1 - self.rate)), 0)


@public
def dropout(x: Tensor, rate: float) -> Tensor:
    """In training, zeroes a share `rate` of the values and scales the rest up. Otherwise, `x`."""
    require_float("dropout", x)
    if not 0 <= rate < 1:
        raise GraphError(f"dropout: the rate must be from 0 to below 1, not {rate}")
    return Dropout(float(rate), fixed_size(x.shape) if x.axis else 0)(x, RANDOM_STATE) if rate else x
