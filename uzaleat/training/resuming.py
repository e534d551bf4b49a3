"""Whether a stored run goes on, and what a new command may change in it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from uzaleat.checkpoint import Checkpoint
from uzaleat.errors import UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.options import TrainOptions, flag
from uzaleat.training.datasets import TrainingData
from uzaleat.training.repeating import names_a_gpu, with_holdout
from uzaleat.training.run import Run
from uzaleat.training.sizing import asked_length
from uzaleat.training.stored import StoredModel


def unfinished_precision(options: TrainOptions) -> str | None:
    """That of the run which would resume, unless it moves between CPU and GPU. A fault of the file is told later."""
    with suppress(UzaleatError, LookupError, TypeError):
        run = Checkpoint(Path(options.model)).facts["runs"][-1]
        moves = names_a_gpu(run["compute"]) != (options.gpu or options.device is not None)
        return None if run["finished"] or moves else str(run["recipe"]["precision"])
    return None


def why_not_resume(stored: StoredModel, data: TrainingData, options: TrainOptions) -> str | None:
    if not (runs := stored.runs):
        return "holds no run to resume"
    if runs[-1].finished:
        return "has finished its training"
    if runs[-1].fingerprint != data.fingerprint:
        return "was being trained on other data"
    if options.lora and not stored.adapter:
        return "was being trained without --lora"
    for name in ("batch", "seed", "shuffle_buffer", *["context"] * bool(runs[-1].recipe.context)):  # the data's order
        if getattr(options, name) not in (None, before := getattr(runs[-1].recipe, name)):
            return f"was being trained with {flag(name)} {before}"
    return None


def apply_changes(run: Run, data: TrainingData, options: TrainOptions, monitor: Monitor) -> None:
    for name in ("lr", "weight_decay"):
        if (asked := getattr(options, name)) not in (None, before := getattr(run.recipe, name)):
            monitor.note(f"{flag(name)} changes from {before:g} to {asked:g}.")
            run.recipe = replace(run.recipe, **{name: asked})
    if (length := asked_length(options)) and length != run.recipe.length:
        monitor.note(f"Its whole length changes from {' '.join(run.recipe.length.flags)} to {' '.join(length.flags)}.")
        run.recipe = replace(run.recipe, length=length)
    if data.holdout and data.holdout_fingerprint != run.holdout_fingerprint:
        (path,) = data.holdout.paths
        monitor.note(f"The held-out data changes to {path}, so validation losses do not compare with earlier ones.")
        run.flags, run.holdout_fingerprint = with_holdout(run.flags, path), data.holdout_fingerprint
