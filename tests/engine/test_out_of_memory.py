"""A model that does not fit gets a message, and neither a MemoryError nor an end at the system's hands."""

import multiprocessing
import resource
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.engine.samples import built_in, random_batch
from tests.graph.cases import f
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Engine
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult

MIB = 2**20


def engine_with(weights, mib_each):
    def forward(tokens):
        tables = [f.param(f"table{i}", [mib_each * MIB // 8, 2]) for i in range(weights)]
        return ForwardResult(sum(f.embedding(table, tokens) for table in tables))

    return Engine(forward, 2, 8, CpuBackend(1))


def test_weights_that_each_fit_but_not_together():
    with pytest.raises(UzaleatError, match="choose a smaller model"):
        engine_with(2048, 8191).weights()


def test_weights_that_fit_but_not_with_what_training_needs():
    backend = CpuBackend(1)
    backend.limits = replace(backend.limits, memory_bytes=MIB)
    engine = built_in("gpt2", backend)
    with pytest.raises(UzaleatError, match=r"needs at least \d+ MiB of memory, and there is 1 MiB"):
        engine.train_step(random_batch([5]), 0.01)


def start_with_512_mib(weights, mib_each):
    engine, before = engine_with(weights, mib_each), resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 512 * MIB, before[1]))
    try:
        engine.initialize()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
@pytest.mark.parametrize(
    ("weights", "mib_each", "message"),
    [(1, 1024, "cannot get 1,024.0 MiB"), (2000, 1, "cannot get 1.0 MiB"), (1, 400, "no memory is left to start")],
)
def test_memory_that_the_system_refuses(weights, mib_each, message):
    """In a new process, since the heap of one that has run other tests may have that much free."""
    with multiprocessing.get_context("spawn").Pool(1) as pool, pytest.raises(UzaleatError, match=message):
        pool.apply(start_with_512_mib, (weights, mib_each))
