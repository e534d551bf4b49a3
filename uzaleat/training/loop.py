"""The training loop."""

import math
import time
from collections.abc import Callable

import numpy as np

from uzaleat.batch import Batch
from uzaleat.data import TrainingBatches
from uzaleat.errors import Interrupted, UzaleatError
from uzaleat.generation import Completion
from uzaleat.monitor import Monitor, Progress
from uzaleat.options import SamplingOptions, TrainOptions, seconds_of
from uzaleat.training.compute import is_gpu
from uzaleat.training.datasets import HELD_TOKENS
from uzaleat.training.evaluation import evaluate
from uzaleat.training.gpu_advice import AFTER_STEPS, gpu_advice
from uzaleat.training.interrupts import DeferredSignals
from uzaleat.training.machine import peak_megabytes
from uzaleat.training.setup import Prepared

LOSS_POINTS, VALIDATIONS, SAMPLES = 200, 10, 4  # in a run, spread evenly
SAMPLE_TOKENS = 50
PLAIN_SAMPLE_EVERY = 50  # steps, as in the C++ uzaLEAT
LOSS_MEMORY = 20  # steps over which the shown loss is smoothed
SCORING_SPEEDUP = 3  # scoring a token beside training on it
MOST_VALIDATION_SHARE = 0.05  # of the time
STOPPING = "Saving at the end of this step. Ctrl-C again leaves at once."


