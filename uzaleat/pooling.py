"""From the hidden states of a text to its embedding, as sentence-transformers does it."""

from collections.abc import Callable, Mapping
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from uzaleat.errors import OptionError
from uzaleat.graph.tensor import Array

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Step = Literal["normalize", "linear", "tanh"]  # the last two are Dense modules, by their activation

# Each is given the states [tokens, width], and the tokens' places in the text, from 1.
MODES: dict[Mode, Callable[[Array, Array], Array]] = {
    "cls": lambda states, places: states[0],
    "max": lambda states, places: states.max(0),
    "mean": lambda states, places: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, places: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, places: np.einsum("t,tw->w", places, states) / places.sum(),
    "lasttoken": lambda states, places: states[-1],
}
MAX_STEPS = 16
MIN_NORM = 1e-12


def dense_names(number: int) -> tuple[str, str]:
    """Among a model's carried tensors, those of the weight [outputs, inputs] and the bias of that step."""
    return f"pooling.{number}.weight", f"pooling.{number}.bias"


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

    def width(self, hidden: int, tensors: Mapping[str, Array]) -> int:
        """Of an embedding. Raises a ValueError if the tensors of its Dense modules do not fit."""
        width = hidden * len(self.modes)
        for number in (number for number, step in enumerate(self.steps) if step != "normalize"):
            weight, bias = (np.shape(tensors.get(name, ())) for name in dense_names(number))
            if weight != (*bias, width) or len(bias) != 1:
                raise ValueError(f"a Dense module has the weight {list(weight)}, and is given {width:,} numbers")
            width = weight[0]
        return width

    def __call__(self, states: Array, tensors: Mapping[str, Array], prompt_tokens: int = 0) -> Array:
        first = 0 if self.pools_prompt else min(prompt_tokens, len(states) - 1)
        places = np.arange(first + 1, len(states) + 1, dtype=np.float32)
        vector = np.concatenate([MODES[mode](states[first:], places) for mode in self.modes])
        for number, step in enumerate(self.steps):
            if step == "normalize":
                vector = vector / max(float(np.linalg.norm(vector)), MIN_NORM)
            else:
                weight, bias = (tensors[name] for name in dense_names(number))
                vector = np.einsum("oi,i->o", weight, vector) + bias
                vector = np.tanh(vector) if step == "tanh" else vector
        return vector
