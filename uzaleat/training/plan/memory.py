"""Keeps a run within its memory: the command's on the host, and on a GPU the device's too."""

import gc
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from uzaleat.compute import is_gpu
from uzaleat.engine import Engine, MemoryConfig
from uzaleat.engine.feeding import CHUNK_TILE
from uzaleat.engine.memory import Footprint, first_fitting, footprint, leanest, state_bytes
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.plan import ITEM_BYTES, Backend
from uzaleat.modelfile.header import Header
from uzaleat.monitor import Monitor
from uzaleat.options import PlannedOptions, bytes_of, size_text
from uzaleat.plugins.engine_runtime import EngineRuntime, open_runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.system.memory import machine_memory, peak_megabytes, resident_bytes, trim_heap
from uzaleat.training.plan.sizing import LADDER

MIB = 2**20
RUNNING_BYTES = 8 * MIB  # that a run adds besides its plans: batches, the display, the pieces of a save
INSTRUCTION_BYTES = 2048  # as Python objects and C structs
MARGIN_BYTES = 6 * MIB  # two commands differ by less, so a resumed run has room for what it began with
DEVICE_SHARE = 0.9  # of a GPU's memory; the rest is the desktop's
RESIDENT_SHARE = 0.9  # of the host's memory, up to which a run that streams keeps some of its weights
WINDOW_SHARES = 1.0, 0.8  # of the streamed weights for each layer; the head is among those, so either may hold a layer
MIN_PARAMETER_BYTES = 10  # itself, its gradient, and two moments in 8 bits
SHORTEST_CONTEXT = 32
COPIES_IN_PACKING = 3  # of a weight that is read, perhaps grown, and then packed


class Need(NamedTuple):
    host: int  # the command's peak resident memory
    device: int
    spare: int = 0  # that the run may take besides, where the model is


class Start(NamedTuple):
    """What a run starts from."""

    file: Path | None = None  # of a model that it trains further, which fixes its sizes
    resumes: bool = False
    rounds: bool = False  # its frozen weights may be held in fewer bits
    lazy: Collection[str] = ()  # the weights that come some rows at a time
    host_bytes: int = 0  # that its objective holds


def may_round(engine: Engine, header: Header) -> bool:
    """Whether its frozen weights may be held in fewer bits than they came in."""
    return header.additions.freezes and not (engine.keeps_forms or engine.frozen_bits < 16 or header.gguf_type)


def _prefer_int8(engine: Engine) -> bool:
    """Returns whether that changes its precision. Beside a quantized matrix's own error, 8 bits add little."""
    return engine.trace.is_quantized and engine.device.backend.prefer_int8()


