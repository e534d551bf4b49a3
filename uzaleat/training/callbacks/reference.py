"""Scores the records under the weights that a run begins with, so that no second model is held as its reference."""

import time
from itertools import count

import numpy as np

from uzaleat.objectives.sequences import HELD_OUT, SIDES, TRAINED, SequenceObjective
from uzaleat.training.callbacks import Callback
from uzaleat.training.loop import Trainer

STAGE = "scoring the reference"
SPARE_SECONDS = 5  # for records that the run would reach only if it were made longer
LEARNING_PASSES = 2  # a forward and a backward pass, in forward passes, at the least


class ReferenceScores(Callback):
    def on_train_begin(self, trainer: Trainer) -> None:
        plan, objective = trainer.plan, trainer.plan.objective
        if not (isinstance(objective, SequenceObjective) and objective.uses_reference):
            return
        if not ((file := plan.resumed_from) and trainer.step):
            self._score(trainer, objective)
            return
        for name, documents in {TRAINED: plan.data.train, HELD_OUT: trainer.held_out}.items():
            if documents:
                objective.state[name] = file.tensor(f"objective.{name}", "float32", (len(documents), SIDES))
        if np.count_nonzero(~np.isnan(objective.state[TRAINED][:, 0])) < min(
            len(plan.data.train), (trainer.run.max_steps or np.inf) * trainer.config.batch
        ):
            raise file.damaged("it lacks some of the reference's scores")

    def _score(self, trainer: Trainer, objective: SequenceObjective) -> None:
        """Of much data, only the batches that the run will reach. That then limits its steps."""
        plan, runtime, length, began = trainer.plan, trainer.runtime, trainer.config.length, time.monotonic()
        trainer.monitor.note("It first scores the records with the weights as they are, which are its reference.")
        if held_out := trainer.held_out:
            for batch in objective.record_batches(runtime, plan.data.tokenizer, held_out):
                objective.score_reference(runtime, batch, HELD_OUT, len(held_out))
                trainer.monitor.preparing(STAGE, 0)
        trainer.run.setup_seconds += trainer.tick()
        validating, began = time.monotonic() - began, time.monotonic()
        share = objective.scorings / (2 * objective.scorings + LEARNING_PASSES)  # of a record's time, that is this
        allowed = max(share * (length.amount - trainer.run.seconds - 2 * validating), 1e-9)
        batches = plan.batches(from_start=True)
        for steps in count(1):
            objective.score_reference(runtime, next(batches), TRAINED, len(plan.data.train))
            seconds = time.monotonic() - began
            shares = {"steps": steps / length.amount, "epochs": batches.epoch / length.amount}
            done = shares.get(length.unit, seconds / allowed)
            trainer.monitor.preparing(STAGE, min(max(done, batches.epoch), 1))
            if batches.epoch >= 1:
                return
            if done >= 1 and (length.unit == "time" or seconds > SPARE_SECONDS):
                trainer.run.max_steps = steps
                return
