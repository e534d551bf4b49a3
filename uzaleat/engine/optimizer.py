"""Gradient clipping and AdamW, as one plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.engine.device import Device
from uzaleat.engine.trace import Trace
from uzaleat.engine.weights import Weight
from uzaleat.graph import Tensor
from uzaleat.graph.ops.creation import zeros
from uzaleat.graph.ops.elementwise import maximum, sqrt, square
from uzaleat.graph.ops.leaves import Input, Variable
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.ops.updates import AdamW

MOMENTS = ("optimizer.mean.", "optimizer.variance.")


@dataclass(frozen=True)
class OptimizerSettings:
    beta1: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 0.0
    clip: float = 1.0  # 0: none


def gradient_name(weight: Weight) -> str:
    return f"gradient.{weight.name}"


def gradient_of(weight: Weight) -> Tensor:
    return Variable(gradient_name(weight), weight.shape)()


class Optimizer:
    def __init__(self, device: Device, trace: Trace, weights: Sequence[Weight], settings: OptimizerSettings) -> None:
        self._settings = settings
        squares = [sum_(square(gradient_of(weight)), None) for weight in weights]  # first, so a GPU can do all at once
        norm = sqrt(sum(squares, zeros([])))
        schedule = Input("schedule", (4,))()
        clip, divisor = settings.clip or math.inf, norm
        if device.backend.precision == "half":
            # AdamW divides the gradients by a norm that is over 1, so it takes the loss scale off as it clips.
            scale = Input("scale", ())()
            norm = norm / scale
            clip, divisor = 1.0, scale * maximum(norm * (1 / clip), 1)
        effects = []
        for weight in weights:
            op = AdamW(settings.beta1, settings.beta2, clip, weight.initial.lr, weight.initial.decay)
            moments = [Variable(prefix + weight.name, weight.shape)() for prefix in MOMENTS]
            effects.append(op.node(trace.tensors[weight.name], gradient_of(weight), *moments, schedule, divisor))
        self.program = device.load([norm], effects, {})

    def update(self, rate: float, step: int, loss_scale: float = 1.0) -> float:
        """Takes step number `step`, from 1, and clears the gradients. Returns their norm, before clipping."""
        settings = self._settings
        schedule = np.array([rate, settings.weight_decay, 1 - settings.beta1**step, 1 - settings.beta2**step])
        return float(self.program.run({"schedule": schedule, "scale": np.array(loss_scale)}, {})[0])
