"""Times whole training steps on random tokens."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from uzaleat.backends.vulkan import CompiledShader, ShaderSurvey
from uzaleat.batch import Batch
from uzaleat.benchmarking.profiling import Profile, profile
from uzaleat.compute import open_backend
from uzaleat.engine import Adapter, Engine
from uzaleat.graph.plan import Backend
from uzaleat.importing import open_base
from uzaleat.modelfile.filling import fill
from uzaleat.monitor import Monitor
from uzaleat.options import BenchOptions, LoadOptions
from uzaleat.plugins.engine_runtime import EngineRuntime, open_runtime
from uzaleat.plugins.plugin import check_settings
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.sizes import Sizes, fixed_sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.system.memory import peak_megabytes
from uzaleat.training.plan.agreement import check_agrees
from uzaleat.training.plan.defaults import default_rate, optimizer_settings
from uzaleat.training.plan.memory import MemoryBudget, Start, may_round
from uzaleat.training.plan.sizing import FINE_TUNING
from uzaleat.training.plan.tuning import TEXT_CONTEXT
from uzaleat.training.plan.unused_flags import check_sizes

DEFAULT_SIZES = Sizes(hidden=128, layers=4, vocab=2048, context=128)
DEFAULT_BATCH, DEFAULT_SECONDS = 8, 5.0
MIN_STEPS, MAX_PROFILED_STEPS = 3, 20


@dataclass(frozen=True)
class BenchResult:
    tokens_per_s: float  # in the median step; 0 with `shaders`
    parameters: int | None
    peak_mb: float  # of the whole process
    steps: int
    device: str
    profile: Profile | None = None
    shaders: list[CompiledShader] | None = None


class _Subject(NamedTuple):
    """A model that has started, and has no weights yet."""

    runtime: Runtime
    rows: int
    start: Start | None = None
    load: Callable[[Engine], None] = Engine.initialize


def bench(*, monitor: Monitor | None = None, **options: Any) -> BenchResult:
    """The options are the flags of `uzaleat bench`. The first step, which builds the plans, is not timed."""
    asked, monitor = BenchOptions.of(options), monitor or Monitor()
    backend = open_backend(asked, monitor, training=True, surveys=asked.shaders)
    with ExitStack() as stack:
        runtime, rows, start, load = (_new if asked.from_ is None else _pretrained)(asked, backend, monitor, stack)
        if asked.profile or asked.shaders:
            runtime.require_engine("--profile" if asked.profile else "--shaders")
        if isinstance(runtime, EngineRuntime):
            engine = runtime.engine
            engine.optimizer_settings = replace(optimizer_settings(runtime), even_rates=bool(start))
            engine.micro_batch = min(engine.micro_batch, rows * runtime.context)
            MemoryBudget(asked, backend).fit(runtime, rows, monitor, 0, start)
            if isinstance(backend, ShaderSurvey):
                _ = engine.updater  # which loads the plans of a whole step
                shaders = sorted(backend.shaders.values(), key=lambda one: one.shader)
                return BenchResult(0, runtime.parameters, peak_megabytes(), 0, backend.name, shaders=shaders)
            engine.device.stream.spill.folder = Path.cwd()
            load(engine)
        elif asked.memory:
            monitor.warning(f"{runtime.source.name} keeps its own weights, so --memory holds for all but those")
        return _time_steps(runtime, rows, asked)


def _new(asked: BenchOptions, backend: Backend, monitor: Monitor, stack: ExitStack) -> _Subject:
    runtime = stack.enter_context(open_runtime(PluginSource.chosen_by(asked), backend, monitor.note, asked.threads))
    runtime.plugin.configure(fixed_sizes(asked, {}), asked.settings)
    rows = asked.batch or runtime.plugin.defaults.get("batch", DEFAULT_BATCH)
    sizes = replace(DEFAULT_SIZES, **fixed_sizes(asked, runtime.plugin.defaults))
    runtime.start(sizes, asked.settings, asked.seed or 0)
    check_settings(runtime.source.name, asked.settings, runtime.plugin.settings)
    check_sizes(runtime, asked, monitor)
    return _Subject(runtime, rows)


def _pretrained(asked: BenchOptions, backend: Backend, monitor: Monitor, stack: ExitStack) -> _Subject:
    """With the context and the batch that `train` takes for plain text."""
    assert asked.from_ is not None
    base, name = open_base(asked.from_, monitor, asked.context), Path(asked.from_)
    header = structs.replace(base.header, adapter=Adapter(asked.lora) if asked.lora else None)
    options = LoadOptions(**{option: x for option, x in vars(asked).items() if option in vars(LoadOptions())})
    check_agrees(header, options, name, "--from")
    runtime = stack.enter_context(header.begin(options, backend, monitor, name))
    engine = runtime.require_engine("--from")
    runtime.use_context(asked.context or min(TEXT_CONTEXT, header.sizes.context))
    if asked.lora:
        engine.keep_forms(header.forms)
        engine.memory_config = replace(engine.memory_config, frozen_bits=base.frozen_bits)
    rows = asked.batch or max(1, round((FINE_TUNING.step_tokens or 0) / runtime.context))
    load = partial(fill, read=base.read, from_bf16=base.frozen_bits == 16)
    return _Subject(runtime, rows, Start(rounds=may_round(engine, header), lazy=base.lazy), load)


def _time_steps(runtime: Runtime, rows: int, asked: BenchOptions) -> BenchResult:
    sizes = replace(runtime.sizes, context=runtime.context)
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
    if not asked.profile:
        return result
    engine = runtime.require_engine("--profile")
    return replace(result, profile=profile(engine, timed_step, min(len(times), MAX_PROFILED_STEPS)))
