"""Label smoothing (Szegedy and others, 2016): a share of each target's probability is spread over all tokens."""

from uzaleat import ops
from uzaleat.objectives import NextToken


class LabelSmoothing(NextToken):
    smoothing: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.smoothing < 1:
            raise ValueError("smoothing must be at least 0 and below 1")

    def loss(self, logits: ops.Tensor, targets: ops.Tensor) -> ops.Tensor:
        uniform = -ops.mean(ops.log_softmax(logits))
        return (1 - self.smoothing) * ops.cross_entropy(logits, targets) + self.smoothing * uniform
