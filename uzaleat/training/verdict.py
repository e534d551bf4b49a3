"""Judges how a run went from its recorded losses, for the report and the terminal."""

import math
from itertools import pairwise
from statistics import fmean
from typing import Literal, NamedTuple

from uzaleat.data.store import LABELLED, MATCHES
from uzaleat.modelfile.run import Run
from uzaleat.options import clock, counted, duration_text
from uzaleat.packs import HOST

NOISE = 0.01  # of a held-out loss; a smaller change is none
MIN_FALL = 0.05  # of a training loss, which comes from other batches each time
FEWEST_STEPS = 5  # in which such a fall can be told from the difference between batches
BLOWN_UP = 1.1  # times the loss of blind guessing
NEAR_GUESSING = 0.8  # times that loss; knowing only how common each token is gives about 0.85
WORSE_FACTOR, WORSE_NATS = 1.25, 0.5  # a training loss must end this far above its first batches' to count as worse
MEMORISED = 0.9  # the training loss, as a share of the held-out loss
DEGRADED_NATS = 0.5  # for each token: a preference is bought too dearly if the good answers lose so much
SATURATED = 0.05  # of a preference's first loss: below it, the loss can fall for ever and nothing is gained
MIN_KEPT, FEW_KNOWN = 0.75, 4  # of the general answers that it had right; with fewer of those, it had none to lose
LONGER = 3  # times the time that has run out
LOW_RATE, HIGH_RATE = 0.001, 0.02  # for AdamW, around the built-in models' defaults

Kind = Literal[
    "diverged",
    "overfitted",
    "worse",
    "stalled",
    "unlearned",
    "forgot",
    "unfinished",
    "unvalidated",
    "improving",
    "converged",
]


class Verdict(NamedTuple):
    kind: Kind
    text: str  # whole sentences, with no unit in them: what the losses show, and what to do

    @property
    def tone(self) -> Literal["good", "unknown", "poor"]:
        if self.kind in ("improving", "converged"):
            return "good"
        return "unknown" if self.kind in ("unfinished", "unvalidated") else "poor"


def verdict_of(run: Run, vocab: int) -> Verdict:
    """For a run that has taken a step."""
    kind, text = _course(run, vocab)
    if (judge := JUDGES.get(run.config.records or "")) and len(run.validations) > 1:
        kind, text = judge(run, Verdict(kind, text))
    if run.finished and kind != "diverged":
        kind, text = _compared(run, _how_far(run, Verdict(kind, text)))
    if best := run.chosen:
        which = f"from step {best.step:,} of the run" if best.step else "which are those that the run began with"
        text += f" The model has the best weights, {which}."
    return Verdict(kind, text)


def _how_far(run: Run, course: Verdict) -> Verdict:
    """Whether a fine-tune has learned its data, where that is known or was its aim."""
    config, limit = run.config, run.config.length.amount
    if run.learned:
        return Verdict("converged", "It has learned the data's answers.")
    is_out_of_time = config.open_ended and not (run.max_steps or run.stopped)
    if is_out_of_time and (run.learned is not None or course.kind in ("improving", "unvalidated")):
        seen = f"{run.epochs:.0%} of it" if run.epochs < 1 else f"{run.epochs:.1f} epochs"
        return Verdict(
            "unlearned",
            f"The data is not yet learned: the time of {clock(limit)} ended after {seen}. To go on from here, "
            f"give the same command again, perhaps with --time {duration_text(LONGER * limit)}.",
        )
    if run.learned is not None and config.open_ended and not run.stopped:
        room = f"a higher --lora than {config.lora}, or " * bool(config.lora) + f"another --lr than {config.lr:g}"
        return Verdict("unlearned", f"The data is not learned, even after {run.epochs:,.0f} epochs. Try {room}.")
    if run.learned is not None and course.kind != "worse":
        advice = "To go on until it does, give the same command with no --steps, --epochs or --time."
        return Verdict("unlearned", f"The data is not yet learned: it would not write its answers. {advice}")
    return course


