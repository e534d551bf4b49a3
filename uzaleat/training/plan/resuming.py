"""Whether a stored run goes on, and what a new command may change in it."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from uzaleat.data import Source
from uzaleat.errors import UzaleatError
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import StoredModel
from uzaleat.modelfile.privacy import KEEP_SAMPLES
from uzaleat.modelfile.run import Length, Run
from uzaleat.modelfile.siblings import fresh_paths
from uzaleat.monitor import Monitor
from uzaleat.options import TrainOptions, clock, flag
from uzaleat.training.plan.datasets import TrainingData
from uzaleat.training.plan.sizing import asked_length
from uzaleat.training.repeating import names_a_gpu, typed_command, with_flag, with_typed_paths


def unfinished_precision(options: TrainOptions) -> str | None:
    """That of the run which would resume, unless it moves between CPU and GPU. A fault of the file is told later."""
    with suppress(UzaleatError, LookupError, TypeError):
        run = Checkpoint(options.start_path or options.model_path).facts["runs"][-1]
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


def check_goes_on(stored: StoredModel, source: Source, data: TrainingData, options: TrainOptions) -> None:
    """Refuses to build on weights that the user cannot have meant."""
    if not stored.runs:
        return
    run, path = stored.runs[-1], options.start_path
    is_other_data = not data.is_same_as(run.fingerprint)
    names_base = options.from_ is not None and Path(options.from_).resolve() != options.model_path.resolve()
    if is_other_data and (options.model is None or names_base) and path == options.model_path:
        stem = Path(source.paths[0]).stem.strip("*?[].")
        fresh = next(fresh_paths(Path(f"{stem or 'new'}.uleat")))
        raise UzaleatError(
            f"{path} exists, and learned from other data. Choose one:\n"
            f"  a new model, of this data alone:\n    {typed_command(source, options, model=fresh)}\n"
            f"  more training of {path}, with its weights, size and tokenizer:\n"
            f"    {typed_command(source, options, model=path, from_=None)}"
        )
    if run.has_diverged(stored.sizes.vocab, run.chosen.loss if run.chosen and run.finished else None):
        lr = options.lr if options.lr and options.lr < run.recipe.lr else None
        before = dict(pairwise(run.flags)).get("--continue-from")
        start = options.model_path.parent / before if before else None
        again = typed_command(source, options, model=next(fresh_paths(options.model_path)), continue_from=start, lr=lr)
        raise UzaleatError(
            f"the loss of {path} blew up at --lr {run.recipe.lr:g}, and such weights do not recover. Start again:\n"
            f"    {again}"
        )


def _check_not_past(length: Length, run: Run) -> None:
    """The run would end at once, and so lose its optimiser's state. To end it, give exactly the steps it has taken."""
    taken = {"time": run.seconds, "steps": run.step, "epochs": run.epochs}[length.unit]
    if length.amount > taken or (length.unit, length.amount) == ("steps", taken):
        return
    name, asked = length.flags
    whole = replace(length, amount=math.ceil(taken + length.amount))
    so_far = clock(taken) if length.unit == "time" else f"{round(taken, 2):,} {length.unit}"
    raise UzaleatError(
        f"{name} counts from the run's start, and this run has already taken {so_far}. For {asked} more, "
        f"give {' '.join(whole.flags)}; to go on as planned, leave {name} out"
    )


def apply_changes(run: Run, source: Source, data: TrainingData, options: TrainOptions, monitor: Monitor) -> bool:
    """Returns whether the run now goes another way than it would have."""
    recipe = run.recipe
    for name in ("lr", "weight_decay"):
        if (asked := getattr(options, name)) not in (None, before := getattr(run.recipe, name)):
            monitor.note(f"{flag(name)} changes from {before:g} to {asked:g}.")
            run.recipe = replace(run.recipe, **{name: asked})
    if (length := asked_length(options)) and length != recipe.length:
        _check_not_past(length, run)
        monitor.note(f"Its whole length changes from {' '.join(recipe.length.flags)} to {' '.join(length.flags)}.")
        run.recipe = replace(run.recipe, length=length)
    run.flags = with_typed_paths(run.flags, source, options)
    if options.keep_samples and KEEP_SAMPLES not in run.flags:
        run.flags.append(KEEP_SAMPLES)
    if data.holdout and data.holdout_fingerprint != run.holdout_fingerprint:
        (path,) = data.holdout.paths
        monitor.note(f"The held-out data changes to {path}, so validation losses do not compare with earlier ones.")
        run.flags, run.holdout_fingerprint = with_flag(run.flags, "--holdout", [path]), data.holdout_fingerprint
        run.best = None
        return True
    return run.recipe != recipe
