"""What a run would take, from its memory plan and a short rehearsal."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uzaleat.batch import Batch
from uzaleat.compute import is_gpu, open_backend
from uzaleat.config_file import train_options
from uzaleat.engine import Continuation, Device, Engine
from uzaleat.engine.prefixes import DISTINCT
from uzaleat.engine.weights import bytes_in
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph import TOKENS
from uzaleat.graph.plan import ITEM_BYTES, Buffer
from uzaleat.graph.shapes import DType
from uzaleat.monitor import Monitor
from uzaleat.options import Paths, seconds_of
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.plugins.runtime import Runtime
from uzaleat.system.files import cold_read_rate
from uzaleat.system.memory import machine_memory, peak_megabytes, resident_bytes
from uzaleat.training.callbacks.progress import SAMPLE_TOKENS, SAMPLES
from uzaleat.training.callbacks.validation import MAX_VALIDATION_SHARE, VALIDATIONS
from uzaleat.training.plan.announcement import announce
from uzaleat.training.plan.defaults import is_tuned_to_write
from uzaleat.training.plan.resuming import unfinished_precision
from uzaleat.training.plan.setup import Plan, Planner

REHEARSAL_SECONDS = 1.0  # for training, and a tenth of that for each of the rest
LONG_SECONDS = 10.0
ASKING_SHARE, ASKED_TOKENS = 0.12, 6000  # at most, for the table of before and after; and as much again for replay
BATCHES = 8  # that are looked at
LOADING_RATE, SAVING_RATE = 4e8, 4e8  # bytes a second: drawing or reading weights, and writing them to an SSD


@dataclass(frozen=True)
class Forecast:
    """For what is left of the run."""

    parameters: int | None
    peak_mb: float  # of the whole command
    gpu_mb: float | None  # on a GPU
    seconds: float  # once the data is tokenized, as it now is
    steps: int
    tokens_per_s: float
    device: str
    streamed_mb: float = 0.0  # of frozen weights that stay on the disk
    disk_seconds: float = 0.0  # in which the steps read those, if the system caches none; they compute meanwhile
    open_ended: bool = False  # it ends once its data is learned, so `seconds` and `steps` are the most


class _Pace(NamedTuple):
    """In seconds."""

    step: float
    scored_token: float = 0.0
    sampled_token: float = 0.0
    reading: float = 0.0  # in a step, from the disk


class _Stage(Device):
    """Layers of one shape share their memory here, so a rehearsal takes a run's time and a part of its memory."""

    def _variable(self, name: str, shape: tuple[int, ...], dtype: DType) -> Buffer:
        kind, _, rest = name.partition(".")
        role = f"{kind}.{rest.partition('.')[0] if kind == 'optimizer' else ''}.{shape}.{dtype}"
        if not self.holds(role):
            super()._variable(role, shape, dtype).write(np.zeros((), dtype))  # an unwritten page reads too fast
        return super()._variable(role, shape, dtype)


def _seconds(work: Callable[[], object], budget: float) -> float:
    """The mean over about `budget` seconds, after a first run that pays for fresh memory and cold caches."""
    began = time.perf_counter()
    work()
    if (first := time.perf_counter() - began) > LONG_SECONDS:  # then those hardly count
        return first
    began, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - began < budget:
        work()
        runs += 1
    return (time.perf_counter() - began) / runs


def _engine_pace(engine: Engine, batch: Batch, own: float, replayed: float, samples: bool, folder: Path) -> _Pace:
    """A mean step has so many tokens, and the `replayed` share no prefix. Any streamed weights will lie in `folder`."""
    twin = engine.twin(_Stage(engine.device.backend))
    part, stream, accumulator = next(batch.split(engine.micro_batch)), twin.device.stream, twin.accumulator

    def train() -> None:
        stream.bytes_read = 0
        accumulator.accumulate(part, 0, 0)

    computed = sum(counts.get(DISTINCT, counts[TOKENS]) for _, counts in accumulator.training.parts.of(part))
    parts = own / len(part.inputs) + replayed / computed
    computing = parts * _seconds(train, REHEARSAL_SECONDS)
    reading = stream.bytes_read and max(parts, 1) * stream.bytes_read / _disk_rate(folder)
    is_cached = machine_memory().free - resident_bytes() > stream.bytes
    brief, token = REHEARSAL_SECONDS / 10, [Continuation(0, 0, part.inputs[:1])]
    score = twin.validator()
    return _Pace(
        max(computing, 0 if is_cached else reading) + _seconds(lambda: twin.updater.update(0, 1), brief),
        _seconds(lambda: score(part), brief) / len(part.inputs),
        _seconds(lambda: twin.decoder.logits(token), brief) if samples else 0,
        reading,
    )


def _disk_rate(folder: Path) -> float:
    try:
        return cold_read_rate(next(one for one in (folder, *folder.parents) if one.exists()))
    except OSError as error:
        raise UzaleatError(f"cannot write in {folder}: {error.strerror}; name another --model") from error


