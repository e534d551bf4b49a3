"""Gradient clipping and the optimiser's update of every weight, as one plan."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from uzaleat.engine.device import Device
from uzaleat.engine.trace import Trace
from uzaleat.engine.weights import Holder, Weight
from uzaleat.graph import GraphError, Tensor
from uzaleat.graph.ops.creation import zeros
from uzaleat.graph.ops.elementwise import less, maximum, minimum, sqrt, square, where
from uzaleat.graph.ops.leaves import Input, Variable
from uzaleat.graph.ops.leaves import Parameter as WeightOp
from uzaleat.graph.ops.reductions import sum_
from uzaleat.graph.ops.updates import assign
from uzaleat.graph.shapes import DType, check_shape, show
from uzaleat.graph.tensor import Node, nodes_behind
from uzaleat.optimizers import AdamW, Optimizer, Parameter
from uzaleat.optimizers.base import STEP, Clipping, WholeNumbers

_NO_CLIPPING = Clipping(math.inf, zeros([]), zeros([]))


@dataclass(frozen=True)
class OptimizerSettings:
    optimizer: Optimizer = field(default_factory=AdamW)
    weight_decay: float = 0.0
    clip: float = 1.0  # 0: none
    even_rates: bool = False  # a model's factors on the rate suit its first values, and not trained weights


def gradient_name(weight: Weight) -> str:
    return f"gradient.{weight.name}"


def gradient_of(weight: Weight) -> Tensor:
    return Variable(gradient_name(weight), weight.shape)()


def states_of(
    trace: Trace, weights: Sequence[Weight], settings: OptimizerSettings, bits: int, clipping: Clipping = _NO_CLIPPING
) -> Iterator[tuple[Parameter, dict[str, Holder]]]:
    """Each weight as the optimiser sees it, with the variables of its state."""
    own = {weight.name for weight in trace.own_weights}
    for weight in weights:
        name, factor = weight.name, 1.0 if settings.even_rates and weight.name in own else weight.initial.lr
        role = trace.roles.get(name.partition(":")[0]) or ("matrix" if len(weight.shape) == 2 else "other")
        role = "other" if role == "matrix" and min(weight.shape) == 1 else role
        parameter = Parameter(
            name, weight.shape, role, trace.tensors[name], factor, weight.initial.decay, bits, clipping
        )
        holders = {}
        with settings.optimizer._blamed("state"):
            for key, shape in settings.optimizer.state(parameter).items():
                if not re.fullmatch(r"\w+", key):
                    raise GraphError(f"a state's name must be one word, not {key!r}")
                check_shape(tuple(shape))
                dtype: DType = "int32" if isinstance(shape, WholeNumbers) else "float32"
                holders[key] = Holder(f"optimizer.{key}.{name}", tuple(shape), dtype)
        yield parameter, holders


class Updater:
    def __init__(
        self, device: Device, trace: Trace, weights: Sequence[Weight], settings: OptimizerSettings, bits: int
    ) -> None:
        self._settings, optimizer = settings, settings.optimizer
        squares = [sum_(square(gradient_of(weight)), None) for weight in weights]  # first, so a GPU can do all at once
        norm = sqrt(sum(squares, zeros([])))
        limit, divisor = settings.clip or math.inf, norm
        if device.backend.precision == "half":
            # Gradients are divided by a norm that is over 1, which takes the loss scale off as it clips.
            scale = Input("scale", ())()
            norm = norm / scale
            limit, divisor = 1.0, scale * maximum(norm * (1 / limit), 1)
        clipping = Clipping(limit, divisor, minimum(limit / (divisor + 1e-6), 1))
        is_finite, effects = less(norm, math.inf), []
        for weight, holders in states_of(trace, weights, settings, bits, clipping):
            state = {key: Variable(*holder)() for key, holder in holders.items()}
            with optimizer._blamed("update"):
                update = optimizer.update(weight, dict(state))
                effects += [update] if isinstance(update, Node) else _stores(weight, state, update, is_finite)
        self.program = device.load([norm], effects, {})

    def update(self, rate: float, step: int, loss_scale: float = 1.0) -> float:
        """Takes step number `step`, from 1, and clears the gradients. Returns their norm, before clipping."""
        numbers = rate, self._settings.weight_decay, step
        feeds = {STEP.name: np.array(numbers), "scale": np.array(loss_scale)}
        return float(self.program.run(feeds | self._settings.optimizer._feeds(*numbers), {})[0])


def _stores(weight: Parameter, state: dict[str, Tensor], update: object, is_finite: Tensor) -> list[Node]:
    """They also clear the gradient. Nothing else moves in a step whose gradients are not finite."""
    match update:
        case (Tensor() as value, dict() as new_state) if new_state.keys() == state.keys():
            news = {"the weight": (weight.value, value)} | {f"`{key}`": (state[key], new_state[key]) for key in state}
        case _:
            raise GraphError(f"expected the next weight and a dict with the keys {list(state)}, not {update!r:.80}")
    for what, (old, new) in news.items():
        if not isinstance(new, Tensor) or new.shape != old.shape:
            raise GraphError(f"for {weight.name}, {what} has shape {show(old.shape)}, and was given {new!r:.60}")
        ops = (node.op for node in nodes_behind([new.node]))
        if any(isinstance(op, WeightOp) and op != weight.value.node.op for op in ops):
            raise GraphError(f"the update of {weight.name} reads another weight; keep such tensors in its `state`")
    olds, values = zip(*((old, where(is_finite, new, old)) for old, new in news.values()), strict=True)
    return assign([*olds, weight.raw_grad], [*values, zeros(weight.shape)])
