"""Lion (Chen and others, 2023): each value moves by the learning rate, against the sign of its smoothed gradient."""

from collections.abc import Mapping, Sequence

from uzaleat import ops
from uzaleat.optimizers import Optimizer, Parameter, Update


class Lion(Optimizer):
    beta1: float = 0.9  # the momentum's share in a step's direction
    beta2: float = 0.95  # the share of the momentum that a step keeps; the paper's 0.99 stalls in a short run

    default_lr_factor = 0.3  # a sign is larger than AdamW's usual update

    def __post_init__(self) -> None:
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise ValueError("beta1 and beta2 must be at least 0, and below 1")

    def state(self, weight: Parameter) -> Mapping[str, Sequence[int]]:
        return {"momentum": weight.shape}

    def update(self, weight: Parameter, state: Mapping[str, ops.Tensor]) -> Update:
        direction = self.beta1 * state["momentum"] + (1 - self.beta1) * weight.grad
        sign = ops.less(0, direction) - ops.less(direction, 0)
        momentum = self.beta2 * state["momentum"] + (1 - self.beta2) * weight.grad
        return weight.value - weight.lr * (sign + weight.weight_decay * weight.value), {"momentum": momentum}
