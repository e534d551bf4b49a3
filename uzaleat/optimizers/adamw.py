"""AdamW (Loshchilov and Hutter, 2019), on fused kernels, with its moments in 32 or 8 bits."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec
import numpy as np

from uzaleat.graph import Tensor
from uzaleat.graph.ops import updates
from uzaleat.graph.ops.leaves import Input
from uzaleat.graph.ops.quantized_adamw import QuantizedAdamW, quantized_shapes
from uzaleat.graph.tensor import Array
from uzaleat.optimizers.base import Optimizer, Parameter, Update, WholeNumbers

MIN_QUANTIZED = 4096  # elements; smaller weights, such as biases and gains, keep their moments in 32 bits

Decay = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class AdamW(Optimizer):
    beta1: Decay = 0.9
    beta2: Decay = 0.95

    def state(self, weight: Parameter) -> Mapping[str, Sequence[int]]:
        if weight.state_bits == 32 or math.prod(weight.shape) < MIN_QUANTIZED:
            return {"mean": weight.shape, "variance": weight.shape}
        codes, scales = quantized_shapes(math.prod(weight.shape))
        return {"codes": WholeNumbers(codes), "scales": scales}

    def update(self, weight: Parameter, state: Mapping[str, Tensor]) -> Update:
        kernel = QuantizedAdamW if "codes" in state else updates.AdamW
        op = kernel(self.beta1, self.beta2, weight.clipping.limit, weight.lr_factor, weight.decays)
        moments = [state[name] for name in AdamW.state(self, weight)]
        return op.node(weight.value, weight.raw_grad, *moments, Input("schedule", (5,))(), weight.clipping.norm)

    def _feeds(self, rate: float, weight_decay: float, step: int) -> dict[str, Array]:
        corrections = 1 - self.beta1**step, 1 - self.beta2**step
        return {"schedule": np.array([rate, weight_decay, *corrections, step % 2**24])}
