"""What a GGUF file says of its model, as the rows of a family's table read it, and the check that nothing is missed."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.config import Config, Value
from uzaleat.interop.gguf.container import GgufTensor, damaged
from uzaleat.untrusted import visible

MAX_LISTED = 2**16  # numbers in a key, or in a tensor that stands for one
# Keys that do nothing to a model of text unless a row reads them.
IDLE = (
    r"vocab_size|context_length|attention\.layer_norm(_rms)?_epsilon|expert_.*|classifier\..*|tensor_data_layout"
    r"|rope\.scaling\.(original_context_length|finetuned)|.*(vision|audio|image|video|spatial|mrope|token_id).*|mm\..*"
)
# The value at which a key does nothing, where that is not 0.
NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.type": "none",
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_truncate": True,
}


class GgufKeys(Config):
    """The keys that begin with the architecture's name, without it. An array whose numbers are all alike is one."""

    def __init__(self, keys: Mapping[str, Any], tensors: Mapping[str, GgufTensor], arch: str, title: str) -> None:
        own = {key.removeprefix(f"{arch}."): one for key, one in keys.items() if key.startswith(f"{arch}.")}
        super().__init__({key: _plain(one) for key, one in own.items()}, title, f"{arch}.")
        self.tensors = tensors
        self.blank = Config({}, title)  # a config.json that says nothing
        self._taken: set[str] = set()
        self._ignored_keys, self._ignored_tensors = [IDLE], list[str]()

    def get(self, name: str, default: Value) -> Value:
        self._taken.add(name)
        return super().get(name, default)

    def expect(self, name: str, *implemented: Any) -> Any:
        self._taken.add(name)
        return super().expect(name, *implemented)

    def need(self, name: str, like: Value) -> Value:
        """A key that must be there, of the same type as `like`. If that is 0, it too may be."""
        if name not in self.values:
            raise damaged(self._title, f"it lacks the key {self._path}{name}")
        return self.get(name, like)

    def number(self, name: str, default: float) -> float:
        """A key for which 0 means its default."""
        return self.get(name, 0.0) or default

    def by_layer(self, name: str, layers: int) -> list[int]:
        """A key that has a whole number or a truth value for each layer, or one for all."""
        found: list[Any]
        if isinstance(self.values.get(name), list):
            found = self.need(name, [])
        else:
            found = [self.need(name, False if type(self.values.get(name)) is bool else 0)] * min(layers, MAX_LISTED)
        if len(found) != layers or not all(isinstance(one, int) and 0 <= one < 2**31 for one in found):
            raise damaged(self._title, f"its {self._path}{name} is no whole number for each of {layers:,} layers")
        return found

    def numbers(self, name: str) -> Array | None:
        """A small tensor that is no weight; None if there is none."""
        if not (tensor := self.tensors.get(name)):
            return None
        if tensor.rows * tensor.shape[-1] > MAX_LISTED:
            raise damaged(self._title, f"the tensor {name} has the shape {list(tensor.shape)}")
        return tensor.values().reshape(-1).astype(np.float64)

    def ignore(self, keys: str = "", tensors: str = "") -> None:
        """Regular expressions for whole names of what llama.cpp too leaves unused."""
        self._ignored_keys.append(keys)
        self._ignored_tensors.append(tensors)

    def check(self, written: Mapping[str, Any]) -> set[str]:
        """Given the keys that the model would be exported with: each key that no row has read must be as there, or do
        nothing. Returns the names of the tensors that are accounted for."""
        for name, value in self.values.items():
            if name not in self._taken and not any(re.fullmatch(one, name) for one in self._ignored_keys):
                expected = _plain(written.get(name, NEUTRAL.get(name, 0)))
                if not _agree(value, expected):
                    self.refuse(name, f"the rest of the file calls for {expected!s:.100}" * (name in written))
        known = {name for name in self.tensors if any(re.fullmatch(one, name) for one in self._ignored_tensors)}
        for name, array in written.items():
            if isinstance(array, np.ndarray) and name not in known and name in self.tensors:
                if not _agree(self.numbers(name), array.reshape(-1)):
                    raise UzaleatError(f"{self._title} has values in {name} that uzaLEAT does not implement")
                known.add(name)
        return known

    def _shown(self, name: str) -> str:
        return visible(super()._shown(name))


def _plain(value: Any) -> Any:
    value = value[:MAX_LISTED].tolist() if isinstance(value, np.ndarray) else value
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _agree(found: Any, expected: Any) -> bool:
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape or "U" in (found.dtype.kind, expected.dtype.kind):
        return bool(found.tolist() == expected.tolist())
    return np.allclose(found.astype(float), expected.astype(float), rtol=1e-4 * (expected.dtype.kind == "f"), atol=0)
