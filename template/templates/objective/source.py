"""Focal loss (Lin and others, 2017): a token counts for less, the better the model already predicts it."""

from uzaleat import ops
from uzaleat.objectives import NextToken

FLOOR = 1e-6  # a power below 1 has no gradient at 0


class Focal(NextToken):
    gamma: float = 1.0  # 0 gives plain cross-entropy

    def __post_init__(self) -> None:
        if self.gamma < 0:
            raise ValueError("gamma cannot be negative")

    def loss(self, logits: ops.Tensor, targets: ops.Tensor) -> ops.Tensor:
        nats = ops.cross_entropy(logits, targets)
        return ops.pow(ops.maximum(1 - ops.exp(-nats), FLOOR), self.gamma) * nats
