"""Stochastic gradient descent with momentum, and weight decay that is decoupled as AdamW's is."""

from collections.abc import Mapping, Sequence

from uzaleat import ops
from uzaleat.optimizers import Optimizer, Parameter, Update


class Sgd(Optimizer):
    momentum: float = 0.9

    default_lr_factor = 60

    def state(self, weight: Parameter) -> Mapping[str, Sequence[int]]:
        return {"velocity": weight.shape}

    def update(self, weight: Parameter, state: Mapping[str, ops.Tensor]) -> Update:
        velocity = self.momentum * state["velocity"] + weight.grad
        return weight.value * (1 - weight.lr * weight.weight_decay) - weight.lr * velocity, {"velocity": velocity}
