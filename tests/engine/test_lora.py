"""An adapted model, beside the plain model whose weights have had the change added."""

import numpy as np
import pytest

from tests.backends.vulkan.devices import open_vulkan
from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, loss_and_gradients, module_of, next_logits, random_batch, values_of
from tests.models.roster import started
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Adapter, Additions, Engine, feeding
from uzaleat.engine.memory import footprint
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.elementwise import tanh
from uzaleat.graph.ops.indexing import embedding
from uzaleat.graph.ops.views import transpose
from uzaleat.plugins.sizes import Sizes

TOKENS = [3, 50]
BATCH = random_batch([7, 41, 1, 33], unscored=0.2)
# Tied and untied heads, transposed weights, weights inside a scan, and experts.
MODELS = ["gpt2", "llama", "rwkv4", "lstm", "gutr/experts.gutr"]


def engine_of(name, adapter=None, backend=None):
    forward = started(name, Sizes(64, 2, VOCAB, CONTEXT, num_experts=3)).plugin.forward
    engine = Engine(forward, VOCAB, CONTEXT, backend or CpuBackend(1), additions=Additions(adapter))
    engine.initialize()
    return engine


def randomise(engine, weights):
    for seed, weight in enumerate(weights):
        engine.set_weight(weight, np.random.default_rng(seed).normal(weight.initial.fill or 0, 0.1, weight.shape))


def factors(values, name):
    """Of a weight as a matrix. The side that is not stored picks the new tokens."""
    rows, columns = values[name].reshape(-1, values[name].shape[-1]).shape
    left, right = values.get(f"{name}:left"), values.get(f"{name}:right")
    if left is None and right is None:
        return np.zeros((rows, 1)), np.zeros((1, columns))
    return np.eye(rows)[:, TOKENS] if left is None else left, np.eye(columns)[TOKENS] if right is None else right


@pytest.mark.parametrize("name", MODELS)
def test_an_adapter_gives_the_losses_and_gradients_of_the_sum(name):
    adapted, plain = engine_of(name, Adapter(4, TOKENS)), engine_of(name)
    randomise(adapted, adapted.trace.weights)
    values = values_of(adapted.weights())
    for weight in plain.trace.weights:
        summed = values[weight.name] + np.matmul(*factors(values, weight.name)).reshape(weight.shape)
        merged = Adapter(4, TOKENS).merged(weight.name, values[weight.name].copy(), values.get)
        assert_same_to_rounding(merged, summed)
        plain.set_weight(weight, summed)
    assert_same_to_rounding(next_logits(adapted, BATCH.inputs[:9]), next_logits(plain, BATCH.inputs[:9]))

    whole, found = loss_and_gradients(plain, BATCH), loss_and_gradients(adapted, BATCH)
    expected = {"loss": whole["loss"]}
    for own, _, side in (key.partition(":") for key in values if ":" in key):
        (left, right), gradient = factors(values, own), whole[own].reshape(-1, whole[own].shape[-1])
        expected[f"{own}:{side}"] = gradient @ right.T if side == "left" else left.T @ gradient
    assert len(expected) > 8
    assert_same_to_rounding(found, expected)


@pytest.mark.parametrize("name", MODELS)
def test_it_starts_as_the_model_was_and_only_the_adapter_moves(name):
    adapted, plain = engine_of(name, Adapter(2)), engine_of(name)
    for engine in (adapted, plain):
        randomise(engine, engine.trace.own_weights)
    assert_same_to_rounding(adapted.scorer.losses(BATCH), plain.scorer.losses(BATCH))
    before, losses = values_of(adapted.weights()), [adapted.train_step(BATCH, 0.01) for _ in range(5)]
    moved = {key for key, values in values_of(adapted.weights()).items() if not np.array_equal(values, before[key])}
    assert moved == {key for key in before if ":" in key}
    assert losses[-1] < losses[0]
    assert all(":" in key for key in adapted.optimizer_state())


def test_a_model_of_one_table_has_that_adapted_and_one_of_none_is_refused():
    def adapted(forward):
        return Engine(lambda ids: ForwardResult(forward(ids)), 9, 4, CpuBackend(1), additions=Additions(Adapter(2)))

    assert adapted(lambda ids: embedding(param("t", [9, 9]), ids)).learning_parameters == 2 * 9 * 2
    with pytest.raises(UzaleatError, match="no matrix for --lora"):
        adapted(lambda ids: embedding(param("t", [9, 1]), ids) * param("v", [9]))


