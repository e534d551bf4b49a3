"""Tells whether the data is learned, and ends an open-ended run once it is, or once held-out data stops gaining."""

import math
from collections import defaultdict
from functools import cached_property

from uzaleat.batch import Batch
from uzaleat.config import OPEN_STEADY_SHARE
from uzaleat.evaluation import Question
from uzaleat.training.asking import answered
from uzaleat.training.callbacks import Callback
from uzaleat.training.callbacks.validation import BestWeights
from uzaleat.training.loop import Trainer
from uzaleat.training.plan.sizing import USUAL_STEPS

CHECKS = 16  # in a run, spread evenly
MIN_STEPS = OPEN_STEADY_SHARE * USUAL_STEPS  # an answer holds in new wordings only some time after it is learned
MAX_CHECKED, CHECKED_TOKENS = 64, 256  # answers in all, and tokens at a time
SURE = math.log(2)  # a token with a lower loss is likelier than all the others together
MIN_GAIN, NO_LOSS = 0.01, 0.005  # of the held-out loss in the last half of the run; and one that leaves nothing to gain
PATIENT_STEPS, PATIENT_EPOCHS = 64, 2  # facts often come after a plateau, on which all questions get one answer
HOPELESS_STEPS, HOPELESS_EPOCHS = 384, 50  # what it has not learned by then, more time will not teach it


class UntilLearned(Callback):
    def __init__(self, trainer: Trainer, best: BestWeights) -> None:
        self._trainer, self._run, self._is_owed = trainer, trainer.run, False
        self._by_heart = not best.are_sought

    def on_step_end(self, trainer: Trainer) -> None:
        run = self._run
        if not run.config.open_ended or run.max_steps or trainer.is_over or run.step < MIN_STEPS:
            return
        self._is_owed |= trainer.is_due(CHECKS)
        if not (self._is_owed and trainer.group.is_settled):
            return
        self._is_owed = False
        if self._by_heart and run.epochs >= 1 and self._answers and self._knows(self._answers):
            run.learned = True
            self._wind_down("It has learned the answers")
        elif run.chosen and run.epochs >= PATIENT_EPOCHS:
            trainer.stop(f"the held-out loss has risen since step {run.chosen.step:,}")
        elif not self._by_heart and self._has_levelled_off():
            self._wind_down("The held-out loss has stopped falling")
        elif self._has_seen_enough():
            self._wind_down(f"It has seen the data {run.epochs:,.0f} times")

    def on_last_step(self, trainer: Trainer) -> None:
        if self._run.finished and self._by_heart and trainer.asker.can_ask and self._answers:
            self._run.learned = self._run.learned or self._knows(self._answers)

    def _wind_down(self, reason: str) -> None:
        self._run.max_steps = math.ceil(self._run.step / OPEN_STEADY_SHARE)
        self._trainer.monitor.note(f"{reason}, so the learning rate now falls, until step {self._run.max_steps:,}.")

    def _has_seen_enough(self) -> bool:
        if self._by_heart and not self._answers:  # nothing could tell that it is learned
            return self._run.epochs >= PATIENT_EPOCHS
        return self._run.step >= HOPELESS_STEPS and self._run.epochs >= HOPELESS_EPOCHS

    def _has_levelled_off(self) -> bool:
        run, losses = self._run, self._run.judged_losses
        halves = [[loss for step, loss in losses.items() if (2 * step > run.step) == late] for late in (False, True)]
        if not all(halves):
            return False
        earlier, later = map(min, halves)
        is_patient = run.step >= PATIENT_STEPS and run.epochs >= PATIENT_EPOCHS
        return later < NO_LOSS or (is_patient and later > (1 - MIN_GAIN) * earlier)

    @cached_property
    def _answers(self) -> Batch | None:
        """Some of the data's, spread evenly. A prompt that has several can never be sure of one, and is left out."""
        by_prompt = defaultdict[tuple[int, ...], dict[tuple[int, ...], Question]](dict)
        for one in self._trainer.asker.trained:
            by_prompt[tuple(one.prompt.ids)][tuple(one.wanted_ids)] = one
        plain = [one for answers in by_prompt.values() if len(answers) == 1 for one in answers.values()]
        some = plain[:: math.ceil(len(plain) / MAX_CHECKED) or 1]
        return answered(some, [one.wanted_ids for one in some]) if some else None

    def _knows(self, answers: Batch) -> bool:
        """Whether it would write them, to the token: the last one that it learns is often the price or the name."""
        losses = (self._trainer.runtime.losses(part)[part.targets >= 0] for part in answers.split(CHECKED_TOKENS))
        return all((some < SURE).all() for some in losses)
