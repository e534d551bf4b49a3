"""What a model makes of whole texts: its hidden states, or its logits."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Literal

import numpy as np

from uzaleat.batch import Batch
from uzaleat.errors import UzaleatError
from uzaleat.generation.prompts import checked
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.runtime import LiveModel
from uzaleat.tokenizer import Tokenizer

Text = str | Sequence[int]


def _ids(model: LiveModel, tokenizer: Tokenizer, text: Text) -> list[int]:
    if isinstance(text, str):
        ids = tokenizer.encode_prompt(checked(text, "a text"))
    elif isinstance(text, Iterable) and all(isinstance(i, Integral) and 0 <= i < model.sizes.vocab for i in text):
        ids = list(text)
    else:
        raise UzaleatError(f"expected text, or a list of ids from 0 to {model.sizes.vocab - 1:,}, not {text!r:.60}")
    if len(ids) > model.context:
        raise UzaleatError(f"a text has {len(ids):,} tokens, and the model reads {model.context:,}; cut it into parts")
    return ids


def states_of(
    model: LiveModel, tokenizer: Tokenizer, texts: Iterable[Text], result: Literal["hidden", "logits"]
) -> list[Reals]:
    if isinstance(texts, str):
        raise UzaleatError("expected a list of texts; put this one in a list")
    if not model.engine:
        raise UzaleatError(f"the plugin {model.source.name} has no forward pass, so its states cannot be read")
    encoded = [_ids(model, tokenizer, text) for text in texts]
    ends = np.cumsum([0, *map(len, encoded)])
    inputs = np.array([token for ids in encoded for token in ids], np.int32)
    batch = Batch(inputs, np.zeros_like(inputs), np.unique(ends).astype(np.int32))  # an empty text is no segment
    return np.split(model.engine.readout(result, len(inputs)).of(batch), ends[1:])[:-1]
