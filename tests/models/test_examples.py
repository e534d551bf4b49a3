"""The examples are all under contract, and the GUTR ones heed the host's flags."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.samples import CONTEXT, VOCAB, engine_of, next_logits, random_tokens
from tests.models.roster import CHOICES, EXAMPLES, started
from uzaleat.backends.cpu import CpuBackend
from uzaleat.plugins.sizes import Sizes

SIZES = Sizes(64, 2, VOCAB, CONTEXT)


def test_only_examples_with_the_five_functions_are_outside_the_contract():
    paths = (path for kind in ("gutr", "ops", "plugins") for path in (EXAMPLES / kind).iterdir())
    examples = {f"{path.parent.name}/{path.name}" for path in paths if path.suffix != ".md"}
    assert examples - CHOICES.keys() == {"plugins/adagrad", "plugins/elman", "plugins/ngram"}


def test_the_hybrids_attention_sees_only_its_window():
    engine = engine_of(started("gutr/hybrid.gutr", replace(SIZES, window_size=5)).plugin.forward, CpuBackend(1))
    engine.weights()["weights.layers.0.out"].write(np.zeros(()))  # silences the recurrence
    tokens = random_tokens(12)

    def sees(distance):
        changed = (tokens + (np.arange(12) == 11 - distance)) % VOCAB
        return not np.array_equal(next_logits(engine, changed), next_logits(engine, tokens))

    assert [distance for distance in range(12) if sees(distance)] == [0, 1, 2, 3, 4]


def factored_weights(sizes, *parts):
    weights = started("gutr/factored.gutr", sizes).engine.trace.weights
    return sum(np.prod(w.shape) for w in weights if w.name.startswith(tuple(f"layers.0.{part}" for part in parts)))


@pytest.mark.parametrize("hidden", [16, 64, 208, 768])
@pytest.mark.parametrize(
    ("rank", "parts", "dense_squares"), [("proj_rank", ["qkv", "seen"], 4), ("tt_rank", ["up", "down"], 8)]
)
def test_factored_layers_save_half_at_the_default_rank_and_more_at_a_lower(hidden, rank, parts, dense_squares):
    sizes = replace(SIZES, hidden=hidden)
    low, default = (factored_weights(each, *parts) for each in (replace(sizes, **{rank: 1}), sizes))
    assert low < default <= dense_squares * hidden**2 / 2
