"""The rows of a family's table of weights: the name and the layout of each in a checkpoint and in GGUF."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from uzaleat.graph.tensor import Array
from uzaleat.interop.options import Values

Shape = tuple[int, ...]
Dims = tuple[int | str, ...]  # a name is that size or setting, and -1 is what is left


class Stored(NamedTuple):
    """How a checkpoint holds one of the model's weights."""

    name: str
    transposed: bool = False
    unit_axes: int = 0  # of length 1, before the others
    dims: Shape = ()  # the shape that it is then given, if any
    part: int = 0  # of a tensor in which so many `parts` lie side by side along the last axis
    parts: int = 1

    def shape(self, ours: Shape) -> Shape:
        """That of its part of the tensor."""
        return _reshaped((1,) * self.unit_axes + (ours[::-1] if self.transposed else ours), self.dims)

    def whole_shape(self, ours: Shape) -> Shape:
        shape = self.shape(ours)
        return (*shape[:-1], *(self.parts * length for length in shape[-1:]))


def _reshaped(shape: Shape, dims: Shape) -> Shape:
    return tuple(math.prod(shape) // -math.prod(dims) if n == -1 else n for n in dims) or shape


def _lengths(dims: Dims, values: Values) -> Shape:
    return tuple(values[n] if isinstance(n, str) else n for n in dims)


class Transform(ABC):
    """A step from a tensor as a checkpoint holds it to that in GGUF."""

    @abstractmethod
    def __call__(self, tensor: Array, values: Values) -> Array: ...

    def shape(self, shape: Shape, values: Values) -> Shape:
        return shape

    def inverse(self, tensor: Array, values: Values) -> Array:
        """The step back, whose result is then given its shape. Without it, the family's GGUF files are refused."""
        raise NotImplementedError


class Reordered(Transform):
    """Another order along one axis. A quantized matrix whose rows are reordered keeps its blocks."""

    axis = 0

    @abstractmethod
    def order(self, length: int, values: Values) -> Array:
        """For each place in GGUF, that in the checkpoint."""

    def __call__(self, tensor: Array, values: Values) -> Array:
        return tensor.take(self.order(tensor.shape[self.axis], values), self.axis)

    def inverse(self, tensor: Array, values: Values) -> Array:
        return tensor.take(np.argsort(self.order(tensor.shape[self.axis], values)), self.axis)


class Transposed(Transform):
    def __call__(self, tensor: Array, values: Values) -> Array:
        return tensor.T

    inverse = __call__

    def shape(self, shape: Shape, values: Values) -> Shape:
        return shape[::-1]


class Reshaped(Transform):
    def __init__(self, *dims: int | str) -> None:
        self._dims = dims

    def __call__(self, tensor: Array, values: Values) -> Array:
        return tensor.reshape(_lengths(self._dims, values))

    def shape(self, shape: Shape, values: Values) -> Shape:
        return _reshaped(shape, _lengths(self._dims, values))

    def inverse(self, tensor: Array, values: Values) -> Array:
        return tensor


@dataclass(frozen=True)
class Interleaved(Reordered):
    """For the architectures in which llama.cpp rotates neighbouring channels, where we pair the halves of a head."""

    heads: str  # the setting that counts them

    def order(self, length: int, values: Values) -> Array:
        return np.arange(length).reshape(values[self.heads], 2, -1).swapaxes(1, 2).flatten()


class PlusOne(Transform):
    """For a norm that scales by 1 + w."""

    def __call__(self, tensor: Array, values: Values) -> Array:
        return tensor + 1

    def inverse(self, tensor: Array, values: Values) -> Array:
        return tensor - 1


class NegatedExp(Transform):
    """From the logarithm of a state space's rate of decay."""

    def __call__(self, tensor: Array, values: Values) -> Array:
        return -np.exp(tensor)

    def inverse(self, tensor: Array, values: Values) -> Array:
        """A rate of 0 has no logarithm, so it is taken as the least that fp32 has."""
        return np.log(np.where(tensor == 0, np.finfo(np.float32).tiny, -tensor))


@dataclass(frozen=True)
class Weight:
    """A weight, or a layer's `.weight` and `.bias`. A `*` in the names stands for the number of the layer.

    If the row's name has one and another name lacks it, the weights of all layers lie side by side in that tensor.
    """

    name: str  # the end of its name in the model
    gguf: str = ""
    to_gguf: Sequence[Transform] = ()
    _: KW_ONLY
    hf: str = ""  # its whole name in a checkpoint, if that is not the model's
    dims: Dims = ()  # its shape there, if that is not the model's
    is_float32: bool = False  # whatever the precision of the others

    transposed: ClassVar[bool] = False

    def match(self, name: str) -> re.Match[str] | None:
        pattern = re.escape(self.name).replace(r"\*", r"(?P<layer>\d+)")
        return re.search(rf"(?:^|\.){pattern}(?P<ending>\.weight|\.bias|)$", name)

    def _renamed(self, name: str, pattern: str) -> str:
        found = self.match(name)
        assert found
        return pattern.replace("*", found.groupdict().get("layer", "*")) + found["ending"]

    def stored(self, name: str, values: Values) -> Stored:
        stored = Stored(self._renamed(name, self.hf) if self.hf else name, self.transposed)
        if "*" in self.name and self.hf and "*" not in self.hf and (found := self.match(name)):
            stored = stored._replace(part=int(found["layer"]), parts=values["layers"])
        return stored if name.endswith(".bias") else stored._replace(dims=_lengths(self.dims, values))

    def transforms(self, values: Values, gguf: bool) -> Sequence[Transform]:
        """From the tensor that `stored` describes to that in GGUF, or else to that in a checkpoint."""
        return self.to_gguf if gguf else ()

    def gguf_name(self, name: str) -> str:
        return self._renamed(name, self.gguf)


class Linear(Weight):
    """A matrix that the model holds as [inputs, outputs], and PyTorch and GGUF the other way."""

    transposed = True


class Stacked(Weight):
    """One of several weights that have the same name in GGUF, and lie along a new first axis in the rows' order."""
