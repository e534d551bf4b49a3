"""The verdict on a run. The curves are those of real runs, thinned; their vocabulary has 512 tokens (6.24 nats)."""

import re

import numpy as np
import pytest

from uzaleat.components import Component
from uzaleat.config import Length, TrainConfig
from uzaleat.modelfile.run import Run
from uzaleat.training.verdict import verdict_of

LEARNS = [6.17, 6.1, 6.01, 5.26, 4.71, 4.2, 3.76, 3.63, 3.51, 3.41, 3.14, 3.07]
BY_HEART = [6.21, 6.07, 5.45, 4.95, 4.23, 3.44, 3.01, 2.65, 2.28, 1.3, 0.96]
NOISY = [3.27, 3.52, 3.08, 3.49, 3.27, 3.22, 3.39, 3.38, 3.36, 3.15]
TUNING, OWN_RULE = {"even_rates": True}, {"micro_batch": 0, "optimizer": None}


def run_of(training, held_out, lr=0.006, epochs=1, finished=True, **recipe):
    """Of 100 steps. The validations lie evenly from step 10 on, unless a dict gives their steps."""
    usual = {"batch": 4, "micro_batch": 64, "optimizer": Component("optimizer", "adamw")}
    config = TrainConfig(length=Length("steps", 100), lr=lr, **usual | recipe)
    run = Run(config, "", step=100, epochs=epochs, finished=finished)
    if not isinstance(held_out, dict):
        held_out = dict(zip(np.linspace(100, 10, len(held_out), dtype=int)[::-1], held_out, strict=True))
    run.losses = [{"loss": loss} for loss in training]
    run.validations = [{"step": step, "loss": loss} for step, loss in held_out.items()]
    return run


CASES = {
    "learns": (run_of(LEARNS, [4.02, 3.19, 3.04, 2.96]), "improving", "A longer run"),
    "learns, many epochs": (run_of(BY_HEART, [4.4, 4.2, 4.1], epochs=9), "improving", "More data would help"),
    "levels off, many epochs": (run_of(BY_HEART, [4.4, 4.1, 4.1], epochs=9), "converged", "More data would help"),
    "levels off in one epoch": (run_of(LEARNS, [4, 3.1, 3.1]), "converged", "A larger model"),
    "learns in spite of its rate": (run_of(LEARNS, [4.9, 3.5, 3.2], lr=0.03), "improving", "lower --lr than 0.03"),
    "starts far above guessing": (run_of([25, 24, *LEARNS], [4, 3.2, 3]), "improving", "A longer run"),
    "pairs that start above guessing": (
        run_of(LEARNS, {0: 25, 10: 9, 50: 4, 100: 3}, records="pairs", **TUNING),
        "improving",
        "A longer run",
    ),
    "two validations": (run_of(LEARNS, [4.72, 3.57]), "unvalidated", "has learned"),
    "no validation": (run_of(BY_HEART, [], epochs=60), "unvalidated", "data that it has not seen"),
    "unfinished": (run_of([6.24, 6.24], [], finished=False), "unfinished", "resumes"),
    "by heart": (run_of(BY_HEART, [4.37, 4.32, 4.75, 4.94], epochs=18), "overfitted", "40% of the way"),
    "rises in its first epoch": (run_of(LEARNS, [4.37, 4.32, 4.75, 4.94]), "worse", "held-out data more like"),
    "3e-6": (run_of([6.24, 6.24, 6.23], [6.237, 6.233, 6.228], lr=3e-6), "stalled", "nothing: .* higher --lr"),
    "3e-5": (run_of([6.24, 6.1, 5.8], [6.22, 5.89, 5.8], lr=3e-5), "stalled", "little: its loss is 93%.* higher"),
    "3e-6, no validation": (run_of([6.24, 6.24, 6.23], [], lr=3e-6), "stalled", "learned nothing"),
    "0.3": (run_of([17, 27, 72, 55, 5.9], [54, 27, 5.4], lr=0.3), "diverged", "11.5 times .* lower --lr than 0.3"),
    "0.3, past its peak at once": (run_of([21.9, 23, 9.8, 5.2], [6.4, 5.7, 5.2], lr=0.3), "diverged", "lower"),
    "0.3, unfinished": (run_of([6.2, 9.4, 23], [], lr=0.3, finished=False), "diverged", "lower"),
    "0.3, stuck": (run_of([6.19, 5.89, 6.34, 5.4, 5.3], [5.53, 5.25], lr=0.3), "stalled", "little.* lower --lr"),
    "tuned": (run_of(NOISY, [3.32, 3.28, 3.22], **TUNING), "improving", "A longer run"),
    "tuned in its first steps": (run_of(NOISY, {0: 4, 10: 3.3, 50: 3.3, 100: 3.3}, **TUNING), "converged", "level"),
    "tuned at 1e-7": (run_of(NOISY, [3.333] * 3, lr=1e-7, **TUNING), "stalled", "hardly moved.* higher --lr"),
    "tuned at 1e-7, no validation": (run_of(NOISY, [], lr=1e-7, **TUNING), "stalled", "did not clearly fall"),
    "tuned to ruin": (run_of([3.3, 3.5, 3.1, 6.5, 5.4], [6.1, 5.6, 5.4], **TUNING), "worse", "lower --lr"),
    "tuned, and the base was better": (run_of(NOISY, {0: 3, 50: 3.5, 100: 3.3}, **TUNING), "worse", "before the run"),
    "choices": (run_of([1.39, 1.39, 1.39, 1.3, 1.2], [1.385, 1.379, 1.278]), "improving", "still falling"),
    "choices, guessed": (run_of([0.69, 0.7, 0.69], [0.693, 0.693, 0.693]), "stalled", "hardly moved"),
    "a loss of its own": (run_of([90, 80, 70, 40, 30], [], lr=0.5, **OWN_RULE), "unvalidated", "loss fell"),
    "a loss of its own, flat": (run_of([-3.0] * 5, [], lr=0.5, **OWN_RULE), "stalled", "another --lr"),
    "one step": (run_of([0.0], [0.0]), "stalled", "did not clearly fall"),
}


@pytest.mark.parametrize(("run", "kind", "words"), CASES.values(), ids=CASES)
def test_a_verdict_follows_from_the_losses(run, kind, words):
    verdict = verdict_of(run, 512)
    assert verdict.kind == kind and re.search(words, verdict.text), verdict


def test_three_steps_are_too_few_to_blame_the_rate():
    run = run_of([3.94, 1.2, 0.05], [], lr=3e-4, **TUNING)
    run.step = 3
    assert verdict_of(run, 512) == ("unvalidated", "The run had too few steps to tell whether the model learns.")


def test_a_last_validation_on_more_tokens_is_no_rise():
    run = run_of(LEARNS, [4, 3.2, 3.6])
    run.validations[-1]["judged_loss"] = 3.0
    assert verdict_of(run, 512).kind == "improving"
