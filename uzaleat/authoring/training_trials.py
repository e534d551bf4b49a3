"""The trials of `uzaleat check` for an optimiser, an objective or a callback, which take part in small runs."""

import json
from contextlib import chdir
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from uzaleat.authoring.model_trials import open_gpu
from uzaleat.authoring.trials import Bench, UntriedError
from uzaleat.components import Component
from uzaleat.errors import UzaleatError
from uzaleat.packs import HOST, Entry, PackError
from uzaleat.training.callbacks import Callback
from uzaleat.training.loop import Trainer
from uzaleat.training.plan.components import BASES, NO_BASE
from uzaleat.training.train import TrainResult, train

SIZES = {"hidden": 64, "layers": 1, "vocab": 300, "context": 32, "batch": 8}
LEARNING_STEPS, STEPS, PAUSE = 100, 6, 3
PAUSED = "the trial pauses here"
OVERRIDDEN = {"optimizer": ("state", "update")}  # an objective names its own
MIN_FALL = 0.1  # of the untrained model's loss
MIN_ACCURACY = 0.9  # on held-out pairs or thumbs
TOLERANCE = 0.01  # an update that takes a sign or a root magnifies the rounding of gradients near zero


def _text(number: int) -> dict[str, Any]:
    return {"text": f"The number {number} is {'odd' if number % 2 else 'even'}, and so is {number + 2}."}


def _question(number: int) -> dict[str, Any]:
    return {"prompt": f"Pick {number}", "options": np.roll(["yes", "no"], number).tolist(), "answer": number % 2}


def _pair(number: int) -> dict[str, Any]:
    """The chosen answer is the longer, so an untrained model finds it the less likely."""
    return {"prompt": f"Say {number}", "chosen": "Yes, here it is.", "rejected": "No."}


def _thumb(number: int) -> dict[str, Any]:
    return {"prompt": f"Say {number}", "completion": ["No.", "Yes, here it is."][number % 2], "label": number % 2 == 1}


def _labelled(number: int) -> dict[str, Any]:
    return {"text": f"The number {number} is {'odd' if number % 2 else 'even'}", "label": number % 2}


def _match(number: int) -> dict[str, Any]:
    animal, sound = [("cat", "miaow"), ("cow", "moo"), ("dog", "woof"), ("duck", "quack")][number % 4]
    return {"anchor": f"The {animal} number {number}", "positive": f"It says {sound}"}


TASKS = {"next": ("gpt", _text), "masked": ("modernbert", _text), "choice": ("modernbert", _question)}  # model and data
TASKS |= {
    "dpo": ("gpt", _pair),
    "kto": ("gpt", _thumb),
    "classify": ("gpt", _labelled),
    "embed": ("modernbert", _match),
}


class _Run(Callback):
    """Records a run. After the step `pause` it fails, so the run is saved unfinished."""

    pause: int = 0

    def __post_init__(self) -> None:
        self.losses: list[float] = []
        self.val_loss = self.val_accuracy = np.nan
        self.result: TrainResult | None = None  # None if it was interrupted

    def on_step_end(self, step: int, loss: float) -> None:
        self.losses.append(loss)
        if step == self.pause:
            raise UzaleatError(PAUSED)

    def on_validation(self, result: Any) -> None:
        metrics = result.metrics()  # IPO aims at a margin, which may leave the shorter answer the likelier
        self.val_loss, self.val_accuracy = result.loss, metrics.get("reward_accuracy", metrics.get("accuracy", np.nan))

    def on_last_step(self, trainer: Trainer) -> None:
        self.bits = {name: values.tobytes() for name, values in trainer.weights().items()}
        self.lr, self.stopped, self.path = trainer.config.lr, trainer.run.stopped, trainer.model_path