class Loop:
    def __init__(
        self, prepared: Prepared, options: TrainOptions, monitor: Monitor, save: Callable[[], None], began: float
    ) -> None:
        self._model, self._data, self._run = prepared.model, prepared.data, prepared.stored.runs[-1]
        self._options, self._monitor, self._save = options, monitor, save
        model, recipe = self._model, self._run.recipe
        self._batches = TrainingBatches(
            self._data.train,
            model.sizes.context,
            recipe.batch,
            recipe.seed,
            recipe.shuffle_buffer,
            self._run.position,
            pack=model.takes_batches,
        )
        self._held_out = self._data.held_out if "model_score" in model.hooks else None
        self._sample_every = options.sample_every
        if options.sample_every is None and model.declares_nothing:
            self._sample_every = PLAIN_SAMPLE_EVERY
        self._clock = began
        self._validation_seconds = 0.0
        self._last_batch: Batch | None = None
        self._first_steps: list[tuple[int, float]] | None = [] if is_gpu(model.backend) else None

    def train(self) -> None:
        run, save_every = self._run, seconds_of(self._options.save_every, "save_every")
        run.setup_seconds += self._tick()
        saved_at, done = run.seconds, self._done()
        with DeferredSignals(lambda: self._monitor.note(STOPPING)) as signals:
            while (done < 1 or not run.step) and not signals.received:
                self._step(run.recipe.rate_at(run.step, done if done < 1 else 0))
                before, done = done, self._done()
                self._report(before, done)
                if done < 1 and run.seconds - saved_at >= save_every:
                    self._checkpoint()
                    saved_at = run.seconds
            if done >= 1:
                self._validate(math.inf)
                run.finished = True
            self._checkpoint()
        if signals.received and not run.finished:
            raise Interrupted(signals.received, saved=True)

    def _step(self, rate: float) -> None:
        run, batch = self._run, next(self._batches)
        began = time.perf_counter()
        loss = self._model.train(batch, rate)
        seconds = time.perf_counter() - began
        run.step_seconds += seconds
        self._watch_gpu(len(batch.inputs), seconds)
        if not math.isfinite(loss):
            raise self._diverged()
        self._last_batch = batch
        run.step += 1
        run.tokens += len(batch.inputs)
        run.epochs = self._batches.epoch
        run.loss = loss if run.loss is None else run.loss + (loss - run.loss) / min(1 + run.step // 10, LOSS_MEMORY)
        self._tick()

    def _watch_gpu(self, tokens: int, seconds: float) -> None:
        """Judges it once, by its fastest step of the first few, or sooner if they are slow."""
        if self._first_steps is None:
            return
        self._first_steps.append((tokens, seconds))
        slow = len(self._first_steps) > 1 and seconds > 0.5
        if len(self._first_steps) >= AFTER_STEPS or slow or not self._model.engine:
            fastest = max(self._first_steps, key=lambda step: step[0] / step[1])
            self._first_steps = None
            if advice := gpu_advice(self._model, *fastest, self._options.threads):
                self._monitor.warning(advice)

    def _diverged(self) -> UzaleatError:
        run = self._run
        advice = f"use a lower --lr than {run.recipe.lr:g}" if run.step else "look for log(0) or 0 / 0 in the model"
        return UzaleatError(
            f"the loss of {self._model.source.name}, or its gradient, is not a finite number at step "
            f"{run.step + 1:,}, so training stopped and nothing more was saved; {advice}"
        )

    def _tick(self) -> float:
        """Adds the time since the last call to the run's. This clock stands still while the machine sleeps."""
        before, self._clock = self._clock, time.monotonic()
        self._run.seconds += self._clock - before
        return self._clock - before

    def _done(self) -> float:
        """The share of the run that is behind it."""
        run, length = self._run, self._run.recipe.length
        if length.unit != "time":
            return (run.step if length.unit == "steps" else run.epochs) / length.amount
        if not run.step:
            return 0.0
        held_out = self._held_out.tokens if self._held_out else 0
        # Time is set aside for the last validation, and for a step that would end past the limit.
        ending = held_out / run.tokens_per_s / SCORING_SPEEDUP + run.step_seconds / run.step / 2
        available = length.amount - run.setup_seconds - min(ending, length.amount / 2)
        return (run.seconds - run.setup_seconds) / available if available > 0 else 1.0

    def _report(self, before: float, done: float) -> None:
        def due(times: int) -> bool:
            return done < 1 and int(done * times) > int(before * times)

        run = self._run
        assert run.loss is not None
        if due(LOSS_POINTS) or done >= 1:
            figures = {"loss": run.loss, "tokens_per_s": run.tokens_per_s, "peak_mb": peak_megabytes()}
            run.losses.append({"step": run.step, "tokens": run.tokens, "seconds": run.seconds, **figures})
        if due(VALIDATIONS) and self._validation_seconds <= MOST_VALIDATION_SHARE * run.step_seconds:
            self._validate(HELD_TOKENS)
        every = self._sample_every
        if due(SAMPLES) if every is None else every and run.step % every == 0:
            self._sample()
        left = (run.seconds - run.setup_seconds) * max(0, 1 - done) / done
        val_loss = run.validations[-1]["loss"] if run.validations else None
        info = self._model.metrics.summary()
        self._monitor.progress(Progress(run.step, min(done, 1), run.loss, val_loss, run.tokens_per_s, left, info))

    def _validate(self, most_tokens: float) -> None:
        if self._held_out:
            result = evaluate(self._model, self._data.tokenizer, self._held_out, most_tokens)
            self._run.validations.append(
                {"step": self._run.step, "loss": result.loss, "bits_per_byte": result.bits_per_byte}
            )
            self._validation_seconds += self._tick()

    def _sample(self) -> None:
        tokenizer, prompt = self._data.tokenizer, (self._data.held_out or self._data.train).sample_prompt()
        asked, run = self._options, self._run
        options = SamplingOptions(
            max_tokens=SAMPLE_TOKENS if asked.max_tokens is None else asked.max_tokens,
            temperature=asked.temperature,
            top_p=asked.top_p,
            seed=run.recipe.seed + run.step,
        )
        text = Completion(self._model, tokenizer, prompt, options).finish().text
        shown = tokenizer.decode(prompt[-SAMPLE_TOKENS:])
        self._run.samples.append({"step": self._run.step, "prompt": shown, "text": text})
        self._run.thin_history()
        self._monitor.sample(self._run.step, shown, text)

    def _checkpoint(self) -> None:
        # A step's loss is from before its update, which can leave weights that are finite and yet overflow in use.
        if self._last_batch and self._model.engine and not np.isfinite(self._model.losses(self._last_batch)).all():
            raise self._diverged()
        self._tick()
        self._run.position = self._batches.position
        if engine := self._model.engine:
            self._run.updates, self._run.loss_scale = engine.step, engine.loss_scale
        self._run.thin_history()
        self._save()
