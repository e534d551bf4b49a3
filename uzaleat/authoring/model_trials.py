"""The trials of `uzaleat check` for a model."""

import math
import sys
import time
from dataclasses import replace
from typing import ClassVar

import numpy as np

from uzaleat.authoring.trials import Log, UntriedError
from uzaleat.batch import UNSCORED, Batch
from uzaleat.compute import best_gpu, open_backend
from uzaleat.engine import NotFiniteError
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import TOLERANCE, Backend
from uzaleat.graph.tensor import Array
from uzaleat.monitor import Monitor
from uzaleat.objectives.base import require_finite
from uzaleat.options import ComputeOptions, LoadOptions
from uzaleat.plugins.engine_runtime import EngineRuntime, open_runtime
from uzaleat.plugins.plugin import check_settings
from uzaleat.plugins.runtime import Runtime, missing_extensions
from uzaleat.plugins.sizes import Sizes, fixed_sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.sampling import Sampler
from uzaleat.system.stdout import silenced
from uzaleat.training.plan.defaults import default_rate, optimizer_settings
from uzaleat.training.plan.unused_flags import check_sizes

SIZES = Sizes(hidden=64, layers=2, vocab=320, context=32)
OWN_SIZES = vars(SIZES).keys() - {"vocab", "context"}  # those that a model's defaults may change
PATTERN = np.array([104, 300, 101, 7, 108, 111, 32, 119, 275, 114, 100], np.int32)
ROWS = 4
COMPARED_STEPS = 5
SAFE_LOSS_SCALE = 2.0**8  # under half, an overflow would skip a step that the CPU takes
MAX_STEPS, MAX_LEARNING_SECONDS = 300, 30
CLEAR_FALL, MIN_FALL = 0.5, 0.02  # as shares of the first loss


def _pattern(runtime: Runtime, length: int, start: int = 0) -> list[int]:
    ids: list[int] = np.resize(np.roll(PATTERN % runtime.sizes.vocab, -start), length).tolist()
    return ids


def _batch(runtime: Runtime, step: int) -> Batch:
    context, mask = runtime.sizes.context, runtime.sizes.vocab - 1
    rows = np.array([_pattern(runtime, context + 1, step + 3 * row) for row in range(ROWS)])
    inputs, targets = rows[:, :-1], rows[:, 1:]
    if runtime.plugin.masked:
        hidden = (np.arange(context) + step) % min(4, context) == 0
        inputs, targets = np.where(hidden, mask, inputs), np.where(hidden, inputs, UNSCORED)
    return Batch.of(inputs.tolist(), targets.tolist())


def _write(runtime: Runtime, prompt: int, max_tokens: int, temperature: float = 0, seed: int = 0) -> list[int]:
    if not runtime.plugin.writes:
        return []
    runtime.reader.forget()
    tokens = _pattern(runtime, min(prompt, runtime.sizes.context))
    if "model_generate" in runtime.plugin:
        return runtime.generate(tokens, max_tokens, temperature, 0.9, seed)
    sampler = Sampler(temperature, 0.9, seed=seed)
    for _ in range(max_tokens):
        tokens.append(sampler.draw(runtime.reader.logits_after(tokens)))
    return tokens[-max_tokens:]


def _difference(results: dict[str, Array], expected: dict[str, Array], tolerance: float) -> str | None:
    """The first that is beyond rounding."""
    for name, values in expected.items():
        worst = np.abs(results[name] - values).argmax()
        got, wanted = results[name].flat[worst], values.flat[worst]
        if not abs(got - wanted) <= max(tolerance * np.abs(values).max(), 1e-4):
            return f"in {name}: {got:.4f} against {wanted:.4f}"
    return None


def _print(line: str) -> None:
    sys.stdout.write(line + "\n")


def open_gpu(options: ComputeOptions) -> Backend:
    """--device, else the best GPU."""
    try:
        index = best_gpu() if options.device is None else options.device
    except UzaleatError as reason:
        raise UntriedError(reason) from reason
    precision = "fp32" if options.precision == "auto" else options.precision
    return open_backend(ComputeOptions(device=index, precision=precision), Monitor())


