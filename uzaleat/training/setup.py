"""Makes a model and its run ready: afresh, from an unfinished run, or from the weights of a finished one."""

from contextlib import ExitStack
from dataclasses import dataclass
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
from uzaleat.training.machine import check_fits_memory
from uzaleat.training.placement import place
from uzaleat.training.repeating import data_flags, model_flags
from uzaleat.training.resuming import apply_changes, why_not_resume
from uzaleat.training.run import Run
from uzaleat.training.stored import StoredModel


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
        model = prepared.model
        place(prepared.stored.runs[-1], model, self._options, self._monitor)
        prepared.stored.knows_turns |= prepared.data.train.dialogue_share > 0
        return prepared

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
        vocab = fixed.get("vocab") or sizing.vocab_for(self._source)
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
        if reason := why_not_resume(stored.runs, data, options):
            self._monitor.note(f"{file.path} {reason}, so a new run goes on from its weights.")
            if stored.runs and stored.runs[-1].fingerprint != data.fingerprint:
                self._monitor.warning(
                    f"{file.path} learned from other data. It keeps that tokenizer and size, and will be replaced; "
                    "for a model of this data alone, name a new --model"
                )
            self._add_run(stored, model, data, recipes.budget_for(model, data.train, options), None)
        else:
            if model.engine:
                load_tensors(file, model.engine.optimizer_state())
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
        keep_original(path, self._monitor)
        self._add_run(stored, model, data, recipes.budget_for(model, data.train, self._options), None)
        return Prepared(stored, model, data)

    def _add_run(
        self, stored: StoredModel, model: LiveModel, data: TrainingData, budget: sizing.Budget, vocab: int | None
    ) -> None:
        recipe = recipes.choose_recipe(model, budget, self._options)
        flags = data_flags(self._source, self._options) + model_flags(stored, vocab)
        stored.runs.append(Run(recipe, flags, data.fingerprint, data.holdout_fingerprint))
