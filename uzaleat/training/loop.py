"""The training loop."""

import math

import numpy as np

from uzaleat.batch import Batch
from uzaleat.errors import Interrupted, UzaleatError
from uzaleat.modelfile import CheckpointWriter
from uzaleat.monitor import Monitor
from uzaleat.options import TrainOptions, seconds_of
from uzaleat.system.signals import DeferredSignals
from uzaleat.system.stopwatch import Stopwatch
from uzaleat.training.callbacks.best import BestWeights
from uzaleat.training.callbacks.checkpoint import Saver
from uzaleat.training.callbacks.gpu_advice import GpuWatch
from uzaleat.training.callbacks.progress import SCORING_SPEEDUP, Reporter
from uzaleat.training.cluster.group import ProcessGroup
from uzaleat.training.objectives import training_batches
from uzaleat.training.plan.datasets import held_out_file
from uzaleat.training.plan.setup import Prepared

LOSS_MEMORY = 20  # steps over which the shown loss is smoothed
TRIAL_SECONDS = 5  # after which a plugin that saves itself does so once, to show how much room it needs
STOPPING = "Saving at the end of this step. Ctrl-C again leaves at once."


class Loop:
    def __init__(
        self,
        prepared: Prepared,
        options: TrainOptions,
        group: ProcessGroup,
        monitor: Monitor,
        writer: CheckpointWriter,
        stopwatch: Stopwatch,
    ) -> None:
        self._model, self._run = prepared.model, prepared.stored.runs[-1]
        self._stored, self._options, self._monitor, self._writer = prepared.stored, options, monitor, writer
        model = self._model
        self._batches = training_batches(model, prepared.data, self._run)
        if "model_load_holdout" in model.hooks and prepared.data.held_out:
            with writer.saving():  # among the drafts, where a killed run's files are cleared
                held_out = held_out_file(prepared.data, writer.drafts)
            model.hooks.call("model_load_holdout", path=str(held_out))
        self._best = BestWeights(prepared, writer, monitor)
        self._saver = Saver(prepared, self._best, writer, monitor)
        self._reporter = Reporter(prepared, options, monitor, self._best.consider)
        self._gpu_watch = GpuWatch(model, options.threads, monitor)
        self._group, self._stopwatch, self._clock = group, stopwatch, 0.0
        self._last_batch: Batch | None = None

    def train(self) -> None:
        run, save_every = self._run, seconds_of(self._options.save_every, "save_every")
        is_trained = len(self._stored.runs) > 1 or self._stored.origin
        if is_trained and not run.step:  # what it starts from is the mark to beat
            self._reporter.judge()
        run.setup_seconds += self._tick()
        saved_at, done = run.seconds, self._done()
        reserve_at = run.seconds + TRIAL_SECONDS * self._saver.is_plugins
        with DeferredSignals(lambda: self._monitor.note(STOPPING)) as signals:
            while (done < 1 or not run.step) and not signals.received:
                if run.seconds >= reserve_at:
                    self._saver.reserve()
                    reserve_at = math.inf
                batch = self._step(run.recipe.rate_at(run.step, done if done < 1 else 0))
                before, done = done, self._done()
                self._reporter.report(before, done, batch, self._group.is_settled)
                if done < 1 and run.seconds - saved_at >= save_every and self._group.is_settled:
                    self._checkpoint()
                    saved_at = run.seconds
                    reserve_at = saved_at + TRIAL_SECONDS * self._saver.is_plugins
            if not self._group.settle():
                raise self._diverged()
            if done >= 1:
                run.finished = True
                self._reporter.validate(math.inf)
            is_saved = self._checkpoint()
        if signals.received and not run.finished:
            raise Interrupted(signals.received, str(self._writer.shown) if is_saved else None)

    def _step(self, rate: float) -> Batch:
        run, batch = self._run, next(self._batches)
        began = self._stopwatch.seconds()
        loss = self._group.train(batch, rate)
        seconds = self._stopwatch.seconds() - began
        run.step_seconds += seconds
        if self._group.ranks == 1:  # else the time is the slowest rank's, and the network's
            self._gpu_watch.saw_step(len(batch.inputs), seconds)
        if not math.isfinite(loss):
            raise self._diverged()
        self._last_batch = batch
        run.first_loss = run.first_loss if run.step else loss
        run.step += 1
        run.tokens += len(batch.inputs)
        run.epochs = self._batches.epoch
        run.loss = loss if run.loss is None else run.loss + (loss - run.loss) / min(1 + run.step // 10, LOSS_MEMORY)
        self._tick()
        return batch

    def _diverged(self) -> UzaleatError:
        run = self._run
        advice = f"use a lower --lr than {run.recipe.lr:g}" if run.step else "look for log(0) or 0 / 0 in the model"
        return UzaleatError(
            f"the loss of {self._model.source.name}, or its gradient, is not a finite number at step "
            f"{run.step + 1:,}, so training stopped and nothing more was saved; {advice}"
        )

    def _tick(self) -> float:
        """Adds the time since the last call to the run's."""
        before, self._clock = self._clock, self._stopwatch.seconds()
        self._run.seconds += self._clock - before
        return self._clock - before

    def _done(self) -> float:
        """The share of the run that is behind it."""
        run, length = self._run, self._run.recipe.length
        if length.unit != "time":
            return (run.step if length.unit == "steps" else run.epochs) / length.amount
        if not run.step:
            return 0.0
        held_out = self._reporter.held_out.tokens if self._reporter.held_out else 0
        # Time is set aside for the last validation, and for a step that would end past the limit.
        ending = held_out / run.tokens_per_s / SCORING_SPEEDUP + run.step_seconds / run.step / 2
        available = length.amount - run.setup_seconds - min(ending, length.amount / 2)
        return (run.seconds - run.setup_seconds) / available if available > 0 else 1.0

    def _checkpoint(self) -> bool:
        """Returns whether it saved. Weights that have blown up never take the place of a sound checkpoint."""
        run, model, batch, vocab = self._run, self._model, self._last_batch, self._stored.sizes.vocab
        # A step's loss is from before its update, which can leave weights that are finite and yet overflow in use.
        scores = model.scores_of(batch) if batch and "model_score" in model.hooks else np.zeros(1)
        if not np.isfinite(scores).all():
            raise self._diverged()
        is_loss = batch and model.engine and not model.engine.choosing
        updated = float(scores.sum(dtype=np.float64)) / max(batch.scored, 1) if batch and is_loss else None
        if not run.finished and (run.has_diverged(vocab) or run.has_diverged(vocab, updated)):
            self._monitor.warning(
                f"the loss has blown up, so step {run.step:,} is not saved; use a lower --lr than {run.recipe.lr:g}"
            )
            return False
        self._tick()
        run.position = self._batches.position
        if engine := model.engine:
            run.updates, run.loss_scale = engine.step, engine.loss_scale
        run.thin_history()
        self._saver.save()
        return True
