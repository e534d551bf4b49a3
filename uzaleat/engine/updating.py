"""Gradient clipping and the optimiser's update of every weight, as one plan."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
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
from uzaleat.graph.ops.updates import Assign, assign
from uzaleat.graph.rewrite import Rewrite
from uzaleat.graph.shapes import DType, check_shape, show
from uzaleat.graph.tensor import Node, nodes_behind
from uzaleat.optimizers import AdamW, Optimizer, Parameter
from uzaleat.optimizers.base import STEP, Clipping, WholeNumbers, gradient_name

_NO_CLIPPING = Clipping(math.inf, zeros([]), zeros([]))


@dataclass(frozen=True)
class OptimizerSettings:
    optimizer: Optimizer = field(default_factory=AdamW)
    weight_decay: float = 0.0
    clip: float = 1.0  # 0: none
    even_rates: bool = False  # a model's factors on the rate suit its first values, and not trained weights


def gradient_of(weight: Weight) -> Tensor:
    return Variable(gradient_name(weight.name), weight.shape)()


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
                if isinstance(shape, Tensor):
                    raise GraphError(f"expected the shape of `{key}`, and not a tensor; it starts as zeros")
                check_shape(tuple(shape))
                dtype: DType = "int32" if isinstance(shape, WholeNumbers) else "float32"
                holders[key] = Holder(f"optimizer.{key}.{name}", tuple(shape), dtype)
        yield parameter, holders


class Updater:
    def __init__(
        self, device: Device, trace: Trace, weights: Sequence[Weight], settings: OptimizerSettings, bits: int
    ) -> None:
        self._device, self._settings, optimizer = device, settings, settings.optimizer
        squares = [sum_(square(gradient_of(weight)), None) for weight in weights]  # first, so a GPU can do all at once
        norm = sqrt(sum(squares, zeros([])))
        limit, divisor = settings.clip or math.inf, norm
        if device.backend.precision == "half":
            # Gradients are divided by a norm that is over 1, which takes the loss scale off as it clips.
            scale = Input("scale", ())()
            norm = norm / scale
            limit, divisor = 1.0, scale * maximum(norm * (1 / limit), 1)
        clipping = Clipping(limit, divisor, minimum(limit / (divisor + 1e-6), 1))
        is_finite, effects, stores = less(norm, math.inf), [], []
        for weight, holders in states_of(trace, weights, settings, bits, clipping):
            state = {key: Variable(*holder)() for key, holder in holders.items()}
            with optimizer._blamed("update"):
                update = optimizer.update(weight, dict(state))
                if isinstance(update, Node):
                    effects.append(update)
                else:
                    stores.append(_stores(weight, state, _checked(weight, state, update), is_finite))
        # Each stage of all weights before the next, since a GPU runs side by side the kernels that share nothing.
        effects += [effect for stage in zip(*stores, strict=True) for part in stage for effect in part]
        self.program = device.load([norm], effects, {})

    def update(self, rate: float, step: int, loss_scale: float = 1.0) -> float:
        """Takes step number `step`, from 1, and clears the gradients. Returns their norm, before clipping."""
        self._device.changed()
        numbers = rate, self._settings.weight_decay, step
        feeds = {STEP.name: np.array(numbers), "scale": np.array(loss_scale)}
        return float(self.program.run(feeds | self._settings.optimizer._feeds(*numbers), {})[0])


def _checked(weight: Parameter, state: dict[str, Tensor], update: object) -> list[Tensor]:
    """The next weight, and then each next state."""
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
    return [new for _, new in news.values()]


def _stores(weight: Parameter, state: dict[str, Tensor], news: list[Tensor], is_finite: Tensor) -> Iterator[list[Node]]:
    """The effects of an update, in three stages. Nothing but the gradient changes if that is not finite.

    Nodes run in the order in which they are made. So the values are made again, in an order that lets each take its
    variable's place at once: the state and then the weight from that, or the weight first if it reads the old state.
    """
    own, *states = pairs = list(zip([weight.value, *state.values()], news, strict=True))

    def remade(new: Tensor, known: Mapping[Tensor, Tensor]) -> Tensor:
        by_node = {old.node: [other] for old, other in known.items() if old.node.inputs and len(old.node.outputs) == 1}
        return Rewrite([new.node], lambda node, inputs: by_node.get(node))[new]

    reads = nodes_behind([remade(own[1], {new: zeros(new.shape) for _, new in states}).node])
    reads_old_state = any(node.op == old.node.op for old, _ in states for node in reads)
    stored: dict[Tensor, Tensor] = {}  # by variable
    for stage in ([own], states) if reads_old_state else (states, [own]):
        known = {new: stored[old] for old, new in pairs if old in stored}
        stored |= {old: where(is_finite, remade(new, known), old) for old, new in stage}
        yield [Assign().node(*pair) for pair in stored.items()] if stage and len(stored) == len(pairs) else []
    yield assign([weight.raw_grad], [zeros(weight.shape)])