def packed_and_rounded(name, bits, backend):
    """An engine that holds its matrices so, and one that holds in fp32 what they then are."""
    forward, adapter = module_of(name, 80, hidden=96).forward, Additions(Adapter(2, TOKENS))
    packed, plain = (Engine(forward, 80, CONTEXT, one, additions=adapter) for one in (backend, CpuBackend(1)))
    packed.frozen_bits = bits
    for engine in (packed, plain):
        randomise(engine, engine.trace.weights)
    for key, form in packed.trace.quantized.items():
        buffer = plain.weights()[f"weights.{key}"]
        buffer.write(form.unpack(form.pack(buffer.read())))
    return packed, plain


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("name", ["gpt2", "llama", "rwkv4"])
def test_frozen_weights_in_fewer_bits_train_as_their_rounded_values_do(name, bits):
    packed, plain = packed_and_rounded(name, bits, CpuBackend(1))
    packed.recomputes = True
    held, whole = (sum(values.nbytes for values in values_of(one.weights()).values()) for one in (packed, plain))
    assert held < whole * (0.56 if bits == 16 else 0.42)
    assert_same_to_rounding(loss_and_gradients(packed, BATCH), loss_and_gradients(plain, BATCH))
    found, expected = (next_logits(engine, BATCH.inputs[:9]) for engine in (packed, plain))
    assert np.abs(found - expected).max() < (1e-4 if bits == 16 else 0.05) * np.abs(expected).max()


@pytest.mark.full
@pytest.mark.parametrize("bits", [16, 8])
def test_vulkan_trains_and_decodes_with_frozen_weights_as_the_cpu_does(bits):
    vulkan = open_vulkan()
    fallbacks = vulkan.cpu_fallbacks
    there, here = (packed_and_rounded("llama", bits, backend)[0] for backend in (vulkan, CpuBackend(1)))
    assert_same_to_rounding(loss_and_gradients(there, BATCH), loss_and_gradients(here, BATCH))
    found, expected = (next_logits(engine, BATCH.inputs[:9]) for engine in (there, here))
    assert np.abs(found - expected).max() < (1e-4 if bits == 16 else 0.02) * np.abs(expected).max()
    assert vulkan.cpu_fallbacks == fallbacks


def test_frozen_weights_stay_and_have_no_optimizer_state():
    forward = started("gpt2", Sizes(64, 2, VOCAB, CONTEXT)).plugin.forward
    frozen = tuple(weight.name for weight in engine_of("gpt2").trace.weights[::2])
    engine = Engine(forward, VOCAB, CONTEXT, CpuBackend(1))
    engine.trace = engine.trace.with_frozen(frozen)
    randomise(engine, engine.trace.weights)
    before = values_of(engine.weights())
    engine.train_step(BATCH, 0.01)
    assert {name for name, now in values_of(engine.weights()).items() if (now == before[name]).all()} == set(frozen)
    assert not any(key.endswith(frozen) for key in engine.optimizer_state())


def with_new_tokens(backend, tokens, vocab=VOCAB, context=CONTEXT, tied=True, cap=None):
    def forward(ids):
        table = param("table", [vocab, 8], std=1)
        hidden = embedding(table, ids) @ param("inner", [8, 8], std=1)
        logits = hidden @ (transpose(table) if tied else param("head", [8, vocab], std=1))
        return ForwardResult(cap * tanh(logits / cap) if cap else logits)

    return Engine(forward, vocab, context, backend, additions=Additions(Adapter(2, tokens)))


@pytest.mark.parametrize(("tied", "cap"), [(True, None), (False, 3)])
def test_new_tokens_learn_in_chunks_on_each_backend(backend, monkeypatch, tied, cap):
    def results(backend):
        engine = with_new_tokens(backend, TOKENS[::-1], tied=tied, cap=cap)
        randomise(engine, engine.trace.weights)
        return loss_and_gradients(engine, BATCH)

    whole = results(CpuBackend(1))
    monkeypatch.setattr(feeding, "CHUNK_ROWS", 7)
    monkeypatch.setattr(feeding, "CHUNK_LOGITS", 0)
    assert_same_to_rounding(results(backend), whole)


@pytest.mark.parametrize(("cap", "chunks"), [(None, 1), (30, 2)])
def test_at_gemmas_vocabulary_the_logits_take_a_chunk_whatever_tokens_are_new(cap, chunks):
    """A soft cap keeps its tanh for the gradient."""
    engine = with_new_tokens(CpuBackend(1), list(range(64)), vocab=2**18, context=4096, cap=cap)
    assert footprint(engine, engine.memory_config, decodes=False).bytes < (chunks + 0.05) * feeding.CHUNK_ROWS * 2**20


def test_dropout_thins_only_what_goes_into_the_factors():
    """With the second factors at zero it changes nothing. After that, the loss differs in training alone."""
    dropping, plain = engine_of("llama", Adapter(4, dropout=0.5)), engine_of("llama", Adapter(4))
    for engine in (dropping, plain):
        randomise(engine, engine.trace.own_weights)
    assert dropping.train_step(BATCH, 0) == plain.train_step(BATCH, 0)
    for engine in (dropping, plain):
        randomise(engine, engine.trace.weights)
    assert np.array_equal(dropping.scorer.losses(BATCH), plain.scorer.losses(BATCH))
    assert dropping.train_step(BATCH, 0) != plain.train_step(BATCH, 0)
    with pytest.raises(UzaleatError, match=r"--lora-dropout .* is used in another way"):
        engine_of("lstm", Adapter(4, dropout=0.5))
