"""Validation on held-out data, and early stopping: the weights with the lowest validation loss are kept."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import convert
from msgspec.structs import replace

from uzaleat.data.store import LABELLED
from uzaleat.engine import NotFiniteError
from uzaleat.errors import UzaleatError
from uzaleat.legacy.model_file import ForeignHeader
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import BEST, read_runs, take_base
from uzaleat.modelfile.run import Best, Run, Validation
from uzaleat.modelfile.siblings import named_after
from uzaleat.modelfile.weights import content_of, load_tensors
from uzaleat.objectives import Evaluation
from uzaleat.training.callbacks import Callback
from uzaleat.training.loop import SCORING_SPEEDUP, Trainer
from uzaleat.training.plan.datasets import held_out_file

VALIDATIONS = 10  # in a run, spread evenly
MAX_VALIDATION_SHARE = 0.05  # of the time
RISE = 0.01  # of the lowest loss; less is noise
NOISE = 3.0  # nats: three standard errors of a difference in loss, on one target
RECORD_NOISE = 0.75  # the same for the loss of a whole record, such as a pair
MIN_TOKENS = 100  # that are held out; fewer tell nothing


class Validator(Callback):
    def __init__(self, best: "BestWeights") -> None:
        self._best, self._is_owed = best, False

    def on_train_begin(self, trainer: Trainer) -> None:
        plan = trainer.plan
        if "model_load_holdout" in plan.runtime.plugin and plan.data.held_out:
            with trainer.writer.saving():  # among the drafts, where a killed run's files are cleared
                held_out = held_out_file(plan.data, trainer.writer.drafts)
            plan.runtime.plugin.call("model_load_holdout", path=str(held_out))
        is_trained = len(plan.header.runs) > 1 or plan.header.origin
        if trainer.held_out and (is_trained or trainer.config.records) and not trainer.step:
            self._best.consider(result := self._evaluate(trainer, plan.data.judged_tokens))  # the mark to beat
            if trainer.config.records:  # such a loss has no scale but its start
                trainer.run.validations = [_validation(0, result)]

    def on_step_end(self, trainer: Trainer, step: int) -> None:
        """It waits until the weights are settled, and so are those of a whole cluster."""
        run, config, judged = trainer.run, trainer.config, trainer.plan.data.judged_tokens
        if not trainer.held_out:
            return
        if config.eval_every is None:
            # By tokens and not by the clock, so that the same command validates, and so ends on, the same weights.
            scored = len(run.validations) * min(trainer.held_out.tokens, judged)
            self._is_owed |= (
                trainer.is_due(VALIDATIONS) and scored / SCORING_SPEEDUP <= MAX_VALIDATION_SHARE * run.tokens
            )
        else:
            self._is_owed |= bool(config.eval_every) and step % config.eval_every == 0
        if self._is_owed and trainer.group.is_settled and not trainer.is_over:
            self._is_owed = False
            self._validate(trainer, judged)
            if config.patience and run.best and run.since_best >= config.patience:
                count = f"{run.since_best:,} validation{'s' * (run.since_best > 1)}"
                trainer.stop(f"{count} did not beat the loss of {run.best.loss:.3f} at step {run.best.step:,}")

    def on_last_step(self, trainer: Trainer) -> None:
        if trainer.held_out and trainer.run.finished:
            self._validate(trainer, math.inf)

    def _evaluate(self, trainer: Trainer, max_tokens: float) -> Evaluation:
        assert trainer.held_out
        plan = trainer.plan
        try:
            return plan.objective.validate(trainer.runtime, plan.data.tokenizer, trainer.held_out, max_tokens)
        except NotFiniteError as error:
            error.args = (f"validation failed after step {trainer.step:,}, and nothing more was saved: {error}",)
            raise

    def _validate(self, trainer: Trainer, max_tokens: float) -> None:
        run, judged = trainer.run, trainer.plan.data.judged_tokens
        result = comparable = self._evaluate(trainer, max_tokens)
        figures = {"loss": result.loss, "bits_per_byte": result.bits_per_byte} | result.metrics()
        validation = _validation(run.step, result)
        trainer.record(**{f"val_{name}": value for name, value in figures.items() if value is not None})
        if min(max_tokens, result.tokens) > judged:  # only the same tokens compare
            comparable = self._evaluate(trainer, judged)
            validation["judged_loss"] = comparable.loss
        earlier = [one for one in run.validations if one["step"] < run.step]  # a run that stops early has just had one
        for one in earlier:  # `best` has its own
            one.pop("confusions", None)
        run.validations = [*earlier, validation]
        self._best.consider(comparable)
        trainer.notify("on_validation", result=result)


def _validation(step: int, result: Evaluation) -> Validation:
    validation, metrics = Validation(step=step, loss=result.loss, bits_per_byte=result.bits_per_byte), result.metrics()
    if "accuracy" in metrics:
        validation["accuracy"] = metrics.pop("accuracy")
    if metrics:
        validation["metrics"] = metrics
    if confusions := getattr(result, "confusions", None):
        validation["confusions"] = confusions
    return validation


def _went_on_alike(before: Run, run: Run) -> bool:
    ways = {(bool(one.config.lora), one.config.state_tuning) for one in (before, run)}
    return before.fingerprint == run.fingerprint and len(ways) == 1


class BestWeights:
    def __init__(self, trainer: Trainer) -> None:
        plan, self._trainer = trainer.plan, trainer
        data, (*earlier, self._run) = plan.data, plan.header.runs
        self._by_heart = data.is_for_reciting and not (trainer.config.patience or trainer.config.records)
        # Only a plugin knows what its own format holds.
        self.are_sought = bool(data.held_out) and not (self._by_heart or isinstance(plan.header, ForeignHeader))
        # Weights that have not learned this data are no result of training on it, however well they score.
        self._first_step = 0 if earlier and _went_on_alike(earlier[-1], self._run) else 1
        self._told = False
        self.file: Checkpoint | None = None  # with those weights, and perhaps no base; it is readable whatever its path
        if plan.resumed_from and (best := self._run.best):
            if self.are_sought and best.step >= self._first_step:
                with suppress(UzaleatError):
                    self.file = self._stored_with(plan.resumed_from, best)
            if best.step and not self.file:  # the search starts again
                self._run.best = None

    def _stored_with(self, checkpoint: Checkpoint, best: Best) -> Checkpoint | None:
        if BEST in checkpoint:
            return checkpoint.nested(BEST)
        file = Checkpoint(named_after(checkpoint.path, "best"))  # where format 1 put them once the loss had turned
        runs = read_runs(file)
        return file if runs and (runs[-1].fingerprint, runs[-1].step) == (self._run.fingerprint, best.step) else None

    def consider(self, result: Evaluation) -> None:
        """`result` is that of the present weights, always on the same tokens."""
        run, best, held_out = self._run, self._run.best, self._trainer.held_out
        if best is None or result.loss < best.loss:
            run.best = convert(_validation(run.step, result), Best)
            self.file, self._told, run.since_best = None, False, 0
            if self.are_sought and result.tokens >= MIN_TOKENS and run.step >= self._first_step and not run.finished:
                self._write()
            return
        assert held_out
        run.since_best += 1
        noise = NOISE / math.sqrt(held_out.choices or result.tokens)
        if held_out.grouped:
            spread = NOISE if held_out.grouped == LABELLED else RECORD_NOISE  # a label is one target
            noise = spread / math.sqrt(len(held_out) * min(1, result.tokens / held_out.scored))
        has_turned = result.loss - best.loss > max(RISE * abs(best.loss), noise)
        if self._trainer.plan.objective.is_judged_by_accuracy:
            has_turned &= result.metrics()["accuracy"] < (best.accuracy or 0)
        is_out_of_patience = run.config.patience and run.stopped and best.step < run.step
        run.best = replace(best, chosen=bool(self.file and (has_turned or is_out_of_patience)))
        # From trained weights the loss rises at first, as the learning rate does. The verdict tells how that ended.
        if has_turned and best.step and (run.loss or 0) < best.loss and not (self._told or self._by_heart):
            self._told = True
            self._trainer.monitor.warning(
                f"the validation loss has turned upward, from {best.loss:.3f} at step {best.step:,} to "
                f"{result.loss:.3f}, so the model may be learning its data by heart; more data or a shorter run "
                "would help" + ". Unless it recovers, the model keeps the weights of that step" * run.best.chosen
            )

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Meanwhile the runtime has the weights that the model ends with. Its last ones wait on the disk."""
        if not (self._run.chosen and self.file):
            yield
            return
        trainer, draft = self._trainer, self._trainer.writer.drafts / "aside"
        buffers = trainer.runtime.buffers(False)
        tensors = {name: content_of(buffer) for name, buffer in buffers.items()}
        take_base(trainer.runtime, tensors)
        trainer.writer.write_draft(draft.name, {}, tensors)
        last = Checkpoint(draft)

        def load(file: Checkpoint) -> None:
            load_tensors(file, {name: held for name, held in trainer.runtime.buffers(False).items() if name in last})

        try:
            load(self.file)
            yield
        finally:
            load(last)
            draft.unlink()

    def _write(self) -> None:
        trainer = self._trainer
        (trainer.writer.drafts / BEST).unlink(missing_ok=True)
        try:
            header = trainer.plan.header.with_last_run(finished=True)
            with header.tensors(trainer.writer, trainer.runtime) as tensors:
                take_base(trainer.runtime, tensors)
                trainer.writer.write_draft(BEST, header.facts(), tensors)
            self.file = Checkpoint(trainer.writer.drafts / BEST)
        except UzaleatError as error:  # the run matters more than this file
            trainer.monitor.warning(f"the best weights so far are not kept: {error}")