class MemoryBudget:
    """`total` is for the whole command: --memory, or else what it holds now and what is free."""

    def __init__(self, options: PlannedOptions, backend: Backend) -> None:
        self._options, self._backend = options, backend
        self.asked = None if options.memory is None else bytes_of(options.memory, "memory")
        self._installed, free = machine_memory()
        self.total = min(self.asked, self._installed) if self.asked else free
        on_device = min(int(backend.limits.memory_bytes * DEVICE_SHARE), backend.limits.free_bytes)
        self._on_device = on_device if is_gpu(backend) else math.inf

    @property
    def spare(self) -> int:
        """What the command may still take on the host."""
        return max(0, self.total - resident_bytes() - RUNNING_BYTES - MARGIN_BYTES)

    @property
    def room(self) -> int:
        """About what a model's weights, state and activations may take."""
        limits = self._backend.limits
        return int(min(self._on_device, max(0, self.spare - limits.host_bytes) if limits.shares_memory else math.inf))

    def _need(self, engine: Engine, planned: Footprint, held: int, lazy: Collection[str] = ()) -> Need:
        limits, freezes = self._backend.limits, engine.trace.additions.freezes
        # A weight gets its first values on the host, before its gradient and moments are in use.
        whole = (weight for weight in engine.trace.weights if not (freezes and weight.name in lazy))
        largest = ITEM_BYTES * max((math.prod(weight.shape) for weight in whole), default=0)
        running = RUNNING_BYTES + limits.host_bytes + INSTRUCTION_BYTES * planned.instructions
        running += planned.staging * is_gpu(self._backend)
        loading = largest * (COPIES_IN_PACKING if freezes else 1)
        return Need(held + running + max(loading, planned.bytes * limits.shares_memory), planned.bytes)

    def _holds(self, need: Need, margin: int = MARGIN_BYTES) -> bool:
        return need.host + margin <= self.total and need.device <= self._on_device

    def fit(
        self, runtime: EngineRuntime, rows: int, monitor: Monitor, sample_every: int | None, start: Start | None = None
    ) -> Need:
        """Makes the engine as lean as it must be, before its memory is taken."""
        engine, first = runtime.engine, runtime.engine.memory_config
        fitted = partial(self._fit, runtime, rows, sample_every, start or Start())
        _prefer_int8(engine)
        need, before = fitted()
        if _prefer_int8(engine):  # it has just chosen to round its frozen weights, and the plans change with that
            need, _ = fitted()
        if self._options.precision == "int8" and not engine.trace.quantized:
            raise OptionError(
                "--precision int8 needs --lora, and a base in 16 bits or fewer, such as `uzaleat import --quantize` "
                "makes; or leave it out"
            )
        if before:
            savings = _savings(engine.memory_config, first, rows, engine.context)
            monitor.note(f"To stay within {self._limit(before)}, it {savings}.")
        return need

    def _fit(
        self, runtime: EngineRuntime, rows: int, sample_every: int | None, start: Start
    ) -> tuple[Need, Need | None]:
        """What it now needs; and if it had to change, what it needed before."""
        engine = runtime.engine
        adapts, decodes = engine.trace.additions.freezes, sample_every != 0
        least = engine.learning_parameters * (MIN_PARAMETER_BYTES - 1) + (0 if adapts else engine.parameters)
        if least > max(self._backend.limits.memory_bytes, 2**32):
            need_at_least = Need(least * self._backend.limits.shares_memory, least)
            raise self._refusal(runtime, need_at_least, "over", decodes, start)

        @cache
        def planned(config: MemoryConfig) -> Footprint:
            found = footprint(engine, config, bool(sample_every) if config.streamed_bytes else decodes)
            if config != first:  # a plan's objects refer to each other, so those of the candidates would pile up
                gc.collect()
                trim_heap()
            return found

        planned(first := engine.memory_config)  # planning itself takes memory, which the process keeps
        held = resident_bytes() + start.host_bytes

        def need(config: MemoryConfig) -> Need:
            return self._need(engine, planned(config), held, start.lazy)

        def fits(config: MemoryConfig) -> bool:
            margin = 0 if start.resumes and config == first else MARGIN_BYTES
            unplanned = self._need(engine, Footprint(state_bytes(engine, config)), held, start.lazy)
            return self._holds(unplanned, margin) and self._holds(need(config), margin)

        if not (config := first_fitting(first, rows, engine.context, fits, adapts, start.rounds)):
            last = leanest(first, engine.context, adapts, start.rounds)
            raise self._refusal(runtime, need(last), "about", decodes, start)
        if config.streamed_bytes > first.streamed_bytes:
            windows = (int(share * planned(config).streamed / runtime.sizes.layers) for share in WINDOW_SHARES)
            config = next(filter(fits, [replace(config, window_bytes=size) for size in windows]), config)
            kept = self._left_over(need(config), RESIDENT_SHARE * self.total)  # to keep the last weight gains little
            config = replace(config, streamed_bytes=max(planned(config).streamed - kept, first.streamed_bytes, 1))
        engine.memory_config = config
        spare = self._left_over(need(config), self.total - MARGIN_BYTES)
        return need(config)._replace(spare=spare), need(first) if config != first else None

    def _left_over(self, need: Need, total: float) -> int:
        on_host = total - need.host if self._backend.limits.shares_memory else math.inf
        return int(max(0, min(on_host, self._on_device - need.device)))

    def _limit(self, need: Need) -> str:
        """The one that `need` is over."""
        if need.device > self._on_device:
            return f"the {size_text(int(self._on_device))} that {self._backend.name} can spare"
        if self.total == self.asked:
            return f"--memory {self._options.memory}"
        return f"the {size_text(self.total)} that this machine {'has' if self.asked else 'has free'}"

    def _refusal(self, runtime: EngineRuntime, need: Need, bound: str, decodes: bool, start: Start) -> UzaleatError:
        on_device = need.device > self._on_device
        needed = need.device if on_device else MIB * math.ceil((need.host + 2 * MARGIN_BYTES) / MIB)
        ways = ["leave out --gpu and --device"] * on_device
        if not on_device and needed <= self._installed:
            ways.append(f"give --memory {needed // MIB}M" if self.asked else "close other programs")
        if runtime.engine.optimizer_settings.even_rates:  # it is pretrained
            if not runtime.engine.trace.additions.freezes:
                ways.append("add --lora 8")
            elif start.file and not (start.rounds or runtime.engine.trace.quantized):
                ways.append(f"let a copy of its weights be rounded, with --from {start.file} and a new --model")
            ways += ["give a shorter --context"] * (runtime.context > SHORTEST_CONTEXT)
            ways.append("start --from a smaller model")
        elif fitting := self._sizes_that_fit(runtime, decodes):
            ways.append(f"train {'a new --model ' * bool(start.file)}with {fitting}, which fits")
        return UzaleatError(
            f"training {runtime.parameters:,} parameters needs {bound} {size_text(needed)}, which is more than "
            f"{self._limit(need)}; {', or '.join(ways) or 'choose a smaller --hidden, --layers or --vocab'}"
        )

    def _sizes_that_fit(self, runtime: EngineRuntime, decodes: bool) -> str | None:
        """Their flags. Each candidate is traced and planned, since only the model knows what its sizes cost."""
        for sizes in _smaller(runtime.sizes):
            with suppress(UzaleatError), open_runtime(runtime.source, self._backend) as smaller:
                assert isinstance(smaller, EngineRuntime)
                smaller.start(
                    sizes, {n: x for n, x in self._options.settings.items() if n in runtime.plugin.settings}, 0
                )
                if (engine := smaller.engine).parameters * MIN_PARAMETER_BYTES > self.room:
                    continue
                engine.optimizer_settings = runtime.engine.optimizer_settings
                planned = footprint(engine, leanest(engine.memory_config, sizes.context), decodes)
                if self._holds(self._need(engine, planned, resident_bytes()), 2 * MARGIN_BYTES):
                    return f"--hidden {sizes.hidden} --layers {sizes.layers} --context {sizes.context}"
        return None


