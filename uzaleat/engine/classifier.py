"""A head that gives each label a logit, from the hidden state of one token: an encoder's first, or a decoder's last."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from uzaleat.batch import MAX_LABEL_CHARS, MAX_LABELS
from uzaleat.graph import Tensor
from uzaleat.graph.ops.activations import gelu_exact, relu
from uzaleat.graph.ops.creation import arange, param
from uzaleat.graph.ops.elementwise import equal, tanh
from uzaleat.graph.ops.norms import layer_norm
from uzaleat.graph.shapes import fixed_size

# Those of transformers. All but the first begin with a dense layer, and are named for its activation.
HeadForm = Literal["linear", "tanh", "relu", "gelu"]

CLASSIFIER = "classifier"  # the names of its weights begin so
DENSE, DENSE_BIAS, GAIN, OUT, BIAS = (f"{CLASSIFIER}:{part}" for part in ("dense", "dense_bias", "gain", "out", "bias"))
_BIASED: dict[HeadForm, Callable[[Tensor], Tensor]] = {"tanh": tanh, "relu": relu}


def is_of_classifier(weight: str) -> bool:
    return weight in (DENSE, DENSE_BIAS, GAIN, OUT, BIAS)


@dataclass(frozen=True)
class Classifier:
    labels: Annotated[
        tuple[Annotated[str, Meta(max_length=MAX_LABEL_CHARS)], ...], Meta(min_length=2, max_length=MAX_LABELS)
    ]
    form: HeadForm = "linear"
    lr_factor: Annotated[float, Meta(gt=0, le=1e6)] = 1.0  # of its last layer, which starts from nothing
    norm_eps: Annotated[float, Meta(ge=0, le=1)] = 1e-5  # of the form `gelu`, which ends in a norm

    def logits(self, hidden: Tensor, dense_lr_factor: float) -> Tensor:
        """[tokens, labels]. The dense layer starts as the identity, so the last one sees what the model has learned."""
        x, width, count = hidden, fixed_size(hidden.shape), len(self.labels)
        if self.form != "linear":
            identity = 1.0 * equal(arange(width)[:, None], arange(width))
            x = x @ param(DENSE, [width, width], init=identity, lr=dense_lr_factor)
            if self.form in _BIASED:
                x = _BIASED[self.form](x + param(DENSE_BIAS, [width], fill=0, lr=dense_lr_factor))
            else:
                x = layer_norm(gelu_exact(x), param(GAIN, [width], fill=1, lr=dense_lr_factor), eps=self.norm_eps)
        logits = x @ param(OUT, [width, count], std=0, lr=self.lr_factor)
        return logits if self.form == "linear" else logits + param(BIAS, [count], fill=0, lr=self.lr_factor)
