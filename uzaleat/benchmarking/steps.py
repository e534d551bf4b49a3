"""Times whole training steps on random tokens."""

import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from uzaleat.batch import Batch
from uzaleat.benchmarking.profiling import Profile, profile
from uzaleat.compute import open_backend
from uzaleat.monitor import Monitor
from uzaleat.options import BenchOptions
from uzaleat.plugins.engine_runtime import EngineRuntime, open_runtime
from uzaleat.plugins.plugin import check_settings
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.sizes import Sizes, fixed_sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.system.memory import peak_megabytes
from uzaleat.training.plan.defaults import default_rate, optimizer_settings
from uzaleat.training.plan.memory import MemoryBudget
from uzaleat.training.plan.unused_flags import check_sizes

DEFAULT_SIZES = Sizes(hidden=128, layers=4, vocab=2048, context=128)
DEFAULT_BATCH, DEFAULT_SECONDS = 8, 5.0
MIN_STEPS, MAX_PROFILED_STEPS = 3, 20


@dataclass(frozen=True)
class BenchResult:
    tokens_per_s: float  # in the median step
    parameters: int | None
    peak_mb: float  # of the whole process
    steps: int
    device: str
    profile: Profile | None = None


def bench(*, monitor: Monitor | None = None, **options: Any) -> BenchResult:
    """The options are the flags of `uzaleat bench`. The first step, which builds the plans, is not timed."""
    asked = BenchOptions.of(options)
    monitor = monitor or Monitor()
    with open_runtime(
        PluginSource.chosen_by(asked), open_backend(asked, monitor, training=True), monitor.note, asked.threads
    ) as runtime:
        return _time_steps(runtime, asked, monitor)


def _time_steps(runtime: Runtime, asked: BenchOptions, monitor: Monitor) -> BenchResult:
    runtime.plugin.configure(fixed_sizes(asked, {}), asked.settings)
    rows = asked.batch or runtime.plugin.defaults.get("batch", DEFAULT_BATCH)
    sizes = replace(DEFAULT_SIZES, **fixed_sizes(asked, runtime.plugin.defaults))
    runtime.start(sizes, asked.settings, asked.seed or 0)
    check_settings(runtime.source.name, asked.settings, runtime.plugin.settings)
    check_sizes(runtime, asked, monitor)
    profiled = runtime.require_engine("--profile") if asked.profile else None
    if isinstance(runtime, EngineRuntime):
        runtime.engine.optimizer_settings = optimizer_settings(runtime)
        runtime.engine.micro_batch = min(runtime.engine.micro_batch, rows * sizes.context)
        MemoryBudget(asked, runtime.backend).fit(runtime, rows, monitor, sample_every=0)
        runtime.engine.initialize()
    elif asked.memory:
        monitor.warning(f"{runtime.source.name} keeps its own weights, so --memory holds for all but those")

    random, rate = np.random.default_rng(asked.seed or 0), default_rate(runtime) / 10

    def timed_step() -> float:
        inputs, targets = random.integers(sizes.vocab, size=(2, rows * sizes.context), dtype=np.int32)
        batch = Batch(inputs, targets, np.arange(rows + 1, dtype=np.int32) * sizes.context)
        began = time.perf_counter()
        runtime.step(batch, rate)
        return time.perf_counter() - began

    timed_step()
    times: list[float] = []
    until = time.perf_counter() + (asked.seconds or DEFAULT_SECONDS)
    while time.perf_counter() < until or len(times) < MIN_STEPS:
        times.append(timed_step())
    speed = rows * sizes.context / statistics.median(times)
    result = BenchResult(speed, runtime.parameters, peak_megabytes(), len(times), runtime.backend.name)
    if not profiled:
        return result
    return replace(result, profile=profile(profiled, timed_step, min(len(times), MAX_PROFILED_STEPS)))
