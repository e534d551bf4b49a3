"""Prefix sharing, beside the same model with every token computed."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, engine_of, loss_and_gradients, random_batch
from tests.engine.test_lora import engine_of as adapted_engine
from tests.engine.test_lora import randomise
from uzaleat.backends.cpu import CpuBackend
from uzaleat.batch import Batch
from uzaleat.engine import Adapter
from uzaleat.engine.prefixes import DISTINCT, Distinct
from uzaleat.graph import ForwardResult
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.dropout import dropout
from uzaleat.graph.ops.elementwise import maximum, to_int
from uzaleat.graph.ops.indexing import embedding
from uzaleat.graph.ops.reductions import mean
from uzaleat.graph.ops.training import log_metric, training_targets

FULL = pytest.mark.full


def alike(lengths=(41, 39, 7, 35, 41, 3, 38), common=(0, 35, 7, 0, 41, 1, 36)):
    """Each segment begins with so many of the first's tokens. All targets differ."""
    batch = random_batch(lengths, unscored=0.3)
    for start, count in zip(batch.bounds, common, strict=False):
        batch.inputs[start : start + count] = batch.inputs[:count]
    return batch


def sharing(engine, share=0.45, **savings):
    engine.memory_config = replace(engine.memory_config, micro_batch=5 * CONTEXT, distinct_share=share, **savings)
    return engine


def computed_tokens(engine, batch):
    return [run.counts.get(DISTINCT) for run in engine.accumulator.training.parts.of(batch)]


@pytest.mark.parametrize("seed", range(20))
def test_tokens_are_one_just_where_all_up_to_them_is(seed):
    rng = np.random.default_rng(seed)
    texts = [rng.choice([1, 256, 65536], rng.integers(1, 7)).tolist() for _ in range(rng.integers(1, 12))]
    prefixes = [tuple(text[: n + 1]) for text in texts for n in range(len(text))]
    firsts, copies = Distinct.of(Batch.of(texts, texts))
    assert firsts.tolist() == sorted(set(map(prefixes.index, prefixes)))
    assert firsts[copies].tolist() == list(map(prefixes.index, prefixes))


def assert_same(make, batch, **savings):
    plain, shared = make(), sharing(make(), **savings)
    assert_same_to_rounding(loss_and_gradients(shared, batch), loss_and_gradients(plain, batch))
    assert_same_to_rounding(shared.accumulator.metrics, plain.accumulator.metrics) if plain.trace.metric_names else None
    assert_same_to_rounding(shared.scorer.losses(batch), plain.scorer.losses(batch))
    return computed_tokens(shared, batch)


def maker(name, backend=None, adapter=None):
    def make():
        randomise(engine := adapted_engine(name, adapter, backend), engine.trace.weights)
        return engine

    return make


def test_losses_and_gradients_are_the_same(backend):
    assert assert_same(maker("llama", backend, Adapter(4, [3])), alike()) == [84]


@pytest.mark.parametrize(
    "name",
    ["gpt2", *(pytest.param(x, marks=FULL) for x in ("rwkv7", "mamba2", "lfm2", "qwen3_5_text", "gemma3_text"))],
)
def test_so_with_any_sequence_op_and_when_it_recomputes(name):
    assert assert_same(maker(name), alike(), recomputes=True) == [84]


@FULL
def test_so_with_experts_and_their_balance():
    assert assert_same(maker("gutr/experts.gutr"), alike()) == [84]


def test_a_batch_with_too_many_distinct_tokens_is_split():
    assert assert_same(maker("gpt2"), alike(common=()), share=0.3) == [41, 46, 35, 44, 38]


def test_what_follows_from_targets_or_from_all_tokens_is_not_shared():
    def forward(tokens):
        x = embedding(table := param("table", [VOCAB, 8]), tokens)
        wanted = embedding(table, to_int(maximum(training_targets(1), 0)))
        log_metric("size", x * x)
        return ForwardResult(x @ param("head", [8, VOCAB]), mean(x * wanted, None))

    assert assert_same(lambda: engine_of(forward, CpuBackend(1)), alike()) == [84]


def test_a_model_that_draws_at_random_shares_nothing():
    def forward(tokens):
        return dropout(embedding(param("table", [VOCAB, VOCAB]), tokens), 0.5)

    assert assert_same(lambda: engine_of(forward, CpuBackend(1)), alike()) == [None]