def _compared(run: Run, course: Verdict) -> Verdict:
    """What it writes, beside what it wrote when the run began."""
    (kind, text), comparison = course, run.comparison
    if not comparison:
        return course
    right = {kind: (comparison.before[kind].right, marks.right) for kind, marks in comparison.after.items()}
    before, after = right.get("held_out", ((), ()))
    if any(before) or any(after):
        text += f" Of {counted(len(after), 'held-out answer')}, it has {sum(after):,} right, from {sum(before):,}."
    kept = [is_right for was_right, is_right in zip(*right.get("general", ((), ())), strict=True) if was_right]
    if len(kept) < FEW_KNOWN:
        return Verdict(kind, text)
    if sum(kept) >= MIN_KEPT * len(kept):
        return Verdict(kind, f"{text} It has kept {sum(kept)} of the {len(kept)} general answers that it had right.")
    replay = "--replay 0.5" if (run.config.replay or 0) < 0.5 else "a higher --replay"
    return Verdict(
        "forgot",
        f"{text} But it has lost {kept.count(False)} of the {len(kept)} general answers that it had right. "
        f"If those matter, train a new model with {replay}, or a lower --lr than {run.config.lr:g}.",
    )


def _preference(run: Run, course: Verdict) -> Verdict:
    """Such a loss also falls while the model comes to find all answers unlikely, and the bad ones only more so."""
    before, after = run.validations[0], run.validation
    last, kind, text = after.get("metrics", {}), *course
    upto = [one.get("metrics", {}) for one in run.validations if one["step"] <= after["step"]]
    answers = [metrics["answer_loss"] for metrics in upto if "answer_loss" in metrics]
    lacks_sft = run.config.objective and run.config.objective.settings.get("sft_weight") == 0
    if answers and answers[-1] > min(answers) + DEGRADED_NATS and kind != "diverged":
        text = f"The good answers became far less likely: their loss rose from {min(answers):.2f} to {answers[-1]:.2f}."
        remedy = "--set sft_weight=1, or " * bool(lacks_sft) + f"a lower --lr than {run.config.lr:g}"
        return Verdict("worse", f"{text} Check its replies, and try {remedy}.")
    if run.finished and 0 <= after["loss"] < SATURATED * before["loss"]:
        kind, text = "converged", "The held-out loss is near 0, so a longer run would add little."
    accuracy = after.get("accuracy") or 0
    if run.config.records == "pairs":
        gained = f"has gained on the rejected one in {last.get('reward_accuracy', 0):.0%}, and "
        text += f" Of the held-out pairs, the chosen answer {gained * ('reward_accuracy' in last)}"
        text += f"is the likelier in {accuracy:.0%}, from {before.get('accuracy', 0):.0%}."
    else:
        text += f" Of the held-out answers, {accuracy:.0%} have moved the way of their thumb."
    if answers:
        text += f" The good answers' loss went from {answers[0]:.2f} to {answers[-1]:.2f}"
        text += "; with --set sft_weight=1 it also learns to write them." if lacks_sft else "."
    return Verdict(kind, text)


def _classification(run: Run, course: Verdict) -> Verdict:
    """By its accuracy, since a classifier's loss may rise while it is right more often, and only surer when wrong."""
    last = run.validation
    metrics, accuracy = last.get("metrics", {}), last.get("accuracy") or 0
    majority, texts = metrics.get("majority", 0), max(metrics.get("texts", 1), 1)
    text = (
        f"Of {texts:,.0f} held-out texts, {accuracy:.1%} get their label (macro F1 {metrics.get('macro_f1', 0):.1%}); "
        f"always giving the commonest would get {majority:.1%}."
    )
    for one in last.get("confusions", [])[:1]:
        text += f" Most often, {one['label']!r} is taken for {one['predicted']!r}."
    if course.kind == "diverged":
        return course
    if not run.finished:
        return Verdict("unfinished", f"{text} The run is unfinished. The command that began it resumes it.")
    if accuracy <= majority and metrics.get("macro_f1", 0) <= 0.5:
        if run.epochs > 1 and (run.loss or 0) < last["loss"] / 2:
            advice = "Check that the labels follow from the texts, and add texts with the rarer ones."
            return Verdict("overfitted", f"{text} It has learned only the training texts, by heart. {advice}")
        return Verdict("stalled", f"{text} It has not learned to tell them apart. {_remedy(run)}")
    midway = [one.get("accuracy", 0) for one in run.validations if _is_midway(one["step"], run)]
    if midway and accuracy > max(midway) + max(NOISE, 2 / texts):
        return Verdict("improving", f"{text} The accuracy was still rising, so a longer run should do better.")
    return Verdict("converged", text)


