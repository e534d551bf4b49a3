"""Whether a stored run goes on, and what a new command may change in it."""

import math
import shlex
from contextlib import suppress
from pathlib import Path

from uzaleat.config import KEYS, UNSTORED, Length, TrainConfig, flags_of
from uzaleat.data import Source
from uzaleat.data.mixing import split_weight
from uzaleat.errors import UzaleatError
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import Header, read_runs
from uzaleat.modelfile.run import Run
from uzaleat.modelfile.siblings import fresh_paths
from uzaleat.monitor import Monitor
from uzaleat.objectives import objective_for
from uzaleat.options import TrainOptions, clock, flag
from uzaleat.packs import HOST
from uzaleat.training.commands import typed_command
from uzaleat.training.plan.datasets import TrainingData
from uzaleat.training.plan.defaults import of_command, warmup_steps

CHANGEABLE = "lr", "weight_decay", "schedule", "warmup", "clip", "eval_every", "patience"


def unfinished_config(options: TrainOptions) -> TrainConfig | None:
    """That of the run which may resume. A fault of the file is told later."""
    with suppress(UzaleatError, IndexError):
        run = read_runs(Checkpoint(options.start_path or options.model_path))[-1]
        return None if run.finished else run.config.without_unstored()
    return None


def unfinished_precision(options: TrainOptions) -> str | None:
    """That run keeps it, unless it moves between CPU and GPU."""
    config = unfinished_config(options)
    return config.precision if config and config.on_gpu == (options.gpu or options.device is not None) else None


def _or_template(options: TrainOptions) -> str:
    """Either changes the tokens, by which data is known."""
    return ", or under another chat template or variable" * bool(options.template or options.template_set)


def why_not_resume(header: Header, data: TrainingData, options: TrainOptions) -> str | None:
    if not (run := header.unfinished):
        return "has finished its training" if header.runs else "holds no run to resume"
    if options.objective and (one := run.config.objective) and not one.is_named(options.objective):
        return f"was being trained with --objective {one.name}"
    if options.objective and not one and options.objective.removeprefix(f"{HOST}:") not in ("next", "masked", "choice"):
        return "was being trained without --objective"
    if run.fingerprint != data.fingerprint:
        return f"was being trained on other data{_or_template(options)}"
    if options.freezing_flag and not (run.config.state_tuning if options.state_tuning else run.config.lora):
        return f"was being trained without {options.freezing_flag}"
    if run.config.lora and options.lora_dropout not in (None, dropout := run.config.lora_dropout or 0):
        return f"was being trained with --lora-dropout {dropout:g}"
    if options.replay not in (None, replay := run.config.replay or 0):
        return f"was being trained with --replay {replay:g}"
    if options.freeze and set(options.freeze) != set(frozen := run.config.freeze):
        return (
            f"was being trained {'with ' + shlex.join(flags_of({'freeze': frozen})) if frozen else 'without --freeze'}"
        )
    for name in ("batch", "seed", "shuffle_buffer", *["context"] * bool(run.config.context)):  # the data's order
        if getattr(options, name) not in (None, before := getattr(run.config, name)):
            return f"was being trained with {flag(name)} {before}"
    if options.optimizer and (one := run.config.optimizer) and not one.is_named(options.optimizer):
        return f"was being trained with --optimizer {one.name}"
    return None


