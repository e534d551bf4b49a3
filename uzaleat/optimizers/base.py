"""What the author of an optimiser writes, and what it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from uzaleat.components import Configurable
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Input, Variable
from uzaleat.graph.tensor import Array, Node

Role = Literal["embedding", "head", "matrix", "other"]
Update = tuple[Tensor, Mapping[str, Tensor]] | Node  # the next weight and state, or a fused kernel that stores them

STEP = Input("step", (3,))  # the learning rate, the weight decay, and the step's number


def gradient_name(weight: str) -> str:
    return f"gradient.{weight}"


class WholeNumbers(tuple[int, ...]):
    """The shape of a state in int32."""


class Clipping(NamedTuple):
    """Gradients are multiplied by `factor`, which is `limit / norm` if that is below 1."""

    limit: float
    norm: Tensor
    factor: Tensor


@dataclass(frozen=True)
class Parameter:
    """One weight that learns. Its tensors stand for their values in each step."""

    name: str
    shape: tuple[int, ...]
    role: Role
    value: Tensor
    lr_factor: float  # the model's own, for this weight
    decays: bool
    state_bits: int  # 8 where memory is short, for an optimiser that can quantize its state
    clipping: Clipping

    @property
    def raw_grad(self) -> Tensor:
        return Variable(gradient_name(self.name), self.shape)()

    @property
    def grad(self) -> Tensor:
        """Of the batch's mean loss, clipped."""
        return self.raw_grad * self.clipping.factor

    @property
    def lr(self) -> Tensor:
        return STEP()[0] * self.lr_factor

    @property
    def weight_decay(self) -> Tensor:
        return STEP()[1] * float(self.decays)

    @property
    def step(self) -> Tensor:
        """From 1."""
        return STEP()[2]


class Optimizer(Configurable):
    """Its methods run once for each weight, to build a graph."""

    default_lr_factor: ClassVar[float] = 1.0  # on the default --lr, which suits AdamW

    def state(self, weight: Parameter) -> Mapping[str, Sequence[int]]:
        """The shape of each tensor that it keeps for a weight, by name. They start as zeros."""
        return {}

    def update(self, weight: Parameter, state: Mapping[str, Tensor]) -> Update:
        """The weight's next value, and those of its state."""
        raise NotImplementedError("an optimizer needs the method `update`")

    def _feeds(self, rate: float, weight_decay: float, step: int) -> dict[str, Array]:
        """Inputs of its own, which the host computes for each step."""
        return {}
