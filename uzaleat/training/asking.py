"""Asks the model questions in the course of its run, within the run's memory and a share of its time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.compute import measure_speed
from uzaleat.data import Documents
from uzaleat.engine import Engine
from uzaleat.engine.decode_state import power_of_two
from uzaleat.engine.memory import slot_bytes
from uzaleat.engine.updating import states_of
from uzaleat.engine.weights import bytes_in
from uzaleat.errors import UzaleatError
from uzaleat.evaluation import Answer, Question, answer_all
from uzaleat.evaluation.answers import USUAL_SLOTS
from uzaleat.graph.tensor import Array
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.run import STATE
from uzaleat.monitor import Monitor
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Dialogue, Message, Tokenizer
from uzaleat.tokenizer.tokenizer import Prompt
from uzaleat.training.general_prompts import words_of
from uzaleat.training.plan.defaults import is_tuned_to_write, some_questions
from uzaleat.training.plan.setup import Plan
from uzaleat.training.plan.sizing import USUAL_STEPS, step_seconds

MAX_TRAINED = 512  # questions of the data, that are looked at
MIN_REPLY_TOKENS = 8  # that must fit the context
# Costs are counted in tokens that are trained on.
READING_COST = 0.45  # of a token in a prompt, or of one that is scored
PASS_COST = 10  # of a pass that writes a token in each slot
PARTS = "inputs", "targets", "bounds"  # of a batch
ENDING = 0.6  # of blind guessing's loss; a model that chats has a lower one on the end of a plain answer


def spread(questions: Sequence[Question]) -> list[Question]:
    """In an order of which any first few come from all over: by their places' bits, read backwards."""
    return [questions[at] for at in sorted(range(len(questions)), key=lambda at: f"{at:016b}"[::-1])]


def answered(questions: Sequence[Question], replies: Sequence[Sequence[int]]) -> Batch:
    """Each prompt with that reply, of which only the reply is scored."""
    pairs = [(question.prompt.ids, reply) for question, reply in zip(questions, replies, strict=True)]
    inputs = [[*prompt, *reply[:-1]] for prompt, reply in pairs]
    return Batch.of(inputs, [[UNSCORED] * (len(prompt) - 1) + [*reply] for prompt, reply in pairs])


def replies_of(answers: Sequence[Answer]) -> Batch:
    """The model's own, each with the token that ended it."""
    return answered([one.question for one in answers], [one.token_ids + one.stop_ids for one in answers])


def tensors_of(name: str, batch: Batch) -> dict[str, Array]:
    return {f"{name}.{part}": getattr(batch, part) for part in PARTS}


def stored_batch(name: str, file: Checkpoint, runtime: Runtime) -> Batch:
    """From the file of an unfinished run, whose state held `tensors_of` it."""
    parts = [file.tensor(f"{STATE}{name}.{part}", "int32") for part in PARTS]
    try:
        return Batch(*parts).checked(runtime.sizes.vocab, runtime.context)
    except (ValueError, IndexError) as error:
        raise file.damaged(f"in its {name}, it {error}") from error