class Trials:
    """Each gives what it saw, or raises UzaleatError. Only the first instance of the model is heard when it prints."""

    NEEDED: ClassVar[tuple[str, ...]] = ("loading", "starting")
    OTHERS: ClassVar[tuple[str, ...]] = (
        *("learning", "generating", "saving", "seeding"),
        *("scoring", "decoding", "comparing", "ending"),
    )

    def __init__(self, options: LoadOptions, log: Log) -> None:
        self._options, self._log = options, log

    def _opened(self, backend: Backend | None = None) -> Runtime:
        return open_runtime(self._source, backend or self._backend, _print, self._options.threads)

    def _started(self, seed: int, runtime: Runtime | None = None) -> Runtime:
        runtime, options = runtime or self._opened(), self._options
        runtime.plugin.configure(fixed_sizes(options, {}), options.settings)
        declared = {name: size for name, size in runtime.plugin.defaults.items() if name in OWN_SIZES}
        runtime.start(replace(SIZES, **fixed_sizes(options, declared)), options.settings, seed)
        if isinstance(runtime, EngineRuntime):
            runtime.engine.initialize()
            runtime.engine.optimizer_settings = optimizer_settings(runtime)
        return runtime

    def _step(self, runtime: Runtime, step: int) -> float:
        if math.isfinite(loss := runtime.step(batch := _batch(runtime, step), default_rate(runtime))):
            return loss
        message = f"the loss of {runtime.source.name}, or its gradient, is not finite at step {step + 1}"
        raise NotFiniteError(message, runtime.diagnose(batch, training=True))

    def loading(self) -> str:
        self._source = PluginSource.chosen_by(self._options)
        self._backend = open_backend(ComputeOptions(threads=self._options.threads), Monitor())
        self._runtime = self._opened()
        self._log(hooks=sorted(self._runtime.plugin.hooks))
        form = "a forward pass" if self._runtime.plugin.is_forward_pass else "the five required functions"
        version = self._runtime.plugin.call("model_abi_version")
        return f"a {self._source.language} plugin with {form}" + (f", for ABI version {version}" if version else "")

    def starting(self) -> str:
        runtime = self._started(0, self._runtime)
        check_settings(runtime.source.name, self._options.settings, runtime.plugin.settings)
        with silenced():
            check_sizes(runtime, self._options, Monitor())
        self._log(missing=missing_extensions(runtime), weights=runtime.weight_shapes())
        sizes = ", ".join(f"{name} {getattr(runtime.sizes, name)}" for name in ("hidden", "layers", "context", "vocab"))
        return sizes + (f": {runtime.parameters:,} parameters" if runtime.parameters else "")

    def learning(self) -> str:
        until, losses = time.monotonic() + MAX_LEARNING_SECONDS, [self._step(self._runtime, 0)]
        while len(losses) < MAX_STEPS and time.monotonic() < until and losses[-1] >= (1 - CLEAR_FALL) * losses[0]:
            losses.append(self._step(self._runtime, len(losses)))
        self._log(weights=self._runtime.weight_shapes())
        if isinstance(self._runtime, EngineRuntime):
            require_finite(self._runtime.losses(batch := _batch(self._runtime, 0)), self._runtime, batch)
        course = (
            f"from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps at rate {default_rate(self._runtime):g}"
        )
        if not losses[-1] < (1 - MIN_FALL) * losses[0]:
            raise UzaleatError(f"the loss did not fall on a repeating pattern: it went {course}")
        return f"the loss fell {course}"

    def generating(self) -> str:
        if not self._runtime.plugin.writes:
            raise UntriedError("it is an encoder")
        context = self._runtime.sizes.context
        cases = [(1, 1, 0.0), (3, 7, 0.8), (context, 5, 1.0), (5, 3 * context, 0.8)]
        if not sum(len(_write(self._runtime, *case)) for case in cases):
            raise UzaleatError("model_generate never wrote a token")
        return "it keeps to max_tokens and to the vocabulary, also past the context"

    @silenced()
    def _outputs(self, runtime: Runtime) -> tuple[list[int], list[float]]:
        return _write(runtime, 4, 16), runtime.losses(_batch(runtime, 0)).tolist() if runtime.can_score else []

    def saving(self) -> str:
        plugin, saved = self._runtime.plugin, self._runtime.buffers(False)
        with silenced():
            other = self._started(1)
        with other, plugin.saved_files(None) as files:
            if not files and "model_save" in plugin:
                raise UzaleatError("model_save wrote nothing, so all that the model learns is lost")
            for name, buffer in other.buffers(False).items():  # as a model file does
                buffer.write(saved[name].read())
            if files:
                other.plugin.load_files(list(files), lambda name: [files[name].read_bytes()])
            if self._outputs(other) != self._outputs(self._runtime):
                raise UzaleatError("after model_save and model_load, a new model gives other tokens or losses")
            size = sum(path.stat().st_size for path in files.values()) + sum(x.read().nbytes for x in saved.values())
            return f"a new model that loads its {size:,} bytes gives the same output"

    @silenced()
    def seeding(self) -> str:
        if not self._runtime.takes_seed:
            raise UntriedError("it takes no seed")

        def run() -> object:
            with self._started(7) as runtime:
                losses = [self._step(runtime, step) for step in range(3)]
                return losses, _write(runtime, 4, 16, temperature=1, seed=7)

        if run() != run():
            raise UzaleatError("two runs with one seed gave other losses or samples")
        return "one seed gives the same losses and samples twice"

    def scoring(self) -> str:
        if not self._runtime.can_score:
            raise UntriedError("it has no model_score")
        first, second = (self._runtime.losses(_batch(self._runtime, 0)) for _ in range(2))
        if not np.isfinite(first).all() or (first < 0).any() or not first.any():
            raise UzaleatError("model_score must write each token's loss, a finite number that is not negative")
        if not np.array_equal(first, second):
            raise UzaleatError("model_score gave other losses when it was asked again; it must learn nothing")
        return "the same losses twice"

    def decoding(self) -> str:
        if not self._runtime.can_stream:
            raise UntriedError("it has no model_logits")
        reader, tokens = self._runtime.reader, _pattern(self._runtime, self._runtime.sizes.context)
        reader.forget()
        stepwise = [reader.logits_after(tokens[: count + 1]) for count in range(len(tokens))][-1]
        reader.forget()
        if not np.allclose(stepwise, reader.logits_after(tokens), rtol=1e-3, atol=1e-3):
            raise UzaleatError("model_logits gives other logits token by token than for the whole prompt")
        return "token by token, it gives the logits of the whole prompt"

    def _results(self, backend: Backend) -> dict[str, Array]:
        with self._started(7, self._opened(backend)) as runtime:
            results = {}
            if runtime.can_stream:
                results["the first logits"] = np.nan_to_num(
                    runtime.reader.logits_after(_pattern(runtime, len(PATTERN))), neginf=0
                )
            if isinstance(runtime, EngineRuntime):
                runtime.engine.loss_scale = SAFE_LOSS_SCALE
            steps = range(COMPARED_STEPS)
            return results | {f"the loss of step {step + 1}": np.array(self._step(runtime, step)) for step in steps}

    @silenced()
    def comparing(self) -> str:
        if not self._runtime.plugin.is_forward_pass and "model_attach" not in self._runtime.plugin:
            raise UntriedError("it does not use the host's tensors, so the host cannot put it on a GPU")
        gpu = open_gpu(self._options)
        expected, results = self._results(self._backend), self._results(gpu)
        if not gpu.gpu_calls:
            raise UntriedError("it computes for itself, and gave the GPU nothing to do")
        if difference := _difference(results, expected, TOLERANCE[gpu.precision]):
            if _difference(self._results(self._backend), expected, TOLERANCE[gpu.precision]):
                raise UntriedError("even two runs on the CPU differ; seed its random numbers in model_seed")
            raise UzaleatError(f"{gpu.name} differs from the CPU {difference}")
        return f"{gpu.name} gives the CPU's losses for {COMPARED_STEPS} steps, in {gpu.gpu_calls:,} GPU calls"

    def ending(self) -> str:
        if "model_cleanup" not in self._runtime.plugin:
            raise UntriedError("it has no model_cleanup")
        self._runtime.close()
        return "model_cleanup returned"
