"""What every forward-pass model must do, be it built in or an example. An encoder does all but decode."""

import math

import numpy as np
import pytest

import uzaleat
from tests.backends.roster import BACKENDS, backend_fixture
from tests.backends.vulkan.devices import open_vulkan
from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import (
    CONTEXT,
    LAYERS,
    VOCAB,
    built_in,
    engine_of,
    loss_and_gradients,
    module_of,
    next_logits,
    random_batch,
    random_tokens,
    values_of,
)
from tests.models.roster import BUILT_IN, CHOICES, DECODERS, ENCODERS, started
from tests.op_packs.installing import site_of_both
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Engine
from uzaleat.errors import UzaleatError
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.plugins.sizes import Sizes

SIZES = Sizes(32, LAYERS, VOCAB, CONTEXT, tt_rank=3, proj_rank=5, num_experts=3, window_size=6)
LENGTHS = [7, 41, 1, 33, 2]
RECURRENT = ["rnn", "lstm", "rwkv4", "rwkv7", "gutr/gated.gutr"]
QUICK_ON_VULKAN = ["ops/sparsemax"]  # a software driver takes long to compile a model's shaders

backend = backend_fixture(slow=BACKENDS.keys() - {"baseline"})  # the quick tests of each op hold the others to it


def built_in_with(setting):
    return pytest.mark.parametrize("name", [name for name in BUILT_IN if setting in module_of(name).settings])


every_model = pytest.mark.parametrize("name", CHOICES)
every_built_in = pytest.mark.parametrize("name", BUILT_IN)


@pytest.fixture(autouse=True)
def its_ops(name, monkeypatch):
    if name.startswith("ops/"):
        monkeypatch.syspath_prepend(site_of_both())


def randomised(name, backend, context=CONTEXT):
    engine = engine_of(started(name, SIZES).plugin.forward, backend, context=context, masked=name in ENCODERS)
    if counts := engine.weights().get("weights.pairs"):  # the reservoir's, which are never negative
        counts.write(np.abs(counts.read()))
    return engine


def decoded(engine, tokens):
    return np.array([next_logits(engine, tokens[i : i + 1], i) for i in range(len(tokens))])


def losses_of(logits, targets):
    return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(targets)), targets]


@pytest.mark.parametrize("name", DECODERS)
def test_decoding_token_by_token_equals_the_full_pass(name):
    engine, batch = randomised(name, CpuBackend(1)), random_batch([CONTEXT])
    logits = decoded(engine, batch.inputs)
    assert_same_to_rounding(losses_of(logits, batch.targets), engine.scorer.losses(batch))
    assert_same_to_rounding(next_logits(engine, batch.inputs), logits[-1])


@every_model
def test_packed_documents_score_as_each_does_alone(backend, name):
    scorer, batch = randomised(name, backend).scorer, random_batch(LENGTHS)
    assert_same_to_rounding(scorer.losses(batch), np.concatenate([scorer.losses(alone) for alone in batch.split(1)]))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name not in QUICK_ON_VULKAN)) for name in CHOICES]
)
def test_vulkan_equals_the_cpu_with_no_fallback(name):
    vulkan, batch = open_vulkan(), random_batch(LENGTHS, unscored=0.3)
    calls, fallbacks = vulkan.gpu_calls, vulkan.cpu_fallbacks

    def results(backend):
        engine = randomised(name, backend)
        logits = {} if name in ENCODERS else {"logits": decoded(engine, batch.inputs[:9])}
        return loss_and_gradients(engine, batch) | logits

    assert_same_to_rounding(results(vulkan), results(CpuBackend(1)))
    assert vulkan.gpu_calls > calls
    assert vulkan.cpu_fallbacks == fallbacks


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_model_decodes_past_its_context_in_constant_memory(name, monkeypatch):
    def decoding(context):
        backend, shapes = CpuBackend(1), []
        allocate = backend.allocate
        monkeypatch.setattr(backend, "allocate", lambda shape, dtype: shapes.append(shape) or allocate(shape, dtype))
        engine = randomised(name, backend, context)
        next_logits(engine, random_tokens(1))
        return engine, shapes

    batch = random_batch([5 * CONTEXT])
    short, (long, allocated), (_, allocated_for_long) = decoding(CONTEXT)[0], decoding(512), decoding(4096)
    logits = decoded(short, batch.inputs)
    assert allocated == allocated_for_long
    assert_same_to_rounding(losses_of(logits, batch.targets), long.scorer.losses(batch))


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_model_drops_no_turn_in_chat(name, train, heard, monkeypatch):
    train(**CHOICES[name])
    read, logits = [], EngineRuntime._logits
    monkeypatch.setattr(EngineRuntime, "_logits", lambda *args: read.append(args[2] + len(args[1])) or logits(*args))
    model = uzaleat.load(monitor=heard, threads=1)
    chat, held = model.chat(temperature=0, max_tokens=4), []
    for _ in range(8):
        chat.reply("What is a class, and what is an instance?").finish()
        held.append(read[-1])
    assert min(np.diff(held)) > 10
    assert held[-1] > 3 * model.info()["sizes"]["context"]
    assert heard.warnings == ""


