"""Gradient clipping and AdamW, as one plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.engine.device import Device
from uzaleat.engine.trace import Trace
from uzaleat.engine.weights import Holder, Weight
from uzaleat.graph import Tensor
from uzaleat.graph.ops.creation import zeros
from uzaleat.graph.ops.elementwise import maximum, sqrt, square
from uzaleat.graph.ops.leaves import Input, Variable
from uzaleat.graph.ops.quantized_adamw import QuantizedAdamW, quantized_shapes
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.ops.updates import AdamW

MIN_QUANTIZED = 4096  # elements; smaller weights, such as biases and gains, keep their moments in 32 bits


@dataclass(frozen=True)
class OptimizerSettings:
    beta1: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 0.0
    clip: float = 1.0  # 0: none
    even_rates: bool = False  # a model's factors on the rate suit its first values, and not trained weights


def gradient_name(weight: Weight) -> str:
    return f"gradient.{weight.name}"


def gradient_of(weight: Weight) -> Tensor:
    return Variable(gradient_name(weight), weight.shape)()


def moments_of(weight: Weight, bits: int) -> tuple[Holder, Holder]:
    """The two variables in which the optimiser remembers a weight's gradients."""
    name, elements = weight.name, math.prod(weight.shape)
    if bits == 32 or elements < MIN_QUANTIZED:
        return Holder(f"optimizer.mean.{name}", weight.shape), Holder(f"optimizer.variance.{name}", weight.shape)
    codes, scales = quantized_shapes(elements)
    return Holder(f"optimizer.codes.{name}", codes, "int32"), Holder(f"optimizer.scales.{name}", scales)


class Optimizer:
    def __init__(
        self, device: Device, trace: Trace, weights: Sequence[Weight], settings: OptimizerSettings, bits: int
    ) -> None:
        self._settings = settings
        squares = [sum_(square(gradient_of(weight)), None) for weight in weights]  # first, so a GPU can do all at once
        norm = sqrt(sum(squares, zeros([])))
        schedule = Input("schedule", (5,))()
        clip, divisor = settings.clip or math.inf, norm
        if device.backend.precision == "half":
            # AdamW divides the gradients by a norm that is over 1, so it takes the loss scale off as it clips.
            scale = Input("scale", ())()
            norm = norm / scale
            clip, divisor = 1.0, scale * maximum(norm * (1 / clip), 1)
        effects, own = [], {weight.name for weight in trace.own_weights}
        for weight in weights:
            moments = [Variable(*moment)() for moment in moments_of(weight, bits)]
            kind = QuantizedAdamW if moments[0].dtype == "int32" else AdamW
            factor = 1.0 if settings.even_rates and weight.name in own else weight.initial.lr
            op = kind(settings.beta1, settings.beta2, clip, factor, weight.initial.decay)
            effects.append(op.node(trace.tensors[weight.name], gradient_of(weight), *moments, schedule, divisor))
        self.program = device.load([norm], effects, {})

    def update(self, rate: float, step: int, loss_scale: float = 1.0) -> float:
        """Takes step number `step`, from 1, and clears the gradients. Returns their norm, before clipping."""
        settings = self._settings
        corrections = 1 - settings.beta1**step, 1 - settings.beta2**step
        schedule = np.array([rate, settings.weight_decay, *corrections, step % 2**24])
        return float(self.program.run({"schedule": schedule, "scale": np.array(loss_scale)}, {})[0])
