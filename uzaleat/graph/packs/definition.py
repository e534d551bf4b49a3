"""What the author of an op writes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, dataclass_transform

import numpy as np

from uzaleat.graph.tensor import Array, Tensor

MAX_TENSORS, MAX_NUMBERS = 7, 8  # with the result, the eight buffers that every GPU can bind
MAX_SEQUENCE_TENSORS, MAX_STATE = 5, 2**18  # it binds segments and a state too, which must fit a thread's scratch
EXAMPLE_WIDTH = 13


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class PackOp:
    """A function from a row of each tensor to a row of the result. A row is a vector along the last axis.

    Its tensors are the parameters of `numpy`, and its fixed numbers are the fields of the subclass.
    """

    shared: ClassVar[Sequence[str]] = ()  # the tensors that every row sees whole, such as weights
    kernel: ClassVar[str | None] = None  # LIBRARY:FUNCTION, with the library in the class's package
    shader: ClassVar[str | None] = None  # a file of SPIR-V there

    width: ClassVar[Callable[..., int]]  # (*tensors): the length of the result's rows
    numpy: ClassVar[Callable[..., Array]]  # (*arrays), each [rows, width] unless it is shared
    gradient: ClassVar[Callable[..., Sequence[Tensor | None]]]  # (grad, result, *tensors): one for each tensor

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def tensors(cls) -> list[str]:
        return list(inspect.signature(cls.numpy).parameters)[1:]

    @classmethod
    def example(cls, random: np.random.Generator, rows: int) -> dict[str, Any]:
        """Arguments by name, with arrays for the tensors, on which `uzaleat check` tries the op."""
        return {
            name: random.normal(size=EXAMPLE_WIDTH if name in cls.shared else (rows, EXAMPLE_WIDTH))
            for name in cls.tensors()
        }


class SequenceOp(PackOp):
    """A function from the tokens of a segment to a row for each. Its tensors are [tokens, width], or shared.

    `numpy` takes a state before its tensors, and updates it in place. The state is zeros at the start of a segment,
    and decoding keeps it from one call to the next.
    """

    state: ClassVar[Callable[..., Sequence[int]]]  # (*tensors): its shape

    @property
    def causal(self) -> bool:
        """False if a token's result depends on later ones, as in a gradient. Such an op always gets whole segments."""
        return True

    @classmethod
    def tensors(cls) -> list[str]:
        return super().tensors()[1:]