def warn_if_over(options: PlannedOptions, peak_before_mb: float, monitor: Monitor) -> None:
    """What a driver or a plugin takes for itself cannot be planned. A peak from before the run is not the run's."""
    if options.memory and (peak := peak_megabytes()) > max(bytes_of(options.memory, "memory") / MIB, peak_before_mb):
        monitor.warning(f"the memory has reached {peak:,.0f} MiB, which is over --memory {options.memory}")


def _smaller(sizes: Sizes) -> Iterator[Sizes]:
    """The largest first, and with a shorter context only if nothing else will do."""
    rungs = dict.fromkeys((min(hidden, sizes.hidden), min(layers, sizes.layers)) for hidden, layers in LADDER[::-1])
    shorter = (sizes.context >> halvings for halvings in range(2, 20, 2))
    for context in [sizes.context, *(length for length in shorter if length >= SHORTEST_CONTEXT)]:
        candidates = (replace(sizes, hidden=hidden, layers=layers, context=context) for hidden, layers in rungs)
        yield from (candidate for candidate in candidates if candidate != sizes)


def _savings(config: MemoryConfig, first: MemoryConfig, rows: int, context: int) -> str:
    at_once = config.micro_batch // context
    ways = [f"runs a batch of {rows:,} rows {at_once:,} at a time"] * (at_once < rows)
    ways += ["recomputes activations"] * config.recomputes
    ways += [f"scores {CHUNK_TILE} tokens at a time"] * config.small_chunks
    ways += [f"holds the frozen weights in {config.frozen_bits} bits"] * (config.frozen_bits < first.frozen_bits)
    ways += ["holds the optimiser's state in 8 bits"] * (config.optimizer_bits == 8)
    if config.streamed_bytes:
        ways.append(f"streams {size_text(config.streamed_bytes)} of frozen weights from the disk")
    return " and ".join(filter(None, [", ".join(ways[:-1]), *ways[-1:]]))
