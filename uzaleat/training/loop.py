"""The training loop."""

import math
import time

import numpy as np

from uzaleat.batch import Batch
from uzaleat.checkpoint import CheckpointWriter
from uzaleat.errors import Interrupted, UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.options import TrainOptions, seconds_of
from uzaleat.training.best import BestWeights
from uzaleat.training.datasets import held_out_file
from uzaleat.training.gpu_advice import GpuWatch
from uzaleat.training.interrupts import DeferredSignals
from uzaleat.training.objectives import training_batches
from uzaleat.training.reporting import Reporter
from uzaleat.training.setup import Prepared
from uzaleat.training.team import Team

LOSS_MEMORY = 20  # steps over which the shown loss is smoothed
SCORING_SPEEDUP = 3  # scoring a token beside training on it
STOPPING = "Saving at the end of this step. Ctrl-C again leaves at once."


class Loop:
    def __init__(
        self,
        prepared: Prepared,
        options: TrainOptions,
        team: Team,
        monitor: Monitor,
        writer: CheckpointWriter,
        began: float,
    ) -> None:
        self._model, self._run = prepared.model, prepared.stored.runs[-1]
        self._stored, self._options, self._monitor, self._writer = prepared.stored, options, monitor, writer
        model = self._model
        self._batches = training_batches(model, prepared.data, self._run)
        if "model_load_holdout" in model.hooks and prepared.data.held_out:
            with writer.saving():  # among the drafts, where a killed run's files are cleared
                held_out = held_out_file(prepared.data, writer.drafts)
            model.hooks.call("model_load_holdout", path=str(held_out))
        self._best = BestWeights(prepared.stored, model, writer, monitor)
        self._reporter = Reporter(prepared, options, monitor, self._best.consider)
        self._gpu_watch = GpuWatch(model, options.threads, monitor)
        self._team, self._clock = team, began
        self._last_batch: Batch | None = None

    def train(self) -> None:
        run, save_every = self._run, seconds_of(self._options.save_every, "save_every")
        is_trained = len(self._stored.runs) > 1 or self._stored.origin
        if is_trained and not run.step:  # the weights that it starts from may stay the best
            self._reporter.judge()
        run.setup_seconds += self._tick()
        saved_at, done = run.seconds, self._done()
        with DeferredSignals(lambda: self._monitor.note(STOPPING)) as signals:
            while (done < 1 or not run.step) and not signals.received:
                batch = self._step(run.recipe.rate_at(run.step, done if done < 1 else 0))
                before, done = done, self._done()
                self._reporter.report(before, done, batch, self._team.is_settled)
                if done < 1 and run.seconds - saved_at >= save_every and self._team.is_settled:
                    self._checkpoint()
                    saved_at = run.seconds
            if not self._team.settle():
                raise self._diverged()
            if done >= 1:
                run.finished = True
                self._reporter.validate(math.inf)
            self._checkpoint()
            if run.finished:
                self._best.conclude()
        if signals.received and not run.finished:
            raise Interrupted(signals.received, saved=True)

    def _step(self, rate: float) -> Batch:
        run, batch = self._run, next(self._batches)
        began = time.perf_counter()
        loss = self._team.train(batch, rate)
        seconds = time.perf_counter() - began
        run.step_seconds += seconds
        if self._team.ranks == 1:  # else the time is the slowest rank's, and the network's
            self._gpu_watch.saw_step(len(batch.inputs), seconds)
        if not math.isfinite(loss):
            raise self._diverged()
        self._last_batch = batch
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
        held_out = self._reporter.held_out.tokens if self._reporter.held_out else 0
        # Time is set aside for the last validation, and for a step that would end past the limit.
        ending = held_out / run.tokens_per_s / SCORING_SPEEDUP + run.step_seconds / run.step / 2
        available = length.amount - run.setup_seconds - min(ending, length.amount / 2)
        return (run.seconds - run.setup_seconds) / available if available > 0 else 1.0

    def _checkpoint(self) -> None:
        # A step's loss is from before its update, which can leave weights that are finite and yet overflow in use.
        batch, scores = self._last_batch, "model_score" in self._model.hooks
        if batch and scores and not np.isfinite(self._model.scores_of(batch)).all():
            raise self._diverged()
        self._tick()
        self._run.position = self._batches.position
        if engine := self._model.engine:
            self._run.updates, self._run.loss_scale = engine.step, engine.loss_scale
        self._run.thin_history()
        if not self._stored.write(self._writer, self._model, self._best.carried()):
            self._monitor.warning(f"model_save of {self._model.source.name} wrote nothing, so no weights are saved")