def _retrieval(run: Run, course: Verdict) -> Verdict:
    """Its training loss is among fewer candidates than the held-out one, so the two do not compare."""
    first, last = run.validations[0], run.validation
    before, after = first.get("metrics", {}), last.get("metrics", {})
    text = (
        f"Of {after.get('pairs', 0):,.0f} held-out pairs, {after.get('recall_at_1', 0):.1%} find their match first "
        f"among {after.get('candidates', 0):,.0f} texts, from {before.get('recall_at_1', 0):.1%} before the run."
    )
    has_turned = run.chosen or _is_lower(first["loss"], last["loss"])  # on so few pairs, a smaller rise is noise
    if course.kind == "diverged" or not run.finished or (course.kind in ("overfitted", "worse") and has_turned):
        return Verdict(course.kind, f"{text} {course.text}")
    if after.get("recall_at_1") == before.get("recall_at_1") == 1:
        harder = "more of them, or hard negatives, would show whether it gained"
        return Verdict("unvalidated", f"{text} They were too easy to tell it from the start; {harder}.")
    if not _is_lower(last["loss"], first["loss"]):
        return Verdict("stalled", f"{text} The held-out loss hardly moved. {_remedy(run)}")
    midway = [one["loss"] for one in run.validations if _is_midway(one["step"], run)]
    if midway and last["loss"] < (1 - MIN_FALL) * min(midway) and after.get("recall_at_1") != 1:
        return Verdict("improving", f"{text} The held-out loss was still falling, so a longer run should do better.")
    return Verdict("converged", text)


# What the loss alone does not show, by the kind of records that a run kept whole.
JUDGES = {"pairs": _preference, "thumbs": _preference, LABELLED: _classification, MATCHES: _retrieval}


