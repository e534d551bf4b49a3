"""Compares a fine-tuned model with the one that its run began with: on the data, and on general questions."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

import numpy as np
from msgspec import structs

from uzaleat.batch import UNSCORED, Batch
from uzaleat.errors import UzaleatError
from uzaleat.evaluation import Answer, Grader, Question
from uzaleat.graph.tensor import Array
from uzaleat.modelfile.run import STATE, Asked, Comparison, Marks, Reply
from uzaleat.training.asking import replies_of, spread, stored_batch, tensors_of
from uzaleat.training.callbacks import Callback
from uzaleat.training.callbacks.validation import BestWeights
from uzaleat.training.general_prompts import general_prompts, words_of
from uzaleat.training.loop import Trainer

SHARE = 0.08  # of the run, for each of the two sides
MAX_QUESTIONS, FEW_QUESTIONS = 64, 8  # that are held out; with few, so many that it trains on are asked too
GENERAL_TOKENS = 24
SPARE_SHARE, SPARE_TOKENS = 0.25, 8  # by which an answer may be longer than the wanted one
SHOWN_CHARACTERS = 400
REPLIES, LOSSES = "general_replies", "general_replies.losses"  # in the run's state: those that it began with

Answers = dict[Asked, list[Answer]]


class BeforeAndAfter(Callback):
    def __init__(self, trainer: Trainer, best: BestWeights) -> None:
        self._trainer, self._run, self._best, self._asker = trainer, trainer.run, best, trainer.asker
        self._replies: Batch | None = None

    def on_train_begin(self, trainer: Trainer) -> None:
        if self._asker.can_ask and not trainer.step:
            with self._trying():
                self._run.comparison = self._before()
        elif (file := trainer.plan.resumed_from) and STATE + LOSSES in file:
            replies = stored_batch(REPLIES, file, trainer.runtime)
            self._keep(replies, file.tensor(STATE + LOSSES, "float32", (replies.scored,)))

    def on_last_step(self) -> None:
        if self._run.finished and (before := self._run.comparison):
            with self._trying():
                self._run.comparison = self._after(before)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        self._run.comparison = None
        try:
            yield
        except UzaleatError as error:  # the run matters more, and is not yet saved
            self._trainer.monitor.warning(f"the model is not compared with the one that it began as: {error}")

    def _questions(self, has_general: bool) -> dict[Asked, list[Question]]:
        """All that might be asked. Any first few of the data's are spread over it."""
        asker, held_out = self._asker, self._asker.questions(self._trainer.held_out, MAX_QUESTIONS)
        trained = spread(asker.trained)[: FEW_QUESTIONS * (len(held_out) < FEW_QUESTIONS)]
        general = asker.general(dict(enumerate(general_prompts().asked)), GENERAL_TOKENS) if has_general else []
        return {"held_out": _bounded(spread(held_out)), "trained": _bounded(trained), "general": general}

    def _before(self) -> Comparison:
        began, asker = time.monotonic(), self._asker
        kinds = {kind: questions for kind, questions in self._questions(asker.chats).items() if questions}
        tokens, chosen = SHARE * asker.run_tokens, dict[Asked, list[Question]]()
        for kind, questions in kinds.items():  # each has an even share of what the others left
            count, cost = asker.affordable(questions, tokens / (len(kinds) - len(chosen)), kind == "general")
            chosen[kind], tokens = questions[:count], tokens - cost
        answers = self._answers(chosen, asker.seconds_for(SHARE))
        if general := answers.get("general"):
            self._keep(replies := replies_of(general), self._losses(replies))
        shown = [_reply(kind, at, one, _text(one)) for kind, some in answers.items() for at, one in enumerate(some)]
        loss = self._run.best.loss if self._run.best else None
        return Comparison(loss, self._marks(answers), replies=shown, seconds=time.monotonic() - began)

    def _after(self, first: Comparison) -> Comparison:
        began, kinds, drift = time.monotonic(), self._questions("general" in first.before), None
        asked = {kind: kinds[kind][: len(marks.right)] for kind, marks in first.before.items()}
        asked = {kind: some for kind, some in asked.items() if len(some) == len(first.before[kind].right)}
        answers: Answers = {}
        if asked:
            with self._best.in_place():
                answers = self._answers(asked)
                if self._replies:
                    drift = float(np.abs(self._losses(self._replies) - self._trainer.state[LOSSES]).mean())
        before, after = {kind: first.before[kind] for kind in answers}, self._marks(answers)
        texts, validation = {(one.kind, one.number): one.before for one in first.replies}, self._run.validation
        shown = [
            _reply(kind, at, some[at], texts.get((kind, at)), _text(some[at]))
            for kind, some in answers.items()
            for at in _telling(before[kind], after[kind])
        ]
        return structs.replace(
            first,
            before=before,
            loss_after=validation.get("judged_loss", validation.get("loss")),
            after=after,
            drift=drift if drift is None or math.isfinite(drift) else None,
            replies=shown,
            seconds=first.seconds + time.monotonic() - began,
        )

    def _answers(self, kinds: Mapping[Asked, Sequence[Question]], seconds: float = math.inf) -> Answers:
        """The kinds take turns, so that time cuts each alike."""
        turns = sorted((at / len(some), kind, at) for kind, some in kinds.items() for at in range(len(some)))
        questions = [replace(kinds[kind][at], number=number) for number, (_, kind, at) in enumerate(turns)]
        answers: Answers = {kind: [] for kind in kinds}
        for answer in self._asker.answers(questions, seconds):
            answers[turns[answer.question.number][1]].append(answer)
        return {kind: some for kind, some in answers.items() if some}

    def _marks(self, answers: Answers) -> dict[Asked, Marks]:
        grader, keys = Grader(self._trainer.plan.data.tokenizer), general_prompts().asked

        def marks(kind: Asked, some: Sequence[Answer]) -> Marks:
            if kind == "general":
                return Marks([bool(words_of(" ".join(keys[one.prompt])) & words_of(one.text)) for one in some])
            grades = list(map(grader.grade, some))
            return Marks([grade.is_match for grade in grades], fmean(grade.f1 for grade in grades))

        return {kind: marks(kind, some) for kind, some in answers.items()}

    def _losses(self, batch: Batch) -> Array:
        return np.asarray(self._trainer.runtime.losses(batch)[batch.targets != UNSCORED])

    def _keep(self, replies: Batch, losses: Array) -> None:
        self._replies = replies
        self._trainer.state |= tensors_of(REPLIES, replies) | {LOSSES: losses}


def _bounded(questions: Sequence[Question]) -> list[Question]:
    return [replace(one, max_tokens=int((1 + SPARE_SHARE) * len(one.wanted_ids)) + SPARE_TOKENS) for one in questions]


def _text(answer: Answer) -> str:
    text = answer.text.strip()
    return text[:SHOWN_CHARACTERS] + "..." * (not answer.stopped or len(text) > SHOWN_CHARACTERS)


def _reply(kind: Asked, number: int, answer: Answer, before: str | None, after: str | None = None) -> Reply:
    wanted = answer.wanted and answer.wanted[:SHOWN_CHARACTERS]
    return Reply(kind, number, answer.prompt[:SHOWN_CHARACTERS], wanted, before, after)


def _telling(before: Marks, after: Marks) -> list[int]:
    """The first answer; and one that was lost, or else is wrong, if there is any, so that they do not flatter."""
    pairs = list(zip(before.right, after.right, strict=True))
    return [0, *sorted(range(1, len(pairs)), key=lambda at: (pairs[at][1], not pairs[at][0]))[:1]]
