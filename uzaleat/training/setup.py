"""Makes a model and its run ready: afresh, from an unfinished run, or from the weights of a finished one."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from uzaleat.checkpoint import Checkpoint, load_tensors
from uzaleat.data import Source, Tokenizer
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import Backend
from uzaleat.monitor import Monitor
from uzaleat.options import Setting, TrainOptions
from uzaleat.plugins.live import LiveModel
from uzaleat.plugins.source import PluginSource
from uzaleat.training import recipes, sizing
from uzaleat.training.agreement import check_agrees
from uzaleat.training.datasets import TrainingData, load_training_data
from uzaleat.training.foreign import is_foreign, keep_original, open_foreign
from uzaleat.training.machine import peak_megabytes
from uzaleat.training.memory import MemoryBudget, Need
from uzaleat.training.optimizer_state import load_optimizer_state
from uzaleat.training.placement import check_driver, place
from uzaleat.training.repeating import data_flags, model_flags
from uzaleat.training.resuming import apply_changes, why_not_resume
from uzaleat.training.run import Recipe, Run
from uzaleat.training.stored import StoredModel


@dataclass(frozen=True)
class Prepared:
    stored: StoredModel
    model: LiveModel
    data: TrainingData
    need: Need | None = None  # of memory, where the host can plan it
    peak_mb: float = 0.0  # before the model took any


class Setup:
    """What must be undone when the run ends goes on `stack`. Without `writes`, it makes no file but the token cache."""

    def __init__(
        self,
        source: Source,
        options: TrainOptions,
        backend: Backend,
        monitor: Monitor,
        stack: ExitStack,
        writes: bool = True,
    ) -> None:
        self._source, self._options, self._backend, self._monitor = source, options, backend, monitor
        self._stack, self._writes = stack, writes
        self._memory = MemoryBudget(options, backend)
        self._file: Checkpoint | None = None  # that holds the weights
        self._resumed: Recipe | None = None  # as that file has it
        self.data_seconds = 0.0

    def plan(self) -> Prepared:
        """Makes every choice. An engine has taken no memory yet."""
        options, path = self._options, Path(self._options.model)
        if not path.exists() or not path.stat().st_size:
            prepared = self._afresh()
        else:
            prepared = self._from_foreign(path) if is_foreign(path, options) else self._from_file(Checkpoint(path))
        place(prepared.stored.runs[-1], prepared.model, options, self._monitor)
        return replace(prepared, need=self._fit(prepared.model, prepared.stored.runs[-1]), peak_mb=peak_megabytes())

    def prepare(self) -> Prepared:
        prepared = self.plan()
        model = prepared.model
        check_driver(model, self._options)
        if engine := model.engine:
            if self._file:
                load_tensors(self._file, engine.weights())
            else:
                engine.initialize()
            if self._file and self._resumed:
                load_optimizer_state(self._file, engine, self._resumed.optimizer_bits)
            _ = engine.optimizer  # the plans are built now, so that the first step's time is its own
        prepared.stored.knows_turns |= prepared.data.train.dialogue_share > 0
        return prepared

    def _fit(self, model: LiveModel, run: Run) -> Need | None:
        options, before = self._options, model.engine and model.engine.economy
        samples, trained, resumes = options.sample_every != 0, bool(self._file), bool(self._resumed)
        need = self._memory.fit(model, run.recipe.batch, self._monitor, samples, trained, resumes)
        memory = options.memory or run.recipe.memory
        if model.engine and model.engine.economy != before:
            run.recipe = replace(run.recipe, **vars(model.engine.economy))
            memory = options.memory or f"{self._memory.total >> 20}M"
        run.recipe = replace(run.recipe, memory=memory)
        return need

    def _budget(self, model: LiveModel, data: TrainingData) -> sizing.Budget:
        return recipes.budget_for(model, data.train, self._options, self._memory.room)

    def _load_data(self, model: LiveModel, tokenizer: Tokenizer | None, vocab: int) -> TrainingData:
        """Nothing is held out from a plugin that could do nothing with it."""
        validates = model.is_forward_pass or bool(model.hooks.own & {"model_score", "model_load_holdout"})
        if self._options.weight_decay and not model.is_forward_pass:
            raise UzaleatError(f"--weight-decay is for the host's optimiser, and {model.source.name} has its own")
        began = time.monotonic()
        data = load_training_data(
            self._source,
            self._options,
            tokenizer,
            vocab,
            validates,
            self._monitor,
            memory=self._memory.spare,
            writes=self._writes,
        )
        self.data_seconds += time.monotonic() - began
        return data

    def _afresh(self) -> Prepared:
        options = self._options
        source = PluginSource.chosen_by(options)
        model = self._stack.enter_context(LiveModel(source, self._backend, self._monitor.note, options.threads))
        model.configure(sizing.fixed_sizes(options, {}), options.settings)
        fixed = sizing.fixed_sizes(options, recipes.defaults_of(model))
        vocab = fixed.get("vocab") or sizing.vocab_for(self._source)
        data = self._load_data(model, None, vocab)
        budget = self._budget(model, data)
        sizes = budget.choose_sizes({**fixed, "vocab": data.tokenizer.vocab_size})

        settings: dict[str, Setting] = dict(options.settings)
        if (most := model.defaults.get("most_dropout")) and "dropout" in model.settings:
            settings.setdefault("dropout", min(sizing.regularisation(budget, sizes)[0], most))
        model.start(sizes, settings, recipes.seed_of(options))
        stored = StoredModel(source, sizes, model.settings, model.parameters, data.tokenizer)
        self._add_run(stored, model, data, budget, vocab if options.tokenizer is None else options.vocab)
        return Prepared(stored, model, data)

    def _from_file(self, file: Checkpoint) -> Prepared:
        options, stored = self._options, StoredModel.read(file)
        check_agrees(stored, options, file.path)
        model = self._stack.enter_context(stored.start(file, options, self._backend, self._monitor, weights=False))
        self._file = file
        data = self._load_data(model, stored.tokenizer, stored.sizes.vocab)
        if reason := why_not_resume(stored.runs, data, options):
            self._monitor.note(f"{file.path} {reason}, so a new run goes on from its weights.")
            if stored.runs and stored.runs[-1].fingerprint != data.fingerprint:
                self._monitor.warning(
                    f"{file.path} learned from other data. It keeps that tokenizer and size, and will be replaced; "
                    "for a model of this data alone, name a new --model"
                )
            self._add_run(stored, model, data, self._budget(model, data), None)
        else:
            self._resumed = stored.runs[-1].recipe
            self._monitor.note(f"Resuming {file.path} after step {stored.runs[-1].step:,}.")
            apply_changes(stored.runs[-1], data, options, self._monitor)
        return Prepared(stored, model, data)

    def _from_foreign(self, path: Path) -> Prepared:
        if any(file.path.samefile(path) for file in self._source.find()[0] if file.named):
            raise UzaleatError(f"{path} is both --data and --model; name another --model")
        stored, model = open_foreign(path, self._options, self._backend, self._monitor)
        self._stack.enter_context(model)
        data = self._load_data(model, stored.tokenizer, stored.sizes.vocab)
        self._monitor.note(f"{path} stays in that format; a new run goes on from its weights.")
        if self._writes:
            keep_original(path, self._monitor)
        self._add_run(stored, model, data, self._budget(model, data), None)
        return Prepared(stored, model, data)

    def _add_run(
        self, stored: StoredModel, model: LiveModel, data: TrainingData, budget: sizing.Budget, vocab: int | None
    ) -> None:
        recipe = recipes.choose_recipe(model, budget, self._options)
        flags = data_flags(self._source, self._options) + model_flags(stored, vocab)
        stored.runs.append(Run(recipe, flags, data.fingerprint, data.holdout_fingerprint))
