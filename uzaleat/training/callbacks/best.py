"""Early stopping: follows a run's validation loss, and holds on to the weights with the lowest."""

import math
from contextlib import suppress
from dataclasses import replace

from uzaleat.errors import UzaleatError
from uzaleat.legacy.model_file import ForeignModel
from uzaleat.modelfile import Checkpoint, CheckpointWriter
from uzaleat.modelfile.header import BEST, StoredModel
from uzaleat.modelfile.run import Best, Run
from uzaleat.modelfile.siblings import named_after
from uzaleat.monitor import Monitor
from uzaleat.training.evaluation import Evaluation
from uzaleat.training.plan.setup import Prepared
from uzaleat.training.plan.sizing import RECITING_TOKENS

RISE = 0.01  # of the lowest loss; less is noise
NOISE = 3.0  # nats: three standard errors of a difference in loss, on one target
MIN_TOKENS = 100  # that are held out; fewer tell nothing


def _went_on_alike(before: Run, run: Run) -> bool:
    return before.fingerprint == run.fingerprint and ("--lora" in before.flags) == ("--lora" in run.flags)


class BestWeights:
    def __init__(self, prepared: Prepared, writer: CheckpointWriter, monitor: Monitor) -> None:
        self._stored, self._model, self._writer, self._monitor = prepared.stored, prepared.model, writer, monitor
        self._data, (*earlier, self._run) = prepared.data, prepared.stored.runs
        self._by_heart = not self._data.holdout and self._data.train.tokens < RECITING_TOKENS
        # Only a plugin knows what its own format holds.
        self.are_sought = bool(self._data.held_out) and not (self._by_heart or isinstance(self._stored, ForeignModel))
        # Weights that have not learned this data are no result of training on it, however well they score.
        self._first_step = 0 if earlier and _went_on_alike(earlier[-1], self._run) else 1
        self._told = False
        self.file: Checkpoint | None = None  # a whole model with those weights; it stays readable whatever its path
        if prepared.file and (best := self._run.best):
            if self.are_sought and best.step >= self._first_step:
                with suppress(UzaleatError):
                    self.file = self._stored_with(prepared.file, best)
            if best.step and not self.file:  # the search starts again
                self._run.best = None

    def _stored_with(self, checkpoint: Checkpoint, best: Best) -> Checkpoint | None:
        if BEST in checkpoint:
            return checkpoint.nested(BEST)
        file = Checkpoint(named_after(checkpoint.path, "best"))  # where format 1 put them once the loss had turned
        runs = StoredModel.read(file).runs
        return file if runs and (runs[-1].fingerprint, runs[-1].step) == (self._run.fingerprint, best.step) else None

    def consider(self, result: Evaluation) -> None:
        """`result` is that of the present weights, always on the same tokens."""
        run, best = self._run, self._run.best
        if best is None or result.loss < best.loss:
            run.best = Best(run.step, result.loss, result.bits_per_byte, getattr(result, "accuracy", None))
            self.file, self._told = None, False
            if self.are_sought and result.tokens >= MIN_TOKENS and run.step >= self._first_step and not run.finished:
                self._write()
            return
        assert self._data.held_out
        targets = self._data.held_out.choices or result.tokens
        has_turned = result.loss - best.loss > max(RISE * abs(best.loss), NOISE / math.sqrt(targets))
        run.best = replace(best, chosen=has_turned and bool(self.file))
        # From trained weights the loss rises at first, as the learning rate does. The verdict tells how that ended.
        if has_turned and best.step and (run.loss or 0) < best.loss and not (self._told or self._by_heart):
            self._told = True
            self._monitor.warning(
                f"the validation loss has turned upward, from {best.loss:.3f} at step {best.step:,} to "
                f"{result.loss:.3f}, so the model may be learning its data by heart; more data or a shorter run "
                "would help" + ". Unless it recovers, the model keeps the weights of that step" * run.best.chosen
            )

    def _write(self) -> None:
        *earlier, run = self._stored.runs
        draft = self._writer.drafts / BEST
        draft.unlink(missing_ok=True)
        try:
            finished = replace(self._stored, runs=[*earlier, replace(run, finished=True)])
            finished.draft(self._writer, self._model, BEST)
            self.file = Checkpoint(self._writer.drafts / BEST)
        except UzaleatError as error:  # the run matters more than this file
            self._monitor.warning(f"the best weights so far are not kept: {error}")
