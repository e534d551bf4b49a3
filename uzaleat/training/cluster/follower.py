"""How the ranks join a run, and what those other than rank 0 then do."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from uzaleat.components import Component
from uzaleat.compute import is_gpu, open_backend
from uzaleat.errors import Dismissed, UzaleatError
from uzaleat.graph.plan import Backend
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import Header
from uzaleat.modelfile.weights import load_optimizer_state
from uzaleat.monitor import Monitor
from uzaleat.objectives import Objective
from uzaleat.options import TrainOptions
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.system.cache import cache_folder
from uzaleat.system.processes import usable_cores
from uzaleat.system.signals import DeferredSignals
from uzaleat.training.cluster.network import Network
from uzaleat.training.cluster.replica import Average, Begin, End, Probe, Replica, Step, require_extension, unpack
from uzaleat.training.plan.components import objective_of
from uzaleat.training.plan.resuming import unfinished_precision
from uzaleat.training.plan.setup import configure_engine


class OnlyWarnings(Monitor):
    """For a rank other than 0, which is named in each."""

    def __init__(self, monitor: Monitor, network: Network) -> None:
        self._monitor, self._name = monitor, network.name

    def warning(self, text: str) -> None:
        self._monitor.warning(f"{self._name}: {text}")


def join(network: Network, options: TrainOptions, monitor: Monitor) -> tuple[TrainOptions, Backend]:
    """Ranks on one machine share its cores. All take one precision, since half scales the gradients that they sum."""
    network.all_of(network.check_threads)
    own = version("uzaleat"), options.sync_every, None if network.rank else unfinished_precision(options)
    versions, intervals, (earlier, *_) = zip(*network.gather(own), strict=True)
    cores = max(1, usable_cores() // network.sharers())
    options = replace(options, threads=options.threads or cores, sync_every=intervals[0])

    def start() -> Backend:
        if len(set(versions)) > 1:
            raise UzaleatError(f"the ranks must have one version of uzaLEAT, and have {', '.join(versions)}")
        return open_backend(options, monitor, True, earlier)

    backend = network.all_of(start)
    kind = backend.precision == "half", backend.precision == "half" and is_gpu(backend)  # which may yet avoid its fp16
    if len(set(network.gather(kind))) > 1:
        backend = network.all_of(lambda: open_backend(replace(options, precision="fp32"), Monitor(), True))
    return options, backend


class Follower:
    def __init__(self, network: Network, options: TrainOptions, backend: Backend, monitor: Monitor) -> None:
        self._network, self._options, self._backend, self._monitor = network, options, backend, monitor
        self._stack = ExitStack()

    def follow(self) -> Any:
        """Returns the run's result. Ctrl-C reaches every rank, and is left to rank 0, which needs these to save."""
        try:
            with DeferredSignals(lambda: None, has_deadline=False), self._stack:
                while not isinstance(order := self._network.receive(), End):
                    self._obey(order)
        except Dismissed:
            raise
        except BaseException as error:
            self._network.end_all_at_exit()
            if isinstance(error, UzaleatError | OSError):
                raise UzaleatError(f"{self._network.name}: {error}") from error
            raise
        if order.result is None:
            raise Dismissed("rank 0 has ended the run")
        return order.result

    def _obey(self, order: Probe | Begin | Step | Average) -> None:
        match order:
            case Probe(values):
                self._network.sum(np.zeros(values, np.float32))
            case Begin(task):
                cache_folder().mkdir(parents=True, exist_ok=True)  # the usual temporary folder may be in memory
                with tempfile.NamedTemporaryFile(dir=cache_folder(), suffix=".uleat") as file:
                    file.writelines(iter(self._network.broadcast, b""))
                    file.flush()
                    self._replica = self._network.all_of(lambda: self._start(Checkpoint(Path(file.name)), task))
                self._network.gather(self._replica.weight_count())
            case Step(shard, whole, rate, averages):
                self._replica.step(unpack(shard), whole, rate, averages)
            case Average():
                self._replica.average()

    def _start(self, file: Checkpoint, task: str) -> Replica:
        header, options = Header.read(file), self._options
        file.path = options.model_path  # for messages
        if header.runs[-1].config.precision == "int8" != self._backend.precision:  # rank 0 has since chosen it
            own = replace(options, precision="fp32" if is_gpu(self._backend) else "int8")
            self._backend = open_backend(own, Monitor(), True)
        runtime = self._stack.enter_context(header.start(file, options, self._backend, self._monitor, weights=False))
        require_extension(runtime)
        run = header.runs[-1]
        if isinstance(runtime, EngineRuntime):
            engine = runtime.engine
            runtime.use_context(run.config.context or runtime.context)
            configure_engine(engine, header, objective_of(run.config, Component("objective", task).build(Objective)))
            header.weights_in(file).load(engine)
            if run.step:
                load_optimizer_state(file, engine, run.config.optimizer_bits)
            _ = engine.updater  # the plans are built now, and a lack of memory is told before the first step
        return Replica(runtime, self._network, options.sync_every or 1)
