"""Makes a model and its run ready: afresh, from an unfinished run, or from the weights of a finished one."""

import shlex
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from uzaleat.backends.cpu import CpuBackend
from uzaleat.checkpoint import Checkpoint
from uzaleat.data import Source, Tokenizer
from uzaleat.engine import Engine, OptimizerSettings
from uzaleat.engine.self_test import check_against
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import Backend
from uzaleat.monitor import Monitor
from uzaleat.options import DataOptions, Setting, TrainOptions, flag
from uzaleat.plugins.extensions import missing_extensions
from uzaleat.plugins.live import LiveModel
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.training import recipes, sizing
from uzaleat.training.agreement import check_agrees
from uzaleat.training.compute import is_gpu
from uzaleat.training.datasets import TrainingData, held_out_file, load_training_data
from uzaleat.training.foreign import is_foreign, keep_original, open_foreign
from uzaleat.training.machine import check_fits_memory
from uzaleat.training.run import Run
from uzaleat.training.stored import StoredModel, load_tensors


@dataclass(frozen=True)
class Prepared:
    stored: StoredModel
    model: LiveModel
    data: TrainingData


class Setup:
    """What must be undone when the run ends goes on `stack`."""

    def __init__(
        self, source: Source, options: TrainOptions, backend: Backend, monitor: Monitor, stack: ExitStack
    ) -> None:
        self._source, self._options, self._backend, self._monitor = source, options, backend, monitor
        self._stack = stack

    def prepare(self) -> Prepared:
        path = Path(self._options.model)
        if not path.exists() or not path.stat().st_size:
            prepared = self._afresh()
        else:
            prepared = (
                self._from_foreign(path) if is_foreign(path, self._options) else self._from_file(Checkpoint(path))
            )
        model, run = prepared.model, prepared.stored.runs[-1]
        if model.engine:
            self._ready(model.engine, run)
        if "model_load_holdout" in model.hooks and prepared.data.held_out:
            held_out = self._stack.enter_context(held_out_file(prepared.data))
            model.hooks.call("model_load_holdout", path=str(held_out))
        prepared.stored.knows_turns |= prepared.data.train.dialogue_share > 0
        run.device, run.compute = self._backend.name, self._compute_flags()
        self._announce(prepared)
        return prepared

    def _ready(self, engine: Engine, run: Run) -> None:
        if run.step and run.device != self._backend.name:
            if run.recipe.precision != self._backend.precision or bool(run.compute) != is_gpu(self._backend):
                micro_batch = min(engine.micro_batch, run.recipe.batch * engine.context)
                run.recipe = replace(run.recipe, micro_batch=micro_batch, precision=self._backend.precision)
            self._monitor.note(f"It moves from {run.device} to {self._backend.name}.")
        recipe = run.recipe
        engine.optimizer_settings = OptimizerSettings(recipe.beta1, recipe.beta2, recipe.weight_decay, recipe.clip)
        engine.seed, engine.step, engine.loss_scale = recipe.seed, run.updates, run.loss_scale or engine.loss_scale
        engine.micro_batch = min(recipe.micro_batch, engine.micro_batch)
        if is_gpu(self._backend):
            check_against(engine, CpuBackend(self._options.threads))
        _ = engine.optimizer  # the plans are built now, so that the first step's time is its own

    def _compute_flags(self) -> list[str]:
        if not is_gpu(self._backend):
            return []
        device = ["--gpu"] if self._options.device is None else ["--device", str(self._options.device)]
        return [*device, "--precision", self._backend.precision]

    def _load_data(self, model: LiveModel, tokenizer: Tokenizer | None, vocab: int) -> TrainingData:
        """Nothing is held out from a plugin that could do nothing with it."""
        validates = model.is_forward_pass or bool(model.hooks.own & {"model_score", "model_load_holdout"})
        if self._options.weight_decay and not model.is_forward_pass:
            raise UzaleatError(f"--weight-decay is for the host's optimiser, and {model.source.name} has its own")
        return load_training_data(self._source, self._options, tokenizer, vocab, validates, self._monitor)

    def _afresh(self) -> Prepared:
        options = self._options
        source = PluginSource.chosen_by(options)
        model = self._stack.enter_context(LiveModel(source, self._backend, self._monitor.note, options.threads))
        model.configure(sizing.fixed_sizes(options, {}), options.settings)
        fixed = sizing.fixed_sizes(options, recipes.defaults_of(model))
        vocab = fixed.get("vocab") or sizing.choose_vocab(self._source.size())
        data = self._load_data(model, None, vocab)
        budget = recipes.budget_for(model, data.train, options)
        sizes = budget.choose_sizes({**fixed, "vocab": data.tokenizer.vocab_size})

        settings: dict[str, Setting] = dict(options.settings)
        if (most := model.defaults.get("most_dropout")) and "dropout" in model.settings:
            settings.setdefault("dropout", min(sizing.regularisation(budget, sizes)[0], most))
        model.start(sizes, settings, recipes.seed_of(options))
        if model.engine:
            check_fits_memory(model.engine.parameters, self._backend)
            model.engine.initialize()
        stored = StoredModel(source, sizes, model.settings, model.parameters, data.tokenizer)
        self._add_run(stored, model, data, budget, vocab if options.tokenizer is None else options.vocab)
        return Prepared(stored, model, data)

    def _from_file(self, file: Checkpoint) -> Prepared:
        options, stored = self._options, StoredModel.read(file)
        check_agrees(stored, options, file.path)
        check_fits_memory(stored.parameters or 0, self._backend)
        model = self._stack.enter_context(stored.start(file, options, self._backend, self._monitor))
        data = self._load_data(model, stored.tokenizer, stored.sizes.vocab)
        if reason := self._why_not_resume(stored.runs[-1], data):
            self._monitor.note(f"{file.path} {reason}, so a new run goes on from its weights.")
            self._add_run(stored, model, data, recipes.budget_for(model, data.train, options), None)
        else:
            if model.engine:
                load_tensors(file, model.engine.optimizer_state())
            self._monitor.note(f"Resuming {file.path} after step {stored.runs[-1].step:,}.")
            self._apply_changes(stored.runs[-1])
        return Prepared(stored, model, data)

    def _from_foreign(self, path: Path) -> Prepared:
        stored, model = open_foreign(path, self._options, self._backend, self._monitor)
        self._stack.enter_context(model)
        data = self._load_data(model, stored.tokenizer, stored.sizes.vocab)
        self._monitor.note(f"{path} is in its plugin's own format, and stays so; a new run goes on from its weights.")
        keep_original(path, self._monitor)
        self._add_run(stored, model, data, recipes.budget_for(model, data.train, self._options), None)
        return Prepared(stored, model, data)

    def _why_not_resume(self, run: Run, data: TrainingData) -> str | None:
        if run.finished:
            return "has finished its training"
        if run.fingerprint != data.fingerprint:
            return "was being trained on other data"
        for name in ("batch", "seed", "shuffle_buffer"):  # these decide the order of the data
            if getattr(self._options, name) not in (None, before := getattr(run.recipe, name)):
                return f"was being trained with {flag(name)} {before}"
        return None

    def _apply_changes(self, run: Run) -> None:
        for name in ("lr", "weight_decay"):
            if (asked := getattr(self._options, name)) not in (None, before := getattr(run.recipe, name)):
                self._monitor.note(f"{flag(name)} changes from {before:g} to {asked:g}.")
                run.recipe = replace(run.recipe, **{name: asked})
        if (length := sizing.asked_length(self._options)) and length != run.recipe.length:
            self._monitor.note(
                f"Its whole length changes from {' '.join(run.recipe.length.flags)} to {' '.join(length.flags)}."
            )
            run.recipe = replace(run.recipe, length=length)

    def _add_run(
        self, stored: StoredModel, model: LiveModel, data: TrainingData, budget: sizing.Budget, vocab: int | None
    ) -> None:
        flags = self._data_flags() + _model_flags(stored, vocab)
        stored.runs.append(Run(recipes.choose_recipe(model, budget, self._options), flags, data.fingerprint))

    def _data_flags(self) -> list[str]:
        flags = [part for path in self._source.paths for part in ("--data", path)]
        for name in (*vars(DataOptions()), "holdout", "tokenizer", "shuffle_buffer"):
            if value := getattr(self._source, name, None) or getattr(self._options, name):
                flags += [flag(name)] if value is True else [flag(name), str(value)]
        return flags

    def _announce(self, prepared: Prepared) -> None:
        monitor, stored, data = self._monitor, prepared.stored, prepared.data
        held = f"{data.held_out.tokens:,} held out" if data.held_out else "none held out, so validation is off"
        monitor.note(f"Data: {data.train.tokens:,} tokens, {held}.")
        size = f", {stored.parameters:,} parameters, on {self._backend.name}" if stored.parameters else ""
        monitor.note(f"Model: {stored.source.name}{size}.")
        monitor.note(f"Choices: {shlex.join(stored.runs[-1].choices)}")
        for hook, cost in missing_extensions(prepared.model.hooks, in_training=True).items():
            monitor.note(f"It has no {hook}, so {cost}.")
        if cut := data.train.cut_dialogues(stored.sizes.context):
            monitor.note(f"{cut:,} of {len(data.train):,} records are longer than the context, and are read in parts.")
        if data.train.tokens < sizing.LANGUAGE_TOKENS and not stored.step and not stored.tokenizer.bare:
            monitor.warning(
                "this is too little data to learn a language from: the model will copy its look, and may recite it"
            )


def unfinished_precision(path: Path) -> str | None:
    """That of the run which the file would resume. What is wrong with the file is told later."""
    with suppress(UzaleatError, LookupError, TypeError):
        run = Checkpoint(path).facts["runs"][-1]
        return None if run["finished"] or not run["compute"] else str(run["recipe"]["precision"])
    return None


def _model_flags(stored: StoredModel, vocab: int | None) -> list[str]:
    """`vocab` is what the tokenizer was asked for, which small data may not have filled."""
    sizes = vars(stored.sizes) | {"vocab": max(vocab or 0, stored.sizes.vocab)}
    usual = {name: size for name, size in vars(Sizes()).items() if name not in ("hidden", "layers", "vocab", "context")}
    flags = [part for name, size in sizes.items() if usual.get(name) != size for part in (flag(name), str(size))]
    settings = [part for name, value in stored.settings.items() for part in ("--set", f"{name}={value}")]
    return [*stored.source.flags, *flags, *settings]