def _plugin_pace(runtime: Runtime, batch: Batch, rate: float) -> _Pace:
    """It really trains, and what it learns is dropped."""
    step = _seconds(lambda: runtime.step(batch, rate), REHEARSAL_SECONDS)
    scoring = _seconds(lambda: runtime.losses(batch), REHEARSAL_SECONDS / 10) if runtime.can_score else 0
    return _Pace(step, scoring / len(batch.inputs))


def _besides_steps(plan: Plan, pace: _Pace, steps: float, tokens: float) -> float:
    """The seconds of a run's validations, samples and saves."""
    held, stepping = plan.data.held_out.tokens if plan.data.held_out else 0, steps * pace.step
    validation = min(held, plan.data.judged_tokens) * pace.scored_token
    if (config := plan.run.config).eval_every is not None:
        validations = float(config.eval_every and steps // config.eval_every)
    else:
        validations = min(VALIDATIONS - 1, steps - 1, 1 + MAX_VALIDATION_SHARE * stepping // max(validation, 1e-9))
    every = config.samples_every
    samples = min(SAMPLES, steps) - 1 if every is None else every and steps // every
    sample = (SAMPLE_TOKENS if config.max_tokens is None else config.max_tokens) * pace.sampled_token
    saves = stepping // seconds_of(config.save_every, "save_every")
    whole = learning = ITEM_BYTES * (plan.header.parameters or 0)
    if isinstance(plan.runtime, EngineRuntime):
        trace = plan.runtime.engine.trace
        whole, learning = (
            bytes_in(chain(*map(trace.holders, some))) for some in (trace.weights, trace.learning_weights)
        )
    files = whole / LOADING_RATE + (3 * saves * learning + (1 + bool(saves)) * whole) / SAVING_RATE
    can_ask = is_tuned_to_write(plan.header, plan.runtime, plan.data.train)
    asking = min(ASKING_SHARE * stepping, ASKED_TOKENS * pace.step / tokens) * can_ask * (1 + bool(config.replay))
    scoring = validations * validation + (held + (saves + 1) * tokens) * pace.scored_token
    return asking + scoring + samples * sample + files


def _rehearse(plan: Plan, starting: float, folder: Path) -> Forecast:
    runtime, run, config, length = plan.runtime, plan.run, plan.run.config, plan.run.config.length
    source = plan.batches(from_start=True)
    batches = list(islice(source, BATCHES))
    tokens, epoch_steps = statistics.mean(len(batch.inputs) for batch in batches), BATCHES / source.epoch
    scoring, own, tokens = 0.0, tokens, tokens / (1 - (config.replay or 0))
    if isinstance(runtime, EngineRuntime):
        samples = config.samples_every != 0 and not runtime.plugin.masked and plan.objective.output == "logits"
        pace = _engine_pace(runtime.engine, batches[0], own, tokens - own, samples, folder)
        scoring = plan.objective.scorings * own * pace.scored_token  # in a step
        pace = pace._replace(step=pace.step + scoring)
    else:
        pace = _plugin_pace(runtime, batches[0], config.lr)

    reference = scoring * (plan.objective.uses_reference and not run.step)  # for a step's records
    if length.unit == "time":
        seconds = max(length.amount - run.seconds, starting + pace.step)
        besides = _besides_steps(plan, pace, seconds / pace.step, tokens)
        left = seconds - starting - besides
        steps = max(1, round(max(left / (pace.step + reference), (left - reference * epoch_steps) / pace.step)))
    else:
        left = length.amount - run.step if length.unit == "steps" else (length.amount - run.epochs) * epoch_steps
        steps = max(1, math.ceil(left))
        seconds = starting + steps * pace.step + _besides_steps(plan, pace, steps, tokens)
        seconds += reference * min(steps, epoch_steps)
    need = plan.need
    peak_mb = max(need.host / 2**20, plan.peak_mb) if need else peak_megabytes()
    gpu_mb = need.device / 2**20 if need and is_gpu(runtime.backend) else None
    rest = config.streamed_bytes / 2**20, steps * pace.reading, config.open_ended
    return Forecast(plan.header.parameters, peak_mb, gpu_mb, seconds, steps, tokens / pace.step, run.device, *rest)


def forecast(
    data: Paths = (), *, monitor: Monitor | None = None, began: float | None = None, **options: Any
) -> Forecast:
    """What `train` would take with the same arguments: `uzaleat train --dry-run`.

    It writes only the token cache, and any `write_config`.
    """
    began = time.monotonic() if began is None else began
    asked, monitor = train_options({"data": data, **options}), monitor or Monitor()
    if asked.cluster:
        raise OptionError("--dry-run plans for one machine; leave out --cluster")
    with ExitStack() as stack:
        backend = open_backend(asked, monitor, True, unfinished_precision(asked))
        planner = Planner(asked, backend, monitor, stack, writes=False)
        plan = planner.plan()
        announce(plan, asked, monitor)
        return _rehearse(plan, time.monotonic() - began - planner.data_seconds, asked.model_path.resolve().parent)