class TrainingTrials:
    """Each gives what it saw, or raises UzaleatError."""

    NEEDED: ClassVar[tuple[str, ...]] = ("loading", "running")
    OTHERS: ClassVar[tuple[str, ...]] = ("learning", "resuming", "comparing")

    def __init__(self, entry: Entry, bench: Bench) -> None:
        self._entry, self._bench = entry, bench

    def loading(self) -> str:
        entry, base = self._entry, BASES[self._entry.kind]
        self._component = Component.of(entry, base)
        own = [kind for kind in entry.load_class(base).__mro__ if kind.__module__.partition(".")[0] != HOST]
        methods = {name for kind in own for name, member in vars(kind).items() if callable(member) and name[0] != "_"}
        hooks = entry.load_class(base).methods if entry.kind == "objective" else OVERRIDDEN.get(entry.kind)
        if methods and hooks and not methods & set(hooks):
            raise entry.fault("as it loaded", f"has `{min(methods)}`, but uzaLEAT calls only {' and '.join(hooks)}")
        task = entry.load_class(base).task if entry.kind == "objective" else "next"
        if task not in TASKS:
            raise entry.fault("as it loaded", NO_BASE)
        (self._arch, row), self._is_preference = TASKS[task], task in ("dpo", "kto")
        for name, numbers in {"data": range(20, 400), "holdout": range(20)}.items():
            (self._bench.folder / f"{name}.jsonl").write_text("\n".join(json.dumps(row(x)) for x in numbers))
        return f"{entry} has " + (", ".join(f"{n}={x!r}" for n, x in self._component.settings.items()) or "no settings")

    def _train(self, label: str, pause: int = 0, **more: Any) -> _Run:
        """In the bench's folder, so that what the pack writes is removed."""
        entry, run = self._entry, _Run(pause=pause)
        options: dict[str, Any] = {"arch": f"uzaleat:{self._arch}", "holdout": "holdout.jsonl", "sample_every": 0}
        options |= {"steps": STEPS, "eval_every": PAUSE, "threads": self._bench.options.threads, "precision": "fp32"}
        options |= {"callback": [run], **SIZES, **more}
        options[entry.kind] = [entry.full_name, run] if entry.kind == "callback" else entry.full_name
        with chdir(self._bench.folder):
            self._check_defaults()
            try:
                run.result = train("data.jsonl", model=f"{label}.uleat", **options)
            except PackError as error:
                if PAUSED not in str(error):
                    raise
        return run

    def _check_defaults(self) -> None:
        """To need a setting from the user is no fault."""
        try:
            self._component.build(BASES[self._entry.kind])
        except PackError as error:
            if self._component.settings and isinstance(error.__cause__, ValueError | UzaleatError):
                raise UntriedError(f"it refuses its default settings: {error.__cause__}") from error
            raise

    @cached_property
    def _whole(self) -> _Run:
        return self._train("whole")

    def running(self) -> str:
        stopped = f", and stopped the run: {self._whole.stopped}" * bool(self._whole.stopped)
        return f"it took part in {len(self._whole.losses)} steps of a small {self._arch}{stopped}"

    def learning(self) -> str:
        """By the held-out cross-entropy or accuracy, which an objective cannot redefine."""
        if self._is_preference:
            run = self._train("learning", steps=LEARNING_STEPS, eval_every=0)
            course = f"{run.val_accuracy:.0%} in {LEARNING_STEPS} steps at the default rate, {run.lr:g}"
            if not run.val_accuracy >= MIN_ACCURACY:
                raise UzaleatError(f"the held-out accuracy did not reach {MIN_ACCURACY:.0%}: it was {course}")
            return f"the held-out accuracy reached {course}"
        before = self._train("untrained", steps=1, lr=1e-30).val_loss
        run = self._train("learning", steps=LEARNING_STEPS, eval_every=0)
        course = f"from {before:.3f} to {run.val_loss:.3f} in {LEARNING_STEPS} steps at the default rate, {run.lr:g}"
        if not run.val_loss < (1 - MIN_FALL) * before:
            raise UzaleatError(f"the held-out loss did not fall by {MIN_FALL:.0%}: it went {course}")
        return f"the held-out loss fell {course}"

    def resuming(self) -> str:
        if self._train("resumed", PAUSE).stopped:
            raise UntriedError("the run was over before it could be interrupted")
        resumed = self._train("resumed")
        if resumed.stopped or self._whole.stopped:  # a callback may count its own steps, or the time
            return "a run that was interrupted goes on"
        if resumed.bits != self._whole.bits:
            advice = "it may use no random numbers but those that it is given, and keep nothing in Python between steps"
            raise self._entry.fault("in a run that was interrupted and resumed", f"gives other weights; {advice}")
        return "a run that was interrupted and resumed gives the same bits"

    def comparing(self) -> str:
        """From trained weights: at first many gradients cancel, and an optimiser may magnify their rounding."""
        options, start = self._bench.options, self._whole.path
        gpu = open_gpu(replace(options, precision="fp32")).name
        expected = self._train("cpu", continue_from=start).losses
        run = self._train("gpu", continue_from=start, gpu=options.device is None, device=options.device)
        assert run.result
        if run.result.cpu_fallbacks:
            raise self._entry.fault(f"on {gpu}", "falls back to the CPU; give each op that it calls a shader")
        if not np.allclose(run.losses, expected, rtol=TOLERANCE, atol=1e-4):
            if self._train("again", continue_from=start).losses != expected:
                raise UntriedError("even two runs on the CPU differ")
            got, wanted = (", ".join(f"{loss:.3f}" for loss in losses) for losses in (run.losses, expected))
            raise self._entry.fault(f"on {gpu}", f"gives the losses {got}, and on the CPU {wanted}")
        return f"{gpu} gives the CPU's losses for {STEPS} steps, with no fallback"


class CallbackTrials(TrainingTrials):
    """A callback has no say in what is learned, or on which device."""

    OTHERS: ClassVar[tuple[str, ...]] = ("resuming",)
