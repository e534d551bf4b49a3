"""What a model's forward pass gives back."""

from dataclasses import dataclass

from uzaleat.graph.tensor import Tensor


@dataclass(frozen=True)
class ForwardResult:
    logits: Tensor  # [tokens, vocabulary]
    hidden: Tensor | None = None  # [tokens, width]
    extra_loss: Tensor | None = None  # one number, added to the mean loss in training