@every_built_in
def test_it_starts_by_guessing_evenly_and_learns_a_batch(name):
    module, batch = module_of(name), random_batch(LENGTHS)
    engine = Engine(module.forward, VOCAB, CONTEXT, CpuBackend(1), masked=name in ENCODERS)
    engine.initialize()
    losses = [engine.train_step(batch, module.defaults["lr"]) for _ in range(150)]
    assert losses[0] == pytest.approx(math.log(VOCAB), abs=0.05)
    assert losses[-1] < 0.5


@every_built_in
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_any_split_into_micro_batches_gives_the_same_gradients(backend, name, dropout):
    whole, split = (built_in(name, backend, dropout=dropout) for _ in range(2))
    split.micro_batch = CONTEXT
    batch = random_batch(LENGTHS, unscored=0.3)
    assert_same_to_rounding(loss_and_gradients(split, batch), loss_and_gradients(whole, batch))


@built_in_with("dropout")
@pytest.mark.full
def test_dropout_acts_only_in_training(backend, name):
    plain, dropping = (built_in(name, backend, dropout=rate) for rate in (0.0, 0.3))
    batch = random_batch(LENGTHS)
    assert np.array_equal(dropping.scorer.losses(batch), plain.scorer.losses(batch))
    assert len({plain.train_step(batch, 0), dropping.train_step(batch, 0), dropping.train_step(batch, 0)}) == 3


@every_built_in
@pytest.mark.full
def test_any_number_of_threads_trains_to_the_same_bits(name):
    def trained(threads):
        engine = built_in(name, CpuBackend(threads), vocab=301, hidden=96, dropout=0.1)
        losses = [engine.train_step(random_batch(LENGTHS * 14, step, 0.1, vocab=301), 0.01) for step in range(2)]
        return losses, [values.tobytes() for values in values_of(engine.weights()).values()]

    assert trained(1) == trained(2) == trained(3) == trained(7)


@built_in_with("heads")
def test_heads_that_do_not_fit_the_width_are_refused(name):
    with pytest.raises(UzaleatError, match="--hidden 24 does not divide into 5 heads"):
        built_in(name, CpuBackend(1), heads=5)


@every_model
def test_recomputing_changes_no_bit(name):
    kept, recomputing = randomised(name, CpuBackend(1)), randomised(name, CpuBackend(1))
    recomputing.recomputes = True
    expected, found = (loss_and_gradients(one, random_batch(LENGTHS, unscored=0.2)) for one in (kept, recomputing))
    fewer, more = (len(one.accumulator.program.plan.instructions) for one in (kept, recomputing))
    assert more > fewer or name == "gutr/reservoir.gutr"  # whose backward pass ends at its read-out
    np.testing.assert_equal(found, expected)
