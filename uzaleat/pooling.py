"""From the hidden states of a text to its embedding, as sentence-transformers does it; and the gradient of that."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from uzaleat.errors import OptionError
from uzaleat.graph.tensor import Array

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Step = Literal["normalize", "linear", "tanh"]  # the last two are Dense modules, by their activation
Backward = Callable[[Array], Array]  # from the gradient by a function's result, to that by its argument

# Each token's share of the vector, from the tokens' places in the text, which count from 1. A maximum has none.
MODES: dict[Mode, Callable[[Array], Array] | None] = {
    "cls": lambda places: places == places[0],
    "max": None,
    "mean": lambda places: np.full_like(places, 1 / len(places)),
    "mean_sqrt_len_tokens": lambda places: np.full_like(places, len(places) ** -0.5),
    "weightedmean": lambda places: places / places.sum(),
    "lasttoken": lambda places: places == places[-1],
}
SIDES = ("query",), ("document", "passage", "corpus")  # the names of their prompts
MAX_STEPS = 16
MIN_NORM = 1e-12


def dense_names(number: int) -> tuple[str, str]:
    """Among a model's carried tensors, those of the weight [outputs, inputs] and the bias of that step."""
    return f"pooling.{number}.weight", f"pooling.{number}.bias"


def normalized(vectors: Array) -> tuple[Array, Backward]:
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), MIN_NORM)
    units = vectors / lengths
    return units, lambda slopes: (slopes - units * np.einsum("tw,tw->t", units, slopes)[:, None]) / lengths


def _dense(vectors: Array, weight: Array, bias: Array, has_tanh: bool) -> tuple[Array, Backward]:
    results = np.einsum("ti,oi->to", vectors, weight) + bias
    results = np.tanh(results) if has_tanh else results
    return results, lambda slopes: np.einsum("to,oi->ti", slopes * (1 - results**2) if has_tanh else slopes, weight)


class Pooling(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults serve an encoder that came with none."""

    modes: Annotated[tuple[Mode, ...], Meta(min_length=1, max_length=len(MODES))] = ("mean",)  # side by side
    steps: Annotated[tuple[Step, ...], Meta(max_length=MAX_STEPS)] = ("normalize",)
    max_tokens: Annotated[int, Meta(gt=0)] | None = None  # a longer text is cut; with None it is refused
    prompts: dict[str, str] = {}  # by their names: what is put before a query, say, or a document
    default_prompt: str | None = None  # the name of one
    pools_prompt: bool = True
    similarity: str = "cosine"  # only for exports

    def prompt(self, name: str | None) -> str:
        if (name := self.default_prompt if name is None else name) is None:
            return ""
        if not isinstance(name, str) or name not in self.prompts:
            known = f"its prompts are {', '.join(self.prompts)}" if self.prompts else "it has none"
            raise OptionError(f"this model has no prompt named {name!r:.60}; {known}")
        return self.prompts[name]

    @property
    def pair_prompts(self) -> tuple[str, str]:
        """Before an anchor, and before a text that it is compared with. A side with none takes the default."""
        query, document = (next(filter(None, map(self.prompts.get, names)), self.prompt(None)) for names in SIDES)
        return query, document

    def width(self, hidden: int, tensors: Mapping[str, Array]) -> int:
        """Of an embedding. Raises a ValueError if the tensors of its Dense modules do not fit."""
        width = hidden * len(self.modes)
        for number in (number for number, step in enumerate(self.steps) if step != "normalize"):
            weight, bias = (np.shape(tensors.get(name, ())) for name in dense_names(number))
            if weight != (*bias, width) or len(bias) != 1:
                raise ValueError(f"a Dense module has the weight {list(weight)}, and is given {width:,} numbers")
            width = weight[0]
        return width

    def _places(self, tokens: int, prompt_tokens: int) -> Array:
        """Of those that are pooled, which are the last."""
        return np.arange(1 if self.pools_prompt else min(prompt_tokens + 1, tokens), tokens + 1, dtype=np.float32)

    def pooled(self, states: Array, prompt_tokens: int) -> tuple[Array, Array | None]:
        """The modes' vectors for states [tokens, width], side by side; and for `spread`, the row of each maximum."""
        places = self._places(len(states), prompt_tokens)
        states, shares = states[-len(places) :], map(MODES.get, self.modes)
        parts = [np.einsum("t,tw->w", share(places), states) if share else states.max(0) for share in shares]
        return np.concatenate(parts), states.argmax(0).astype(np.int32) if "max" in self.modes else None

    def spread(self, slopes: Array, tokens: int, prompt_tokens: int, peaks: Array | None) -> Array:
        """The gradient by a text's states, from that by what `pooled` made of them. It needs no state."""
        places, parts = self._places(tokens, prompt_tokens), slopes.reshape(len(self.modes), -1)
        spread = np.zeros((tokens, parts.shape[1]), np.float32)
        for share, part in zip(map(MODES.get, self.modes), parts, strict=True):
            spread[-len(places) :] += part * (share(places)[:, None] if share else places[:, None] - places[0] == peaks)
        return spread

    def finished(self, vectors: Array, tensors: Mapping[str, Array]) -> tuple[Array, Backward]:
        """The embeddings, from the pooled vectors of some texts."""
        backwards = []
        for number, step in enumerate(self.steps):
            if step == "normalize":
                vectors, backward = normalized(vectors)
            else:
                weight, bias = (tensors[name] for name in dense_names(number))
                vectors, backward = _dense(vectors, weight, bias, step == "tanh")
            backwards.append(backward)
        return vectors, lambda slopes: reduce(lambda later, backward: backward(later), backwards[::-1], slopes)