def _course(run: Run, vocab: int) -> Verdict:
    """Blind guessing, which gives all `vocab` tokens one chance, is the yardstick."""
    guessing = math.log(vocab)
    training = [point["loss"] for point in run.losses] or [run.loss or 0.0]
    held_out = run.judged_losses
    if run.best and not run.best.step:  # nothing beat the weights that it began with
        held_out = {0: run.best.loss} | held_out
    held, opening, last = list(held_out.values()), training[:3], training[-1]
    rate = f"--lr than {run.config.lr:g}"

    # A model may start far above guessing, but under a high rate the first points have blown up already.
    if run.config.has_own_loss:
        highest, start = max(held, default=0), held_out.get(0, 0)
    else:
        highest, start = max(training), 0 if _rate_is_high(run) else max(opening)
    if highest > BLOWN_UP * max(guessing, start):
        peak = f"{highest / guessing:,.1f} times that of blind guessing"
        return Verdict("diverged", f"The loss blew up, to {peak}. Train a new model with a lower {rate}.")
    if last > max(opening) + (WORSE_FACTOR - 1) * abs(max(opening)) + WORSE_NATS and not run.config.has_own_loss:
        return Verdict("worse", f"The loss is far higher than when the run began. Start over with a lower {rate}.")
    if held and _is_lower(min(held), held[-1]):
        when = min(held_out, key=held_out.__getitem__) / run.step
        rose = f"The held-out loss was lowest {f'{when:.0%} of the way through' if when else 'before'} the run"
        if run.epochs > 1 and _fell(training):
            advice = "the model may be learning its data by heart. More data or a shorter run would help."
            return Verdict("overfitted", f"{rose}, and then rose: {advice}")
        return Verdict("worse", f"{rose}, and then rose. Try a lower {rate}, or held-out data more like the rest.")
    if not run.finished:
        return Verdict("unfinished", "The run is unfinished. The command that began it resumes it.")

    # A plugin with its own learning rule has its own loss, and so has a pack's objective.
    is_in_nats = bool(held or (run.config.micro_batch and not run.config.has_own_loss))
    is_in_nats &= not run.config.records
    if is_in_nats and (share := (held or training)[-1] / guessing) > NEAR_GUESSING:
        amount = "nothing" if share > 1 - 2 * NOISE else "little"
        text = f"The model learned {amount}: its loss is {share:.0%} of that of blind guessing."
        return Verdict("stalled", f"{text} {_remedy(run)}")
    if not (is_in_nats and opening[0] > NEAR_GUESSING * guessing and not run.config.even_rates):  # else it has learned
        if len(held) > 1 and not _is_lower(held[-1], held[0]):
            return Verdict("stalled", f"The held-out loss hardly moved, so this run added little. {_remedy(run)}")
        if len(held) < 2 and not _fell(training):
            if run.step < FEWEST_STEPS:
                return Verdict("unvalidated", "The run had too few steps to tell whether the model learns.")
            return Verdict("stalled", f"The training loss did not clearly fall. {_remedy(run)}")
    return _outlook(run, held_out, last)


def _outlook(run: Run, held_out: dict[int, float], training_loss: float) -> Verdict:
    """What would improve a finished run that has learned."""
    if len(held_out) < 2:
        unseen = "too little was validated to tell how the model does on data that it has not seen"
        return Verdict("unvalidated", f"The training loss fell, but {unseen}.")
    *_, last = held_out.values()
    midway = [loss for step, loss in held_out.items() if _is_midway(step, run)]
    if not midway:
        return Verdict("unvalidated", "The model has learned. Too little was validated to tell if it would learn more.")
    is_falling = _is_lower(last, midway[0])
    trend = "The held-out loss " + ("was still falling in the second half" if is_falling else "has levelled off")
    if _rate_is_high(run):
        advice = f". The rate was high, so try a lower --lr than {run.config.lr:g} before a longer run."
    elif run.epochs >= 2 and training_loss < MEMORISED * last:
        advice = ", well above the training loss. More data would help more than more time."
    elif is_falling:
        advice = ". A longer run should do better."
    else:
        advice = ", with no sign that the data is too little. A larger model or another --lr may do better."
    return Verdict("improving" if is_falling else "converged", trend + advice)


def _is_midway(step: int, run: Run) -> bool:
    return 0.35 <= step / run.step <= 0.85


def _is_lower(loss: float, other: float) -> bool:
    return loss + NOISE * abs(loss) < other


def _fell(training: list[float]) -> bool:
    """By more than the first batches differ among themselves."""
    start = fmean(training[:3])
    jitter = fmean([abs(after - before) for before, after in pairwise(training[:10])] or [0])
    return start - training[-1] > max(MIN_FALL * abs(start), jitter)


def _has_adamw(run: Run) -> bool:
    return bool(run.config.optimizer and run.config.optimizer.pack == HOST)


def _rate_is_high(run: Run) -> bool:
    return _has_adamw(run) and run.config.lr > HIGH_RATE


def _remedy(run: Run) -> str:
    lr = run.config.lr
    if _rate_is_high(run):
        return f"Try a lower --lr than {lr:g}."
    if _has_adamw(run) and lr < LOW_RATE:
        return f"Try a higher --lr than {lr:g}, or a longer run."
    return f"Try a longer run, or another --lr than {lr:g}."
