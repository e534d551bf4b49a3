"""Has a model answer many questions, each with a bound on its length."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from uzaleat.evaluation.questions import Question
from uzaleat.evaluation.reply_format import is_reasoning, spelled
from uzaleat.generation.batching import fitting_slots
from uzaleat.generation.bulk import finish_all, reach_of
from uzaleat.generation.chat import reply_tokens
from uzaleat.generation.sequence import SequenceState, fresh_seed, shortened
from uzaleat.monitor import Monitor
from uzaleat.options import SamplingOptions
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Tokenizer

GREEDY = SamplingOptions(temperature=0, seed=0)
USUAL_SLOTS = 12  # up to which, on a CPU, an answer has the same bits alone and among others
GPU_SLOTS = 32
LENGTH_FACTOR, SPARE_TOKENS = 2, 32  # an answer may be so many times as long as the wanted one, and so much longer
REASONING_TOKENS = 1024  # that do not count against that
OPENING_TOKENS = 8  # of a prompt's end, in which a template may open the reasoning


@dataclass(frozen=True)
class Answer:
    prompt: str  # the user's last message
    wanted: str | None
    text: str  # this and `wanted` spell their control tokens, by which some templates mark a tool call
    token_ids: list[int]  # with no stop token
    stopped: bool  # by the model itself or a stop string, not by the limit on tokens
    seed: int
    is_in_reasoning: bool = field(repr=False)  # it ended there, and so gave no answer
    question: Question = field(repr=False)
    stop_ids: list[int] = field(default_factory=list, repr=False)  # the token that ended it, if one did


def _usual_tokens(runtime: Runtime, tokenizer: Tokenizer, question: Question, knows_turns: bool) -> int:
    if question.max_tokens:
        return question.max_tokens
    if not (wanted := len(question.wanted_ids)):
        return reply_tokens(runtime, knows_turns)
    return wanted if tokenizer.bare else LENGTH_FACTOR * wanted + SPARE_TOKENS  # a bare one has no way to stop


class _Answering(SequenceState):
    def __init__(
        self, tokenizer: Tokenizer, question: Question, options: SamplingOptions, usual: int, reach: int, is_reply: bool
    ) -> None:
        ids, head = question.prompt
        if len(ids) > reach:
            ids = shortened(ids, head, max(reach - (options.max_tokens or usual), -(-reach // 2)))
        super().__init__(tokenizer, ids, options, usual, is_reply=is_reply)
        self._question, self._opening = question, tokenizer.spell(ids[-OPENING_TOKENS:]).rstrip()
        self._opening *= self._opening.endswith("<think>")
        self._for_reasoning = REASONING_TOKENS if options.max_tokens is None and not question.max_tokens else 0
        self._stop_ids: list[int] = []

    def add(self, token: int) -> str:
        if self._for_reasoning and is_reasoning(self._opening + self.text):
            self._for_reasoning, self.max_tokens = self._for_reasoning - 1, self.max_tokens + 1
        self._stop_ids = [token] * (token in self._tokenizer.stop_ids)
        return super().add(token)

    def answer(self) -> Answer:
        question, tokenizer, ids = self._question, self._tokenizer, self.token_ids
        wanted = spelled(tokenizer, question.wanted_ids) if question.wanted_ids else None
        text = self.text if set(ids).isdisjoint(tokenizer.control_ids) else spelled(tokenizer, ids)
        in_reasoning = is_reasoning(self._opening + text)
        return Answer(question.text, wanted, text, ids, self.stopped, self.seed, in_reasoning, question, self._stop_ids)


def answer_all(
    runtime: Runtime,
    tokenizer: Tokenizer,
    questions: Sequence[Question],
    options: SamplingOptions = GREEDY,
    *,
    slots: int | None = None,
    context: int | None = None,
    seconds: float = math.inf,
    knows_turns: bool = True,
    monitor: Monitor | None = None,
    on_answer: Callable[[Answer], None] = lambda answer: None,
) -> list[Answer]:
    """The answers, by their questions' numbers. `on_answer` hears of each as it ends. It may run between two steps.

    `slots` are written at once, by default as many as suit the machine. They may have a longer `context` than the
    runtime, up to the model's own. After `seconds` it begins no further question, and ends those that it has begun.
    """
    if not questions:
        return []
    monitor, reach, answers = monitor or Monitor(), reach_of(runtime, context), list[Answer]()
    if long := sum(len(question.prompt.ids) > reach for question in questions):
        monitor.warning(
            f"{long:,} of the prompts are longer than the context of {reach:,} tokens; "
            "the model reads their system text and their end"
        )
    seed, deadline = fresh_seed() if options.seed is None else options.seed, time.monotonic() + seconds
    limits = [_usual_tokens(runtime, tokenizer, question, knows_turns) for question in questions]
    if slots is None and isinstance(runtime, EngineRuntime) and runtime.decodes:
        longest = max(len(question.prompt.ids) for question in questions) + (options.max_tokens or max(limits))
        most = USUAL_SLOTS if runtime.backend.limits.shares_memory else GPU_SLOTS
        slots, _ = fitting_slots(runtime.engine, min(longest, reach), most)

    def begun(question: Question, usual: int) -> _Answering:
        own = replace(options, seed=(seed + question.number) % 2**63)
        return _Answering(tokenizer, question, own, usual, reach, knows_turns)

    def finished(sequence: _Answering) -> None:
        answers.append(sequence.answer())
        on_answer(answers[-1])
        monitor.preparing(f"answering: {len(answers):,} of {len(questions):,}", len(answers) / len(questions))

    each = 1 if options.cfg_scale in (None, 1) else 2
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, questions)
    finish_all(runtime, map(begun, in_time, limits), finished, max(each, min(slots or 1, each * len(limits))), context)
    return sorted(answers, key=lambda answer: answer.question.number)
