"""Makes a model and its run ready: afresh, from an unfinished run, or from the weights of a finished one."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from uzaleat.checkpoint import Checkpoint
from uzaleat.data import Source
from uzaleat.engine import OptimizerSettings
from uzaleat.graph.plan import Backend
from uzaleat.monitor import Monitor
from uzaleat.options import DataOptions, Setting, TrainOptions, flag
from uzaleat.plugins import LiveModel, PluginSource, Sizes
from uzaleat.training import sizing
from uzaleat.training.compute import check_fits_memory, measure_flops
from uzaleat.training.datasets import TrainingData, load_training_data
from uzaleat.training.run import Recipe, Run
from uzaleat.training.stored import StoredModel, load_tensors

DEFAULT_SEED = 0
DEFAULT_SHUFFLE_BUFFER = 10_000
RATE_AT_64 = 0.003  # for a model that declares none; wider ones get less


@dataclass(frozen=True)
class Prepared:
    stored: StoredModel
    model: LiveModel
    data: TrainingData


def default_rate(model: LiveModel) -> float:
    return float(f"{model.defaults.get('lr', RATE_AT_64 * min(1, 64 / model.sizes.hidden) ** 0.5):.3g}")


def optimizer_settings(model: LiveModel) -> OptimizerSettings:
    declared = model.defaults
    return OptimizerSettings(**{name: declared[name] for name in vars(OptimizerSettings()) if name in declared})


class Setup:
    def __init__(self, source: Source, options: TrainOptions, backend: Backend, monitor: Monitor) -> None:
        self._source, self._options, self._backend, self._monitor = source, options, backend, monitor

    def prepare(self) -> Prepared:
        path = Path(self._options.model)
        prepared = self._from_file(Checkpoint(path)) if path.exists() and path.stat().st_size else self._afresh()
        run, engine = prepared.stored.runs[-1], prepared.model.engine
        recipe = run.recipe
        engine.optimizer_settings = OptimizerSettings(recipe.beta1, recipe.beta2, recipe.weight_decay, recipe.clip)
        engine.step, engine.micro_batch = run.step, recipe.micro_batch
        prepared.model.hooks.model_seed(seed=recipe.seed)
        prepared.stored.knows_turns |= prepared.data.train.dialogue_share > 0
        run.device = self._backend.name
        self._announce(prepared)
        return prepared

    def _afresh(self) -> Prepared:
        options = self._options
        model = LiveModel(PluginSource.chosen_by(options), self._monitor.note)
        model.configure(sizing.fixed_sizes(options, {}), options.settings)
        fixed = sizing.fixed_sizes(options, model.defaults)
        vocab = fixed.get("vocab") or sizing.choose_vocab(self._source.size())
        data = load_training_data(self._source, options, None, vocab, self._monitor)
        budget = self._budget(data, model)
        sizes = budget.choose_sizes({**fixed, "vocab": data.tokenizer.vocab_size})

        settings: dict[str, Setting] = dict(options.settings)
        if (most := model.defaults.get("most_dropout")) and "dropout" in model.settings:
            settings.setdefault("dropout", min(sizing.regularisation(budget, sizes)[0], most))
        model.start(sizes, settings, DEFAULT_SEED if options.seed is None else options.seed, self._backend)
        check_fits_memory(model.engine.parameters)
        model.engine.initialize()
        stored = StoredModel(model.source, sizes, model.settings, model.engine.parameters, data.tokenizer)
        self._add_run(stored, model, data, budget, vocab if options.tokenizer is None else options.vocab)
        return Prepared(stored, model, data)

    def _from_file(self, file: Checkpoint) -> Prepared:
        options, stored = self._options, StoredModel.read(file)
        stored.check_agrees(options, file)
        data = load_training_data(self._source, options, stored.tokenizer, stored.sizes.vocab, self._monitor)
        check_fits_memory(stored.parameters)
        model = stored.start(file, self._backend, self._monitor.note)
        if reason := self._why_not_resume(stored.runs[-1], data):
            self._monitor.note(f"{file.path} {reason}, so a new run goes on from its weights.")
            self._add_run(stored, model, data, self._budget(data, model), None)
        else:
            load_tensors(file, model.engine.optimizer_state())
            self._monitor.note(f"Resuming {file.path} after step {stored.runs[-1].step:,}.")
            self._apply_changes(stored.runs[-1])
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

    def _budget(self, data: TrainingData, model: LiveModel) -> sizing.Budget:
        length = sizing.asked_length(self._options)
        flops = measure_flops(self._backend) if length is None or length.unit == "time" else 0.0
        return sizing.Budget(data.train, length, self._options.batch or model.defaults.get("batch"), flops)

    def _add_run(
        self, stored: StoredModel, model: LiveModel, data: TrainingData, budget: sizing.Budget, vocab: int | None
    ) -> None:
        options, sizes, declared = self._options, stored.sizes, optimizer_settings(model)
        batch = budget.batch_for(sizes)
        weight_decay = model.defaults.get("weight_decay", sizing.regularisation(budget, sizes)[1])
        recipe = Recipe(
            length=budget.length_for(sizes),
            batch=batch,
            lr=options.lr or default_rate(model),
            weight_decay=weight_decay if options.weight_decay is None else options.weight_decay,
            seed=DEFAULT_SEED if options.seed is None else options.seed,
            shuffle_buffer=options.shuffle_buffer or DEFAULT_SHUFFLE_BUFFER,
            beta1=declared.beta1,
            beta2=declared.beta2,
            clip=declared.clip,
            warmup=model.defaults.get("warmup", 0),
            micro_batch=min(model.engine.micro_batch, batch * sizes.context),
        )
        stored.runs.append(Run(recipe, self._data_flags() + _model_flags(stored, vocab), data.fingerprint))

    def _data_flags(self) -> list[str]:
        flags = [part for path in self._source.paths for part in ("--data", path)]
        for name in (*vars(DataOptions()), "holdout", "tokenizer", "shuffle_buffer"):
            if value := getattr(self._options, name):
                flags += [flag(name)] if value is True else [flag(name), str(value)]
        return flags

    def _announce(self, prepared: Prepared) -> None:
        monitor, stored, data = self._monitor, prepared.stored, prepared.data
        held = (
            f"{data.held_out.tokens:,} held out" if data.held_out else "too few to hold any out, so validation is off"
        )
        monitor.note(f"Data: {data.train.tokens:,} tokens, {held}.")
        monitor.note(f"Model: {stored.source.name}, {stored.parameters:,} parameters, on {self._backend.name}.")
        monitor.note(f"Choices: {shlex.join(stored.runs[-1].choices)}")
        if cut := data.train.cut_dialogues(stored.sizes.context):
            monitor.note(f"{cut:,} of {len(data.train):,} records are longer than the context, and are read in parts.")
        if data.train.tokens < sizing.LANGUAGE_TOKENS and not stored.step:
            monitor.warning(
                "this is too little data to learn a language from: the model will copy its look, and may recite it"
            )


def _model_flags(stored: StoredModel, vocab: int | None) -> list[str]:
    """`vocab` is what the tokenizer was asked for, which small data may not have filled."""
    sizes = vars(stored.sizes) | {"vocab": max(vocab or 0, stored.sizes.vocab)}
    usual = {name: size for name, size in vars(Sizes()).items() if name not in ("hidden", "layers", "vocab", "context")}
    flags = [part for name, size in sizes.items() if usual.get(name) != size for part in (flag(name), str(size))]
    settings = [part for name, value in stored.settings.items() for part in ("--set", f"{name}={value}")]
    return [*stored.source.flags, *flags, *settings]
