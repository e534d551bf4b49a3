"""A model whose frozen matrices come from the disk, beside the same one in memory."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import loss_and_gradients, next_logits
from tests.models.roster import started
from uzaleat.backends.cpu import CpuBackend
from uzaleat.batch import UNSCORED, Batch
from uzaleat.engine import Adapter, Additions, Engine, MemoryConfig, streaming
from uzaleat.engine.memory import EVERYTHING, footprint
from uzaleat.graph import GraphError
from uzaleat.plugins.sizes import Sizes

VOCAB, CONTEXT = 1003, 160
LEAN = MemoryConfig(2 * CONTEXT, recomputes=True, frozen_bits=8, small_chunks=True)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """The head then goes in five pieces, and a layer in two stages."""
    monkeypatch.setattr(streaming, "PIECE_BYTES", 2**14)


def batch_of(scored):
    ids = np.random.default_rng(scored).integers(VOCAB, size=301, dtype=np.int32)
    ids[:2] = 0, VOCAB - 1
    targets = np.where(np.arange(300) < scored, ids[1:], UNSCORED).astype(np.int32)
    return Batch(ids[:-1], targets, np.array([0, 150, 300], np.int32))


def engine_of(backend, config, name="llama", layers=2):
    forward = started(name, Sizes(64, layers, VOCAB, CONTEXT)).plugin.forward
    engine = Engine(forward, VOCAB, CONTEXT, backend, additions=Additions(Adapter(2, [5])))
    engine.memory_config = config
    for seed, weight in enumerate(engine.trace.weights):
        values = np.random.default_rng(seed).normal(weight.initial.fill or 0, 0.1, weight.shape)
        engine.set_weight(weight, values.astype(np.float32))
    return engine


def assert_same(streamed, resident):
    for batch in map(batch_of, (300, 20, 140)):  # three chunks of logits, then one, then two
        assert_same_to_rounding(loss_and_gradients(streamed, batch), loss_and_gradients(resident, batch))
    assert_same_to_rounding(streamed.scorer.losses(batch), resident.scorer.losses(batch))
    assert_same_to_rounding(next_logits(streamed, batch.inputs[:9]), next_logits(resident, batch.inputs[:9]))


def test_it_trains_scores_and_decodes_as_it_does_in_memory(backend):
    before = backend.cpu_fallbacks  # other tests share it
    streamed, resident = engine_of(backend, replace(LEAN, streamed_bytes=EVERYTHING)), engine_of(backend, LEAN)
    assert streamed.device.bytes < resident.device.bytes - 100_000
    assert_same(streamed, resident)
    assert backend.cpu_fallbacks == before


@pytest.mark.parametrize(("name", "bits", "least"), [("gpt2", 16, EVERYTHING), ("llama", 4, 1), ("lfm2", 4, 60_000)])
def test_any_form_and_any_share_of_the_weights(name, bits, least):
    config = replace(LEAN, frozen_bits=bits, recomputes=False)
    streamed, resident = (engine_of(CpuBackend(1), replace(config, streamed_bytes=n), name) for n in (least, 0))
    assert streamed.streamed_bytes >= min(least, 200_000)
    assert_same(streamed, resident)
    for name, buffer in streamed.weights().items():
        np.testing.assert_array_equal(buffer.read(), resident.weights()[name].read())


def test_chunks_with_no_rows_read_nothing():
    engine = engine_of(CpuBackend(1), replace(LEAN, streamed_bytes=EVERYTHING))
    stream, read = engine.device.stream, []
    for scored in (20, 140, 300):
        stream.bytes_read = 0
        loss_and_gradients(engine, batch_of(scored))
        read.append(stream.bytes_read)
    head = engine.trace.quantized["lm_head.weight"].layout
    assert read[2] - read[1] == read[1] - read[0] == pytest.approx(2 * head.rows * (64 + 4), 0.1)


def test_a_window_that_holds_a_layer_is_read_twice_and_changes_no_bit():
    config, results, read = replace(LEAN, streamed_bytes=EVERYTHING), [], []
    for window in (0, 60_000):
        engine = engine_of(CpuBackend(1), replace(config, window_bytes=window), layers=5)
        results.append(loss_and_gradients(engine, batch_of(20)))
        read.append(engine.device.stream.bytes_read)
    np.testing.assert_equal(*results)
    assert read[1] <= 2 * engine.streamed_bytes < read[0]  # forward and backward, and not again for recomputing


def test_its_memory_is_as_planned():
    engine = engine_of(CpuBackend(1), config := replace(LEAN, streamed_bytes=EVERYTHING))
    planned, resident = footprint(engine, config, False), footprint(engine, LEAN, False)
    lookups = 2 * config.micro_batch * 64 * 4  # the rows that the training and the scoring plan are fed
    partial_sums = 4 * 128 * 64 * 4  # of a chunk's gradient, from the head's further pieces; its logits are not copied
    assert planned.bytes - resident.bytes <= planned.staging + lookups + partial_sums - planned.streamed
    assert planned.streamed == engine.streamed_bytes > 0 == resident.streamed


def test_an_id_outside_the_table_is_refused_and_the_next_batch_is_right():
    streamed, resident = (engine_of(CpuBackend(1), replace(LEAN, streamed_bytes=n)) for n in (EVERYTHING, 0))
    for field in ("inputs", "targets"):
        getattr(bad := batch_of(300), field)[200] = VOCAB
        with pytest.raises(GraphError, match="outside its table"):
            loss_and_gradients(streamed, bad)
    assert_same(streamed, resident)
