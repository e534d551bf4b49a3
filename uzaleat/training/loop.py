"""The training loop."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from uzaleat.batch import Batch
from uzaleat.config import TrainConfig
from uzaleat.engine import Diagnosis, NotFiniteError
from uzaleat.engine.decode_state import power_of_two
from uzaleat.errors import Interrupted
from uzaleat.graph import GraphError
from uzaleat.graph.ops.training import collecting_metrics
from uzaleat.graph.tensor import Array
from uzaleat.modelfile import CheckpointWriter
from uzaleat.monitor import Monitor, is_recorded_by_host
from uzaleat.packs import PackError
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.system.signals import DeferredSignals
from uzaleat.system.stopwatch import Stopwatch
from uzaleat.training.asking import Asker
from uzaleat.training.callbacks import Callback, hooks_of
from uzaleat.training.cluster.group import ProcessGroup
from uzaleat.training.plan.setup import Plan
from uzaleat.training.plan.sizing import USUAL_STEPS

LOSS_MEMORY = 20  # steps over which the shown loss is smoothed
SCORING_SPEEDUP = 3  # scoring a token beside training on it
STOPPING = "Saving at the end of this step. Ctrl-C again leaves at once."


class Trainer:
    """A run in progress, as callbacks see it. docs/callback-packs.md says which of its members a pack may use."""

    def __init__(
        self, plan: Plan, group: ProcessGroup, monitor: Monitor, writer: CheckpointWriter, stopwatch: Stopwatch
    ) -> None:
        self.plan, self.run, self.runtime = plan, plan.run, plan.runtime
        self.group, self.monitor, self.writer = group, monitor, writer
        self.held_out = plan.data.held_out if plan.runtime.can_score else None
        self.batches, self.done = plan.batches(), 0.0  # the share of the run that is behind it
        self.asker = Asker(plan, monitor)
        self.state: dict[str, Array] = {}  # that the built-in callbacks keep with an unfinished run
        self.with_replay: Callable[[Batch], Batch] = lambda batch: batch
        self._stopwatch, self._clock = stopwatch, 0.0
        self._record: dict[str, float | None] = {}
        self._failures: list[PackError] = []
        self._batch: Batch | None = None  # of the last step
        self._figures: dict[str, float] = {}  # the objective's, of the last step
        self._skipped = 0  # steps that only lowered the loss scale

    def train(self, built_in: Sequence[Callback], others: Sequence[Callback]) -> None:
        run, self._hooks = self.run, hooks_of(built_in, others, self._failures.append)
        try:
            self._hooks.on_train_begin(trainer=self)
            if self._failures:
                raise self._failures[0]
            run.setup_seconds += self.tick()
            self.done = self._share_done()
            with DeferredSignals(lambda: self.monitor.note(STOPPING)) as signals:
                while not (self.is_over or signals.received or self._failures):
                    self._step()
                    if not self.is_over:  # the last step's record waits for the last validation
                        self._flush()
                if not self.group.settle():
                    raise self.diverged()
                run.finished, self.is_saved = self.is_over, False
                self._check_skipped()
                self._hooks.on_last_step(trainer=self)
        finally:
            self._flush()
            self._hooks.on_train_end(trainer=self)
        if self._failures:
            state = "has finished" if run.finished else "is saved, and the same command resumes it"
            raise PackError(f"{self._failures[0]}" + f"\nThe run {state}." * self.is_saved) from self._failures[0]
        if signals.received and not run.finished:
            raise Interrupted(signals.received, str(self.writer.shown) if self.is_saved else None)

    def _step(self) -> None:
        run, config = self.run, self.config
        batch = self._batch = self.plan.objective.transformed(next(self.batches), config.seed, run.step, self.runtime)
        rate, began = config.rate_at(run.step, self.done if self.done < 1 else 0), self._stopwatch.seconds()
        tokens = len(batch.inputs)

        def learn(own: Batch) -> float:
            nonlocal tokens
            tokens += len((whole := self.with_replay(own)).inputs) - len(own.inputs)
            return self.group.step(whole, rate)

        with collecting_metrics() as logged:  # a forward pass was traced long before
            loss, self._figures = self.plan.objective.step(self.runtime, batch, learn)
        if logged:
            raise GraphError(
                "log_metric needs a model that the host trains, and this has a learning rule of its own; "
                "there, a tensor's values can be read and printed",
                logged[0].origin,
            )
        seconds = self._stopwatch.seconds() - began
        self.record(step=run.step + 1, loss=loss, lr=rate, grad_norm=self.runtime.grad_norm)
        self.record(**self.metrics)
        if not math.isfinite(loss):
            raise self.diverged()
        self._skipped += not math.isfinite(self.runtime.grad_norm or 0)
        run.first_loss = run.first_loss if run.step else loss
        run.step, run.tokens, run.epochs = run.step + 1, run.tokens + tokens, self.batches.epoch
        run.loss = loss if run.loss is None else run.loss + (loss - run.loss) / min(1 + run.step // 10, LOSS_MEMORY)
        run.step_seconds += seconds
        self.tick()
        self.was_done, self.done = self.done, self._share_done()
        self.record(tokens=run.tokens, epoch=run.epochs, seconds=run.seconds, tokens_per_s=run.tokens_per_s)
        self._hooks.on_step_end(trainer=self, step=run.step, loss=loss, batch=batch, seconds=seconds)

    @property
    def config(self) -> TrainConfig:
        return self.run.config

    @property
    def step(self) -> int:
        return self.run.step

    @property
    def model_path(self) -> Path:
        return self.writer.shown

    @property
    def metrics(self) -> dict[str, float]:
        """What the model's `log_metric`, and the objective, gave in this step."""
        return (self.runtime.engine.metrics if isinstance(self.runtime, EngineRuntime) else {}) | self._figures

    def log(self, /, **numbers: float | None) -> None:
        """Adds a callback's own numbers to this step's record."""
        if taken := [name for name in numbers if is_recorded_by_host(name) or name in self.metrics]:
            who = "model" if taken[0] in self.metrics.keys() - self._figures else "host"
            raise ValueError(f"the {who} logs `{taken[0]}` itself; choose another name")
        self.record(**numbers)

    def record(self, /, **numbers: float | None) -> None:
        """What is not finite becomes None."""
        self._record |= {name: _plain(number) for name, number in numbers.items()}

    def stop(self, reason: str) -> None:
        """Finishes the run after this step, before its length is over."""
        if self.done < 1 and not self.run.stopped:
            self.run.stopped = str(reason)
            self.monitor.note(f"Stopping early, after step {self.step:,}: {reason}.")

    def weights(self) -> dict[str, Array]:
        """A copy of each that the host holds in fp32."""
        names = {f"weights.{name}": name for name in self.runtime.weight_shapes()}
        return {names[key]: buffer.read().copy() for key, buffer in self.runtime.buffers(False).items() if key in names}

    @property
    def is_over(self) -> bool:
        return bool(self.run.step and (self.done >= 1 or self.run.stopped))

    def is_due(self, times: int) -> bool:
        """Whether this step has passed one of so many evenly spread points of the run, short of its end.

        An open-ended run's are spread over a count of steps that doubles whenever the run reaches it.
        """
        if self.config.open_ended:
            span = max(USUAL_STEPS, power_of_two(self.step))
            return self.done < 1 and self.step * times // span > (self.step - 1) * times // span
        return self.done < 1 and int(self.done * times) > int(self.was_done * times)

    def notify(self, hook: str, **arguments: object) -> None:
        getattr(self._hooks, hook)(trainer=self, step=self.step, **arguments)

    def tick(self) -> float:
        """Adds the time since the last call to the run's."""
        before, self._clock = self._clock, self._stopwatch.seconds()
        self.run.seconds += self._clock - before
        return self._clock - before

    def _diagnosis(self) -> Diagnosis | None:
        return self.runtime.diagnose(self._batch, training=True) if self._batch else None

    def _check_skipped(self) -> None:
        """Under half, a short run can end before the loss scale has fallen far enough to show a bad gradient."""
        if self.run.finished and self._skipped == self.step:
            if self._diagnosis():
                raise self.diverged()
            self.monitor.warning("every step's gradients overflowed, so no weight has changed; use --precision fp32")

    def diverged(self) -> NotFiniteError:
        runtime, has_learned = self.runtime, self.step > self._skipped
        if isinstance(runtime, EngineRuntime) and runtime.has_optimizer:
            runtime.engine.drop_optimizer_state()  # nothing more is saved, and the search can use the room
        diagnosis = self._diagnosis()
        blamed = " or ".join(["the model", *(one.name for one in self.config.packs() if one.kind != "reader")])
        advice = f"use a lower --lr than {self.config.lr:g}" if has_learned else f"look for log(0) or 0 / 0 in {blamed}"
        if diagnosis and not has_learned:
            advice = "this is where it began:"
        elif diagnosis:
            advice += ", or mend the place where it began:"
        return NotFiniteError(
            f"the loss of {runtime.source.name}, or its gradient, is not a finite number at step "
            f"{self.step + 1:,}, so training stopped and nothing more was saved; {advice}",
            diagnosis,
        )

    def _flush(self) -> None:
        if "step" in (record := self._record):
            self._record = {}
            self._hooks.on_log(trainer=self, record=record)

    def _share_done(self) -> float:
        return max(self._share_of_length(), self.run.step / (self.run.max_steps or math.inf))

    def _share_of_length(self) -> float:
        run, length = self.run, self.config.length
        if length.unit != "time":
            return (run.step if length.unit == "steps" else run.epochs) / length.amount
        if not run.step:
            return 0.0
        held_out = self.held_out.tokens if self.held_out else 0
        # Time is set aside for the last validation, and for a step that would end past the limit.
        ending = held_out / run.tokens_per_s / SCORING_SPEEDUP + run.step_seconds / run.step / 2
        ending += run.comparison.seconds if run.comparison else 0  # its second side takes as long as its first
        available = length.amount - run.setup_seconds - min(ending, length.amount / 2)
        return (run.seconds - run.setup_seconds) / available if available > 0 else 1.0


def _plain(number: float | None) -> float | None:
    """NumPy's numbers as Python's."""
    return None if number is None or not math.isfinite(number) else number if type(number) is int else float(number)
