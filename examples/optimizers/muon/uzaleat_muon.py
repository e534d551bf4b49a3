"""Muon (Jordan and others, 2024): momentum, made orthogonal. It is for the hidden matrices, and AdamW has the rest."""

from collections.abc import Mapping, Sequence

from uzaleat import ops
from uzaleat.optimizers import AdamW, Parameter, Update

A, B, C = 3.4445, -4.775, 2.0315  # the polynomial that pushes singular values towards 1
ADAMW_RMS = 0.2  # the usual size of its update; to match it lets both share one learning rate (Liu and others, 2025)


class Muon(AdamW):
    momentum: float = 0.95
    iterations: int = 5

    def state(self, weight: Parameter) -> Mapping[str, Sequence[int]]:
        return {"momentum": weight.shape} if weight.role == "matrix" else super().state(weight)

    def update(self, weight: Parameter, state: Mapping[str, ops.Tensor]) -> Update:
        if weight.role != "matrix":
            return super().update(weight, state)
        momentum = self.momentum * state["momentum"] + weight.grad
        direction = self.orthogonalized(weight.grad + self.momentum * momentum)  # Nesterov's look ahead
        change = ADAMW_RMS * max(weight.shape) ** 0.5 * direction + weight.weight_decay * weight.value
        return weight.value - weight.lr * change, {"momentum": momentum}

    def orthogonalized(self, x: ops.Tensor) -> ops.Tensor:
        """The Newton-Schulz iteration, with the Gram matrix on the shorter side."""
        is_tall = x.shape[0] > x.shape[1]
        x = x / (ops.sqrt(ops.sum(ops.square(x), None)) + 1e-7)
        for _ in range(self.iterations):
            gram = ops.transpose(x) @ x if is_tall else x @ ops.transpose(x)
            polynomial = B * gram + C * (gram @ gram)
            x = A * x + (x @ polynomial if is_tall else polynomial @ x)
        return x
