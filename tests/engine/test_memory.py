"""What each way of saving memory saves, and the order in which they are tried."""

import tracemalloc
from importlib.resources import files

import numpy as np
import pytest

from tests.engine.samples import built_in, module_of, random_batch, values_of
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Engine, MemoryConfig
from uzaleat.engine.memory import first_fitting, footprint
from uzaleat.gutr import parse

ROWS, CONTEXT = 8, 10


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (900, MemoryConfig(80)),
        (899, MemoryConfig(40)),
        (650, MemoryConfig(30)),
        (550, MemoryConfig(10)),
        (549, MemoryConfig(40, True)),
        (509, MemoryConfig(40, False, 8)),
        (349, MemoryConfig(40, True, 8)),
        (309, None),
    ],
)
def test_the_batch_is_split_evenly_before_recomputing_and_that_comes_before_8_bits(room, expected):
    def fits(memory_config):
        state = {32: 500, 8: 300}[memory_config.optimizer_bits]
        return state + memory_config.micro_batch * (1 if memory_config.recomputes else 5) <= room

    assert first_fitting(MemoryConfig(ROWS * CONTEXT), ROWS, CONTEXT, fits) == expected


def test_a_run_that_was_lean_never_widens_again():
    assert first_fitting(MemoryConfig(40, True, 8), ROWS, CONTEXT, lambda one: one.micro_batch < 40) == MemoryConfig(
        30, True, 8
    )


@pytest.mark.parametrize("memory_config", [MemoryConfig(82), MemoryConfig(41, True, 8)])
def test_the_footprint_is_what_numpy_then_allocates(memory_config):
    """Each buffer here is small enough to come from NumPy, which reports to tracemalloc."""
    engine = Engine(module_of("gpt", hidden=96).forward, 53, 41, CpuBackend(1))
    planned = footprint(engine, memory_config, decodes=True).bytes
    assert engine.device.bytes == 0
    engine.memory_config = memory_config
    tracemalloc.start()
    _ = engine.updater, engine.scorer, engine.decoder
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    tracemalloc.stop()
    assert sum(trace.size for trace in arrays.traces) == pytest.approx(planned, rel=0.01)


def test_recomputing_saves_most_of_a_deep_models_activations():
    source = (files("uzaleat.models") / "gpt2.gutr").read_text()
    module = parse(source, "gpt2.gutr").run({"V": 64, "ctx_len": 512, "H": 64, "L": 16}, {}, print)
    engine = Engine(module.forward, 64, 512, CpuBackend(1))
    state = 16 * engine.parameters
    kept, recomputing = (footprint(engine, MemoryConfig(1024, again), False).bytes - state for again in (False, True))
    assert recomputing < kept / 3


def test_8_bits_move_the_weights_much_as_32_do(backend):
    def change(bits):
        engine = built_in("gpt2", backend, hidden=48)
        engine.optimizer_bits, before = bits, values_of(engine.weights())
        for step in range(8):
            engine.train_step(random_batch([30, 11], step), 0.001)
        assert any(buffer.dtype == "int32" for buffer in engine.optimizer_state().values()) == (bits == 8)
        return np.concatenate([(after - before[name]).ravel() for name, after in values_of(engine.weights()).items()])

    exact = change(32)
    assert np.linalg.norm(change(8) - exact) < 0.03 * np.linalg.norm(exact)