class Asker:
    def __init__(self, plan: Plan, monitor: Monitor) -> None:
        self._plan, self._monitor, self._context = plan, monitor, plan.runtime.context
        self.can_ask = is_tuned_to_write(plan.header, plan.runtime, plan.data.train)
        self._slot_bytes: dict[int, int] = {}  # by a slot's tokens

    @property
    def _engine(self) -> Engine:
        return self._plan.runtime.require_engine("asking questions")

    @cached_property
    def trained(self) -> list[Question]:
        """Of the data that is learned; of much, a sample."""
        return self.questions(self._plan.data.train, MAX_TRAINED)

    @cached_property
    def _taught(self) -> set[frozenset[str]]:
        """The words of each prompt that the data answers."""
        return {words_of(one.text) for one in (*self.trained, *self.questions(self._plan.data.held_out, MAX_TRAINED))}

    def questions(self, documents: Documents | None, limit: int) -> list[Question]:
        return some_questions(documents, self._plan.data.tokenizer, self._context, limit) if documents else []

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """A reply is too short for any reasoning."""
        own = self._plan.data.tokenizer
        if "enable_thinking" not in own.chat_template:
            return own
        return own.with_template(own.chat_template, {"enable_thinking": False, **own.template_variables})

    @cached_property
    def chats(self) -> bool:
        """A base model may have a chat template, and yet have no idea of ending a reply."""
        tokenizer = self._tokenizer
        if not (tokenizer.chat_template and (questions := self.general({0: "Is snow white?"}, 2 * MIN_REPLY_TOKENS))):
            return False
        reply, ending = tokenizer.encode("Yes, snow is white."), tokenizer.turn_closing()[:1] or [tokenizer.end_id]
        batch = answered(questions, [[*reply[: (questions[0].max_tokens or 0) - 1], *ending]])
        return bool(self._plan.runtime.losses(batch)[-1] < ENDING * math.log(tokenizer.vocab_size))

    def general(self, texts: Mapping[int, str], tokens: int, heads: Sequence[Sequence[int]] = ()) -> list[Question]:
        """As `chat` would ask them, by their numbers. With `heads`, half of them open with one of those instead.

        One that the data asks too is left out, since the data may give it another answer.
        """
        questions = []
        for number, text in texts.items():
            try:
                dialogue = Dialogue((Message("user", text),)).with_system(self._plan.header.system)
                ids, head = self._tokenizer.chat_prompt(dialogue)
            except UzaleatError:  # the template takes only dialogues of some other form
                return []
            if heads and number % 4 in (1, 2):  # two in four, since the prompts may be of two kinds by turns
                ids, head = [*(other := heads[number // 2 % len(heads)]), *ids[head:]], len(other)
            room = min(tokens, self._context - len(ids))
            if room >= MIN_REPLY_TOKENS and words_of(text) not in self._taught:
                questions.append(Question(text, Prompt(ids, head), (), number, room))
        return questions

    @cached_property
    def run_tokens(self) -> float:
        """That the run can be expected to train on. It hangs on the machine's speed only where its time does."""
        plan, config, runtime = self._plan, self._plan.run.config, self._plan.runtime
        first = len(next(batches := plan.batches(from_start=True)).inputs)
        step, epoch = (tokens / (1 - (config.replay or 0)) for tokens in (first, first / batches.epoch))
        if config.length.unit != "time":
            return config.length.amount * (step if config.length.unit == "steps" else epoch)
        seconds = step_seconds(replace(runtime.sizes, context=runtime.context), first, measure_speed(runtime.backend))
        in_time = config.length.amount * first / seconds
        return min(in_time, max(USUAL_STEPS * step, 2 * epoch)) if config.open_ended else in_time

    def seconds_for(self, share: float) -> float:
        """A bound by the clock, for a run that has one."""
        length = self._plan.run.config.length
        return share * length.amount if length.unit == "time" else math.inf

    def affordable(self, questions: Sequence[Question], tokens: float, is_scored: bool) -> tuple[int, float]:
        """How many of the first ones cost no more to answer than so many tokens do to train on; and what they cost."""
        prompts = np.array([len(one.prompt.ids) for one in questions])
        replies = np.array([one.max_tokens for one in questions])
        reading = READING_COST * (prompts + is_scored * (prompts + replies))
        if not questions or tokens < reading[0] + PASS_COST / USUAL_SLOTS * replies[0]:
            return 0, 0  # before any plan is made to count the slots
        costs = reading + PASS_COST / self._slots(questions)[0] * replies
        count = int(np.searchsorted(costs.cumsum(), tokens, side="right"))
        return count, float(costs[:count].sum())

    def _slots(self, questions: Sequence[Question]) -> tuple[int, int, bool]:
        """How many fit, the tokens of each, and whether they need the memory of the optimiser's state."""
        engine, need = self._engine, self._plan.need
        tokens = min(self._context, power_of_two(max(len(one.prompt.ids) + (one.max_tokens or 0) for one in questions)))
        if tokens not in self._slot_bytes:
            self._slot_bytes[tokens] = max(1, slot_bytes(engine, tokens))
        spare, lent, each = need.spare if need else 0, optimizer_bytes(engine), self._slot_bytes[tokens]
        slots = max(1, min(USUAL_SLOTS, (spare + lent) // each))
        return slots, tokens, slots * each > spare

    def answers(self, questions: Sequence[Question], seconds: float = math.inf) -> list[Answer]:
        """Only before the first step or after the last, when the optimiser's state is of no use."""
        if not questions:
            return []
        slots, context, borrows = self._slots(questions)
        if borrows:
            self._engine.drop_optimizer_state()
        limits: dict[str, Any] = {"slots": slots, "context": context, "seconds": seconds}
        return answer_all(self._plan.runtime, self._plan.data.tokenizer, questions, monitor=self._monitor, **limits)


def optimizer_bytes(engine: Engine) -> int:
    states = states_of(engine.trace, engine.trace.learning_weights, engine.optimizer_settings, engine.optimizer_bits)
    return bytes_in(holder for _, holders in states for holder in holders.values())
