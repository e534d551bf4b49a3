"""What a model makes of whole texts: its hidden states, or its logits."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Literal

import numpy as np

from uzaleat.batch import Batch
from uzaleat.errors import UzaleatError
from uzaleat.generation.prompts import checked
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Tokenizer

Text = str | Sequence[int]


def _ids(runtime: Runtime, tokenizer: Tokenizer, text: Text) -> list[int]:
    if isinstance(text, str):
        ids = tokenizer.encode_prompt(checked(text, "a text"))
    elif isinstance(text, Iterable) and all(isinstance(i, Integral) and 0 <= i < runtime.sizes.vocab for i in text):
        ids = list(text)
    else:
        raise UzaleatError(f"expected text, or a list of ids from 0 to {runtime.sizes.vocab - 1:,}, not {text!r:.60}")
    if len(ids) > runtime.context:
        raise UzaleatError(
            f"a text has {len(ids):,} tokens, and the model reads {runtime.context:,}; cut it into parts"
        )
    return ids


def states_of(
    runtime: Runtime, tokenizer: Tokenizer, texts: Iterable[Text], result: Literal["hidden", "logits"]
) -> list[Reals]:
    if isinstance(texts, str):
        raise UzaleatError("expected a list of texts; put this one in a list")
    encoded = [_ids(runtime, tokenizer, text) for text in texts]
    ends = np.cumsum([0, *map(len, encoded)])
    inputs = np.array([token for ids in encoded for token in ids], np.int32)
    batch = Batch(inputs, np.zeros_like(inputs), np.unique(ends).astype(np.int32))  # an empty text is no segment
    return np.split(runtime.outputs(result, batch), ends[1:])[:-1]