def check_goes_on(header: Header, data: TrainingData, options: TrainOptions) -> None:
    """Refuses to build on weights that the user cannot have meant."""
    if not header.runs:
        return
    run, path = header.runs[-1], options.start_path
    is_other_data = not data.is_same_as(run.fingerprint)
    names_base = options.from_ is not None and Path(options.from_).resolve() != options.model_path.resolve()
    if is_other_data and (options.model is None or names_base) and path == options.model_path:
        stem = Path(split_weight(options.data[0])[0]).stem.strip("*?[].")
        fresh = next(fresh_paths(Path(f"{stem or 'new'}.uleat")))
        or_objective = ", or by another objective" * (run.config.records != data.train.grouped)
        raise UzaleatError(
            f"{path} exists, and learned from other data{_or_template(options)}{or_objective}. Choose one:\n"
            f"  a new model, of this data alone:\n    {typed_command(options, model=fresh)}\n"
            f"  more training of {path}, with its weights, size and tokenizer:\n"
            f"    {typed_command(options, model=path, from_=None)}"
        )
    if run.has_diverged(header.sizes.vocab, run.chosen.loss if run.chosen and run.finished else None):
        lr = options.lr if options.lr and options.lr < run.config.lr else None
        start = options.model_path.parent / run.config.continue_from if run.config.continue_from else None
        again = typed_command(options, model=next(fresh_paths(options.model_path)), continue_from=start, lr=lr)
        raise UzaleatError(
            f"the loss of {path} blew up at --lr {run.config.lr:g}, and such weights do not recover. Start again:\n"
            f"    {again}"
        )


def _check_not_past(length: Length, run: Run) -> None:
    """The run would end at once, and so lose its optimiser's state. To end it, give exactly the steps it has taken."""
    taken = {"time": run.seconds, "steps": run.step, "epochs": run.epochs}[length.unit]
    if length.amount > taken or (length.unit, length.amount) == ("steps", taken):
        return
    name, asked = flags_of(length.option)
    so_far = clock(taken) if length.unit == "time" else f"{round(taken, 2):,} {length.unit}"
    raise UzaleatError(
        f"{name} counts from the run's start, and this run has already taken {so_far}. For {asked} more, "
        f"give {Length(length.unit, math.ceil(taken + length.amount))}; to go on as planned, leave {name} out"
    )


def apply_changes(
    run: Run, config: TrainConfig, source: Source, data: TrainingData, options: TrainOptions, monitor: Monitor
) -> bool:
    """`config` is the run's, with this command's --set. Returns whether the run now goes another way than it would."""
    before, changes = run.config, []
    for name in CHANGEABLE:
        asked = getattr(options, name)
        asked = warmup_steps(asked) if asked and name == "warmup" and config.open_ended else asked
        if asked not in (None, earlier := getattr(config, name)):
            changes.append((flag(name), earlier, asked))
            config = config.changed("user", **{name: asked})
    for old, new in zip(before.components, config.components, strict=False):
        changes += [(f"{old.name}.{n}", x, new.settings[n]) for n, x in old.settings.items() if x != new.settings[n]]
    if (length := Length.asked_by(options)) and (length != config.length or config.open_ended):
        _check_not_past(length, run)
        changes.append(("Its whole length", "open-ended" if config.open_ended else config.length, length))
        run.max_steps = None if config.open_ended else run.max_steps
        config = config.changed("user", length=length).changed(open_ended=False)
        if run.max_steps:
            monitor.warning(f"its reference scored the records of {run.max_steps:,} steps, so it can take no more")
    for what, *values in changes:
        old_text, new_text = (f"{x:g}" if isinstance(x, float) else "none" if x is None else x for x in values)
        monitor.note(f"{what} changes from {old_text} to {new_text}.")

    if config.continue_from:
        config = config.changed(continue_from=str(options.model_path.parent / Path(config.continue_from).name))
    typed = {name: str(path) for name in config.paths() if (path := getattr(options, name))}
    own = {name: value for name, value in of_command(source, options).items() if name not in KEYS}  # same tokens
    run.config = config.changed(**own | typed).marked("user", *own.keys() & {*UNSTORED, "data", "memory"})
    if data.holdout and data.holdout_fingerprint != run.holdout_fingerprint:
        (path,) = data.holdout.paths
        if objective_for(config.records).uses_reference:
            raise UzaleatError(
                f"{path} is not what this run held out, and the weights that it must be compared with are gone; "
                "give the --holdout that it began with, or name a new --model"
            )
        monitor.note(f"The held-out data changes to {path}, so validation losses do not compare with earlier ones.")
        run.config, run.holdout_fingerprint = run.config.changed(holdout=path), data.holdout_fingerprint
        run.best, run.since_best = None, 0
        return True
    return bool(changes)
