"""Makes a model and its run ready: afresh, from an unfinished run, or from trained weights."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from uzaleat.compute import is_gpu
from uzaleat.data import Source
from uzaleat.engine import Additions, Engine, MemoryConfig, OptimizerSettings
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.plan import Backend
from uzaleat.importing import open_base
from uzaleat.legacy.model_file import is_foreign, open_foreign
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import StoredModel
from uzaleat.modelfile.run import Recipe, Run
from uzaleat.modelfile.siblings import last_path
from uzaleat.modelfile.weights import Read, fill, load_optimizer_state
from uzaleat.monitor import Monitor
from uzaleat.options import ComputeOptions, Setting, TrainOptions
from uzaleat.plugins.runtime import LiveModel
from uzaleat.plugins.sizes import fixed_sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.system.memory import peak_megabytes
from uzaleat.training.cluster.group import ProcessGroup
from uzaleat.training.plan import defaults, sizing, tuning
from uzaleat.training.plan.agreement import check_agrees
from uzaleat.training.plan.datasets import TrainingData, load_training_data, show_data
from uzaleat.training.plan.memory import MemoryBudget, Need
from uzaleat.training.plan.resuming import apply_changes, check_goes_on, why_not_resume
from uzaleat.training.plan.unused_flags import check_flags
from uzaleat.training.repeating import compute_flags, data_flags, model_flags, names_a_gpu, tuning_flags, with_flag


@dataclass(frozen=True)
class Prepared:
    stored: StoredModel
    model: LiveModel
    data: TrainingData
    need: Need | None = None  # of memory, where the host can plan it
    peak_mb: float = 0.0  # before the model took any
    file: Checkpoint | None = None  # that holds the run, if it is resumed
    keeps_earlier: bool = True  # whether what --model holds is kept under another name, or is only a checkpoint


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
        group: ProcessGroup | None = None,
    ) -> None:
        self._source, self._options, self._backend, self._monitor = source, options, backend, monitor
        self._stack, self._writes, self._group = stack, writes, group or ProcessGroup()
        self._memory = MemoryBudget(options, backend)
        self._load_weights: Callable[[Engine], None] = Engine.initialize
        self._file: Checkpoint | None = None  # that the run goes on from
        self._resumed: Recipe | None = None  # as that file has it
        self._has_shown_data = False
        self.data_seconds = 0.0

    def plan(self) -> Prepared:
        """Makes every choice. An engine has taken no memory yet."""
        options, path = self._options, self._options.start_path
        for start in filter(None, (options.from_, options.continue_from)):
            if Path(start).resolve() == last_path(options.model_path).resolve():
                raise UzaleatError(f"this run would keep its own last weights in {start}; name another --model")
        loads_tokenizer = options.tokenizer is not None and Path(options.tokenizer).exists()
        if path is None:
            prepared = self._afresh() if options.from_ is None else self._from_base(Path(options.from_))
        else:
            prepared = self._from_foreign(path) if is_foreign(path, options) else self._from_file(Checkpoint(path))
        check_flags(prepared.stored, prepared.model, self._source, options, loads_tokenizer, self._monitor)
        if engine := prepared.model.engine:
            engine.choosing = bool(prepared.data.train.choices)
        place(prepared.stored.runs[-1], prepared.model, options, self._group, self._monitor)
        return replace(prepared, need=self._fit(prepared.model, prepared.stored.runs[-1]), peak_mb=peak_megabytes())

    def prepare(self) -> Prepared:
        prepared = self.plan()
        model = prepared.model
        if engine := model.engine:
            self._load_weights(engine)
            if self._file and self._resumed:
                load_optimizer_state(self._file, engine, self._resumed.optimizer_bits)
            _ = engine.optimizer  # the plans are built now, so that the first step's time is its own
        prepared.stored.knows_turns |= prepared.data.train.dialogue_share > 0
        return prepared

    def _fit(self, model: LiveModel, run: Run) -> Need | None:
        path, options, before = self._options.model_path, self._options, model.engine and model.engine.memory_config
        samples, trained, resumes = options.sample_every != 0, bool(self._file), bool(self._resumed)
        rows = -(-run.recipe.batch // run.ranks)
        need = self._memory.fit(model, rows, self._monitor, samples, trained, resumes)
        if before and model.engine and model.engine.frozen_bits < before.frozen_bits and self._is_only_copy:
            raise UzaleatError(
                f"to fit the memory, the weights in {path} would be rounded for good; "
                f"keep them with --from {path} and a new --model"
            )
        memory = options.memory or run.recipe.memory
        if model.engine and model.engine.memory_config != before:
            run.recipe = replace(run.recipe, **vars(model.engine.memory_config))
            memory = options.memory or f"{self._memory.total >> 20}M"
        run.recipe = replace(run.recipe, memory=memory)
        return need

    @property
    def _is_only_copy(self) -> bool:
        """Of the weights that the run starts from."""
        base, path = self._options.from_, self._options.model_path
        return bool(self._file and self._file.path == path) and (base is None or Path(base) == path)

    def _budget(self, model: LiveModel, data: TrainingData) -> sizing.Budget:
        return defaults.budget_for(model, data.train, self._options, self._memory.room, self._group)

    def _load_data(self, model: LiveModel, stored: StoredModel | None, vocab: int | None = None) -> TrainingData:
        """Nothing is held out from a plugin that could do nothing with it."""
        validates = model.is_forward_pass or bool(model.hooks.own & {"model_score", "model_load_holdout"})
        self._group.check(model)
        run = stored.runs[-1] if stored and stored.runs and self._file else None
        began_with_usual = run and not run.finished and run.holdout_fingerprint and "--holdout" not in run.flags
        began = time.monotonic()
        data = load_training_data(
            self._source,
            self._options,
            stored.tokenizer if stored else None,
            vocab,
            validates,
            self._monitor,
            memory=self._memory.spare,
            writes=self._writes,
            masked=bool(model.masked),
            pretrained=bool(stored and (stored.origin or self._options.lora)),
            takes_usual_holdout=not (model.is_forward_pass or model.takes_batches) or bool(began_with_usual),
            is_shown=self._has_shown_data,
        )
        self.data_seconds += time.monotonic() - began
        return data

    def _afresh(self) -> Prepared:
        options = self._options
        if options.lora:
            raise OptionError("--lora adapts trained weights; name them with --from")
        source = PluginSource.chosen_by(options)
        model = self._stack.enter_context(LiveModel(source, self._backend, self._monitor.note, options.threads))
        model.configure(fixed_sizes(options, {}), options.settings)
        fixed = fixed_sizes(options, defaults.defaults_of(model))
        vocab = fixed.get("vocab") or sizing.vocab_for(self._source, self._memory.spare)
        data = self._load_data(model, None, vocab)
        budget = self._budget(model, data)
        sizes = budget.choose_sizes({**fixed, "vocab": data.tokenizer.vocab_size})

        settings: dict[str, Setting] = dict(options.settings)
        if (most := model.defaults.get("most_dropout")) and "dropout" in model.settings:
            settings.setdefault("dropout", min(sizing.dropout_for(budget, sizes), most))
        chooses = bool(data.train.choices)
        model.start(sizes, settings, defaults.seed_of(options), Additions(scorer=chooses))
        stored = StoredModel(source, sizes, model.settings, model.parameters, data.tokenizer, has_scorer=chooses)
        self._add_run(stored, model, data, budget, vocab if options.tokenizer is None else options.vocab)
        return Prepared(stored, model, data)

    def _from_base(self, name: Path) -> Prepared:
        began, self._has_shown_data = time.monotonic(), True
        show_data(self._source, self._options, self._memory.spare, self._monitor)
        self.data_seconds += time.monotonic() - began
        options, base = self._options, open_base(self._options.from_ or name, self._monitor)
        stored, settings = base.stored, dict(options.settings)
        if "dropout" in settings:  # the one setting that leaves the weights their meaning
            stored.settings = stored.settings | {"dropout": settings.pop("dropout")}
        check_agrees(stored, replace(options, settings=settings), name)
        model = self._stack.enter_context(stored.begin(options, self._backend, self._monitor, name))
        model.require_engine("--from")
        self._load_weights = lambda engine: fill(engine, base.read)
        data = self._load_data(model, stored)
        return self._new_run(stored, model, data, base.read)

    def _new_run(self, before: StoredModel, model: LiveModel, data: TrainingData, read: Read) -> Prepared:
        """From trained weights, which `read` gives. `model` runs them as they were."""
        options, stored = self._options, tuning.extended(before, model, read, data, self._options, self._monitor)
        if stored != before:
            model.require_engine("--lora" if options.lora else "this data")
            model.close()
            model = self._stack.enter_context(stored.begin(options, self._backend, self._monitor, options.model_path))
            self._load_weights = lambda engine: fill(engine, read)
        stored.parameters, stored.settings = model.parameters, model.settings
        model.seed(defaults.seed_of(options))
        if stored.origin:
            model.use_context(options.context or tuning.context_for(data.train, stored.sizes.context))
        if stored.quantized and not stored.adapter:
            self._monitor.note("All its weights learn, so they go back to fp32; --lora would leave them as they are.")
        self._add_run(stored, model, data, self._budget(model, data), None)
        return Prepared(stored, model, data)

    def _from_file(self, file: Checkpoint) -> Prepared:
        options, stored = self._options, StoredModel.read(file)
        check_agrees(stored, options, file.path)
        if file.path != options.model_path:
            stored = stored.forked()
        model = self._start(stored, file)
        data = self._load_data(model, stored)
        check_goes_on(stored, self._source, data, options)
        if data.old_split and not why_not_resume(stored, data.old_split, options):
            if not data.holdout and (data.unlearned_tokens or data.unscored_tokens or not data.held_out):
                self._monitor.warning("this run began with copies of its held-out data, so its validation is too good")
            data = data.old_split
        if reason := why_not_resume(stored, data, options):
            self._monitor.note(f"{file.path} {reason}, so a new run goes on from its weights.")
            if stored.runs and not stored.origin and not data.is_same_as(stored.runs[-1].fingerprint):
                self._monitor.warning(
                    f"{file.path} learned from other data, and keeps that tokenizer and size; "
                    "for a model of this data alone, name a new --model"
                )
            stored, best = stored.chosen(file, self._monitor)
            if best is not file:
                model.close()
                model = self._start(stored, best)
            return self._new_run(stored, model, data, stored.weights_in(best).read)
        self._resumed = stored.runs[-1].recipe
        self._monitor.note(f"Resuming {file.path} after step {stored.runs[-1].step:,}.")
        has_changed = apply_changes(stored.runs[-1], self._source, data, options, self._monitor)
        if file.path != options.model_path:
            stored.runs[-1].flags = with_flag(stored.runs[-1].flags, "--continue-from", [str(file.path)])
        model.use_context(self._resumed.context or model.context)
        return Prepared(stored, model, data, file=file, keeps_earlier=has_changed or not file.is_current)

    def _start(self, stored: StoredModel, file: Checkpoint) -> LiveModel:
        self._file, self._load_weights = file, stored.weights_in(file).load
        return self._stack.enter_context(stored.start(file, self._options, self._backend, self._monitor, weights=False))

    def _from_foreign(self, path: Path) -> Prepared:
        if any(file.path.samefile(path) for file in self._source.find()[0] if file.named):
            raise UzaleatError(f"{path} is both --data and --model; name another --model")
        if self._options.continue_from is not None and path == self._options.model_path:
            raise UzaleatError(f"{path} exists already; leave out --continue-from, or name a new --model")
        stored, model = open_foreign(path, self._options, self._backend, self._monitor)
        self._stack.enter_context(model).seed(defaults.seed_of(self._options))
        if self._options.lora or self._options.from_:
            model.require_engine("fine-tuning")
        data = self._load_data(model, stored)
        self._monitor.note(f"{path} stays in that format; a new run goes on from its weights.")
        self._add_run(stored, model, data, self._budget(model, data), None)
        return Prepared(stored, model, data)

    def _add_run(
        self, stored: StoredModel, model: LiveModel, data: TrainingData, budget: sizing.Budget, vocab: int | None
    ) -> None:
        options, flags = self._options, data_flags(self._source, self._options)
        if stored.origin:
            recipe = defaults.tuning_recipe(model, budget, options, stored)
            flags += tuning_flags(stored, options, model.context)
        else:
            recipe = defaults.choose_recipe(model, budget, options)
            flags += model_flags(stored, vocab)
        stored.runs.append(Run(recipe, flags, data.fingerprint, data.holdout_fingerprint))


def place(run: Run, model: LiveModel, options: ComputeOptions, group: ProcessGroup, monitor: Monitor) -> None:
    backend, engine = model.backend, model.engine
    if run.step and run.device != backend.name:
        monitor.note(f"It moves from {run.device} to {backend.name}.")
        if engine and (run.recipe.precision != backend.precision or names_a_gpu(run.compute) != is_gpu(backend)):
            micro_batch = min(engine.micro_batch, run.recipe.batch * engine.context)
            run.recipe = replace(run.recipe, micro_batch=micro_batch)
        run.recipe = replace(run.recipe, precision=backend.precision)
    run.device, run.compute, run.ranks = backend.name, compute_flags(backend, options) + group.flags, group.ranks
    if engine:
        ready(engine, run)


def ready(engine: Engine, run: Run) -> None:
    recipe = run.recipe
    engine.optimizer_settings = OptimizerSettings(**{name: vars(recipe)[name] for name in vars(OptimizerSettings())})
    engine.seed, engine.step, engine.loss_scale = recipe.seed, run.updates, run.loss_scale or engine.loss_scale
    micro_batch = min(recipe.micro_batch, engine.micro_batch, -(-recipe.batch // run.ranks) * engine.context)
    engine.memory_config = MemoryConfig(micro_batch, recipe.recomputes, recipe.optimizer_bits, recipe.frozen_bits)
