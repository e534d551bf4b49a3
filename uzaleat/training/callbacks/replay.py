"""Replay: each step also learns some of the model's own replies to general prompts, so that it keeps what it knew."""

import math
from dataclasses import replace

import numpy as np

from uzaleat.batch import Batch
from uzaleat.data.shuffling import permutation
from uzaleat.training.asking import replies_of, spread, stored_batch, tensors_of
from uzaleat.training.callbacks import Callback
from uzaleat.training.general_prompts import is_excuse, replayed_beside
from uzaleat.training.loop import Trainer

NAME = "replay"
NO_ROOM = "Nothing is replayed, since no general prompt fits the chat template and a --context of {:,}."
REPLY_TOKENS = 24
USES = 1.5  # of each reply, in a run that is too short for all the prompts
MIN_REPLIES = 8
MAX_COMPARED = 64  # of the data's prompts
MAX_HEAD_TOKENS = 64  # of the data's own system text, under which half of the prompts are asked
TIME_SHARE = 0.1  # of a run that has a time, after which no further reply is begun


class Replay(Callback):
    """Which replies a step takes follows from how far the data has come, so a run resumes with no place of its own."""

    def on_train_begin(self, trainer: Trainer) -> None:
        plan, run = trainer.plan, trainer.run
        if not (share := run.config.replay):
            return
        file = plan.resumed_from if trainer.step else None
        if not (replies := stored_batch(NAME, file, plan.runtime) if file else _write(trainer, share)):
            run.config = run.config.changed(replay=0.0)
            return
        trainer.state |= tensors_of(NAME, replies)
        count = len(replies.bounds) - 1
        in_an_epoch = plan.data.train.tokens * share / (1 - share) * count / len(replies.inputs)

        def reply(turn: int) -> Batch:
            """Each comes once before any comes again."""
            lap, place = divmod(turn, count)
            (number,) = permutation(count, place, place + 1, NAME, run.config.seed, lap)
            return replies.segments(number, number + 1)

        def with_replay(batch: Batch) -> Batch:
            turns = range(*(math.ceil(epochs * in_an_epoch) for epochs in (run.epochs, trainer.batches.epoch)))
            return _joined(batch, list(map(reply, turns)))

        trainer.with_replay = with_replay


def _write(trainer: Trainer, share: float) -> Batch | None:
    """With the weights that the run begins with."""
    asker, monitor = trainer.asker, trainer.monitor
    heads = [one.prompt.ids[: one.prompt.head] for one in asker.trained if 0 < one.prompt.head <= MAX_HEAD_TOKENS]
    prompts = replayed_beside([one.text for one in spread(asker.trained)[:MAX_COMPARED]])
    questions = asker.general(dict(enumerate(prompts)), REPLY_TOKENS, heads)
    is_asked_for = trainer.config.origins.get("replay") == "user"
    if not questions:
        (monitor.warning if is_asked_for else monitor.note)(NO_ROOM.format(trainer.runtime.context))
        return None
    if not (is_asked_for or asker.chats):
        monitor.note("It does not yet know how to end a reply, so it has none that are worth replaying.")
        return None
    each = np.mean([len(one.prompt.ids) for one in questions]) + REPLY_TOKENS
    count = max(MIN_REPLIES, math.ceil(share * asker.run_tokens / each / USES))
    monitor.note("It first answers some general prompts, and replays those replies, so that it keeps what it knows.")
    answers = asker.answers(questions[:count], asker.seconds_for(TIME_SHARE))
    answers = [answer for answer in answers if not is_excuse(answer.text)]
    return replies_of(answers) if answers else None


def _joined(batch: Batch, replies: list[Batch]) -> Batch:
    """Where targets have weights, a replayed one gets what each would have in a plain mean."""
    if not replies:
        return batch
    parts = [batch, *replies]
    inputs, targets = (np.concatenate([getattr(part, name) for part in parts]) for name in ("inputs", "targets"))
    ends = len(batch.inputs) + np.cumsum([len(reply.inputs) for reply in replies])
    whole = Batch(inputs, targets, np.append(batch.bounds, ends).astype(np.int32))
    if batch.weights is None:
        return whole
    weights = np.full(len(inputs) - len(batch.inputs), 1 / whole.scored, np.float32)
    return replace(whole, weights=np.append(batch.weights, weights))
