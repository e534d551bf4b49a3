"""Plans a run, and makes its model ready: afresh, from an unfinished run, or from trained weights."""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

from uzaleat.components import Component
from uzaleat.compute import is_gpu, measure_speed
from uzaleat.config import Length, file_name
from uzaleat.corpora import GOOD_ANSWERS, Wanted, source_of
from uzaleat.data.batches.epochs import Epochs
from uzaleat.data.store import LABELLED, MATCHES
from uzaleat.engine import Additions, Engine, MemoryConfig, OptimizerSettings
from uzaleat.engine.prefixes import distinct_room
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.plan import Backend
from uzaleat.importing import Base, open_base, with_adapter
from uzaleat.legacy.model_file import is_foreign, open_foreign
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.filling import fill
from uzaleat.modelfile.header import Header
from uzaleat.modelfile.run import Run
from uzaleat.modelfile.siblings import last_path
from uzaleat.modelfile.weights import Read, load_optimizer_state
from uzaleat.monitor import Monitor
from uzaleat.objectives import BY_RECORDS, Objective, usual_objective
from uzaleat.optimizers import AdamW, Optimizer
from uzaleat.options import TrainOptions
from uzaleat.plugins.engine_runtime import EngineRuntime, open_runtime
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.sizes import fixed_sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.pooling import Pooling
from uzaleat.system.memory import peak_megabytes
from uzaleat.training.cluster.group import ProcessGroup
from uzaleat.training.plan import defaults, sizing, tuning
from uzaleat.training.plan.agreement import check_agrees, naming_advice
from uzaleat.training.plan.classifier import classifier_for, with_head_of
from uzaleat.training.plan.components import ComponentChoice, objective_of
from uzaleat.training.plan.datasets import TrainingData, load_training_data, show_data
from uzaleat.training.plan.memory import MemoryBudget, Need, Start, may_round
from uzaleat.training.plan.prefixes import distinct_share
from uzaleat.training.plan.resuming import apply_changes, check_goes_on, unfinished_config, why_not_resume
from uzaleat.training.plan.transfer import Transfer, start_edited
from uzaleat.training.plan.unused_flags import check_flags, check_sizes
from uzaleat.training.plan.weight_names import frozen


@dataclass(frozen=True)
class Plan:
    header: Header  # whose last run is this one
    runtime: Runtime
    data: TrainingData
    objective: Objective
    need: Need | None  # of memory, where the host can plan it
    peak_mb: float  # before the model took any
    resumed_from: Checkpoint | None
    keeps_earlier: bool  # whether what --model holds is kept under another name, or is only a checkpoint

    @property
    def run(self) -> Run:
        return self.header.runs[-1]

    def batches(self, from_start: bool = False) -> Epochs:
        config, position = self.run.config, None if from_start else self.run.position
        batching = self.objective.batching(self.runtime, self.data.tokenizer, self.data.train, True)
        return Epochs(batching, config.batch, config.seed, config.shuffle_buffer, position and dict(position))


Started = tuple[Header, Runtime, TrainingData]


def configure_engine(engine: Engine, header: Header, objective: Objective) -> None:
    """For the last of its runs."""
    run, config = header.runs[-1], header.runs[-1].config
    if header.additions.freezes:
        engine.keep_forms(header.forms)
    if config.freeze:
        engine.trace = frozen(engine.trace, config.freeze)
    optimizer = config.optimizer.build(Optimizer) if config.optimizer else AdamW()
    engine.optimizer_settings = OptimizerSettings(optimizer, config.weight_decay, config.clip, config.even_rates)
    engine.loss = objective.engine_loss
    engine.seed, engine.step, engine.loss_scale = config.seed, run.updates, run.loss_scale or engine.loss_scale
    engine.use_context(engine.context, config.distinct_share)
    micro_batch = min(config.micro_batch, engine.micro_batch, -(-config.rows // run.ranks) * engine.context)
    savings = {field.name: getattr(config, field.name) for field in fields(MemoryConfig)}
    engine.memory_config = replace(MemoryConfig(**savings), micro_batch=micro_batch)


class Planner:
    """What must be undone when the run ends goes on `stack`. Without `writes`, it makes no file but the token cache."""

    def __init__(
        self,
        options: TrainOptions,
        backend: Backend,
        monitor: Monitor,
        stack: ExitStack,
        writes: bool = True,
        group: ProcessGroup | None = None,
    ) -> None:
        self._source, self._options = source_of(options.data, options), options
        self._backend, self._monitor = backend, monitor
        self._stack, self._writes, self._group = stack, writes, group or ProcessGroup()
        self._components = ComponentChoice(options, unfinished_config(options), monitor)
        self._memory = MemoryBudget(options, backend)
        self._load_weights: Callable[[Engine], None] = Engine.initialize
        self._lazy: Collection[str] = ()  # the weights that it does not read whole
        self._file: Checkpoint | None = None  # that the run goes on from
        self._resumed_bits: int | None = None  # of the optimiser's state in that file, if its run resumes
        self._keeps_earlier, self._has_shown_data, self.data_seconds = True, False, 0.0

    def plan(self) -> Plan:
        """Makes every choice. An engine has taken no memory yet."""
        options, path = self._options, self._options.start_path
        for start in filter(None, (options.from_, options.continue_from)):
            if Path(start).resolve() == last_path(options.model_path).resolve():
                raise UzaleatError(f"this run would keep its own last weights in {start}; name another --model")
        loads_tokenizer = options.tokenizer is not None and Path(options.tokenizer).exists()
        if path is None:
            header, runtime, data = self._afresh() if options.from_ is None else self._from_base(Path(options.from_))
        else:
            header, runtime, data = self._from_foreign(path) if is_foreign(path, options) else self._from_file(path)
        check_flags(header, runtime, data, self._source, options, loads_tokenizer, self._monitor)
        objective = objective_of(header.runs[-1].config, usual_objective(runtime, data.train))
        self._group.check_objective(objective)
        objective.check(data.train, header.runs[-1].config.batch)
        self._share_prefixes(header, runtime, objective, data)
        self._place(run := header.runs[-1], runtime)
        need, file = self._fit(header, runtime, objective, data), self._file if self._resumed_bits else None
        if need and distinct_room(run.config.micro_batch, runtime.context, run.config.distinct_share):
            self._monitor.note("Its records begin alike, and each step computes what they share once.")
        if run.step and run.device != self._backend.name:
            self._monitor.note(f"It moves from {run.device} to {self._backend.name}.")
        run.device, run.config = self._backend.name, run.config.changed(precision=self._backend.precision)
        return Plan(header, runtime, data, objective, need, peak_megabytes(), file, self._keeps_earlier)

    def load(self, plan: Plan) -> None:
        """Gives the model its weights and builds its plans, so that the first step's time is its own."""
        if isinstance(runtime := plan.runtime, EngineRuntime):
            runtime.engine.device.stream.spill.folder = self._options.model_path.resolve().parent
            self._load_weights(runtime.engine)
            if self._file and self._resumed_bits:
                load_optimizer_state(self._file, runtime.engine, self._resumed_bits)
            _ = runtime.engine.updater
            if plan.objective.scorings and plan.objective.output == "logits":
                _ = runtime.engine.scorer
        if plan.data.train.dialogue_share:
            plan.header.knows_turns, plan.header.system = True, plan.run.config.system

    def _share_prefixes(self, header: Header, runtime: Runtime, objective: Objective, data: TrainingData) -> None:
        if not isinstance(runtime, EngineRuntime):
            return
        run, config, engine = header.runs[-1], header.runs[-1].config, runtime.engine
        has_records = (data.train.dialogue_share or data.train.grouped) and not engine.trace.masked
        can_share = engine.trace.shares_prefixes
        if not run.step and has_records and objective.output == "logits" and (can_share or header.origin):
            batching = objective.batching(runtime, data.tokenizer, data.train, True)
            batches = Epochs(batching, -(-config.batch // self._group.ranks), config.seed, config.shuffle_buffer, None)
            share = distinct_share(batches, config.replay or 0)
            if can_share:
                run.config = config.changed(distinct_share=share)
            elif share < 1:
                self._monitor.note("Its records begin alike, but with dropout or a scan each is computed whole.")
        engine.use_context(engine.context, run.config.distinct_share)

    def _place(self, run: Run, runtime: Runtime) -> None:
        """Puts the run on its backend, which need not be the one that it began on."""
        backend, config, device = self._backend, run.config, self._options.device
        is_elsewhere = not run.step or (config.precision, config.on_gpu) != (backend.precision, is_gpu(backend))
        if is_elsewhere and isinstance(runtime, EngineRuntime):
            config = config.changed(micro_batch=min(runtime.engine.micro_batch, config.rows * runtime.context))
        compute = {"gpu": is_gpu(backend) and device is None, "device": device}
        config = config.changed(gpu_memory=self._options.gpu_memory if is_gpu(backend) else None)
        run.config = config.changed(**compute, **self._group.options)
        run.ranks = self._group.ranks

    def _fit(self, header: Header, runtime: Runtime, objective: Objective, data: TrainingData) -> Need | None:
        run, config = header.runs[-1], header.runs[-1].config
        if not isinstance(runtime, EngineRuntime):
            if self._options.memory:
                self._monitor.warning(
                    f"{runtime.source.name} keeps its own weights, so --memory holds for all but those"
                )
            return None
        configure_engine(engine := runtime.engine, header, objective)
        before, rounds = engine.memory_config, may_round(engine, header) and not self._is_only_copy
        extra = objective.host_bytes(runtime, data.train, config.batch)
        start = Start(self._file.path if self._file else None, bool(self._resumed_bits), rounds, self._lazy, extra)
        need = self._memory.fit(runtime, -(-config.rows // run.ranks), self._monitor, config.sample_every, start)
        if (fitted := engine.memory_config) != before:
            free = {} if self._options.memory else {"memory": f"{self._memory.total >> 20}M"}
            run.config = config.changed("memory", **vars(fitted), **free)
        return need

    @property
    def _is_only_copy(self) -> bool:
        """Of the weights that the run starts from."""
        base, path = self._options.from_, self._options.model_path
        return bool(self._file and self._file.path == path) and (base is None or Path(base) == path)

    def _budget(self, runtime: Runtime, data: TrainingData) -> sizing.Budget:
        group, length = self._group, Length.asked_by(self._options)
        length = length or (None if runtime.plugin.is_forward_pass else defaults.PLAIN_LENGTH)
        speed = measure_speed(self._backend) if not length or length.unit == "time" else None
        speed = speed and speed._replace(flops=group.ranks * speed.flops, weight_seconds=group.weight_seconds())
        batch = self._options.batch or defaults.defaults_of(runtime).get("batch")
        return sizing.Budget(data.train, length, batch, speed, self._memory.room, ranks=group.ranks)

    def _wanted(self, runtime: Runtime, header: Header | None) -> Wanted:
        """The records to keep whole. A decoder that starts from nothing has no use yet for a bad answer."""
        if not runtime.has_optimizer or "model_load_holdout" in runtime.plugin:
            return GOOD_ANSWERS
        model = "encoder" if runtime.plugin.masked else "decoder"
        prompts = ((header and header.pooling) or Pooling()).pair_prompts
        if named := self._components.named_objective:
            name, objective = named
            if not (objective.records and model in objective.models):
                return GOOD_ANSWERS
            return Wanted(
                (objective.records,), f"--objective {name}", prompts if objective.records == MATCHES else None
            )
        usual = [kind for kind, one in BY_RECORDS.items() if model in one.usual_for and (header or model == "encoder")]
        embeds = bool(header and header.is_for_embedding)
        own = [LABELLED] * bool(header and header.classifier) + [MATCHES] * embeds
        usual = [kind for kind in usual if not (embeds and BY_RECORDS[kind].output == "logits")]
        return Wanted(tuple(dict.fromkeys(usual + own)), prompts=prompts if embeds else None)

    def _load_data_again(self, runtime: Runtime, header: Header) -> TrainingData:
        """For a model file. Data that its last run learned from is read as it was then, unless --objective is given."""
        if self._options.objective or not header.runs:
            return self._load_data(runtime, header)
        last, wanted = header.runs[-1], self._wanted(runtime, header)
        kinds = tuple(kind for kind in wanted.kinds if kind == last.config.records)
        has_its_files = last.config.private().data == tuple(map(file_name, self._options.data))
        taken = last.config.objective if kinds and has_its_files else None
        name = f"--objective {taken.name}" if taken else None
        data = self._load_data(
            runtime, header, wanted=Wanted(kinds, name, wanted.prompts if MATCHES in kinds else None)
        )
        if data.is_same_as(last.fingerprint) or not set(wanted.kinds).intersection(data.keepable) - set(kinds):
            return data
        self._has_shown_data = True
        return self._load_data(runtime, header)

    def _load_data(
        self, runtime: Runtime, header: Header | None, vocab: int | None = None, wanted: Wanted | None = None
    ) -> TrainingData:
        """Nothing is held out from a plugin that could do nothing with it."""
        self._group.check(runtime)
        plugin, run = runtime.plugin, header and header.unfinished
        began_with_usual = run and run.holdout_fingerprint and not run.config.holdout
        system = header.system if header and self._options.system is None else self._options.system
        began = time.monotonic()
        data = load_training_data(
            replace(self._source, system=system),
            replace(self._options, system=system),
            header.tokenizer if header else None,
            vocab,
            runtime.can_score or "model_load_holdout" in plugin,
            self._monitor,
            memory=self._memory.spare,
            writes=self._writes,
            masked=bool(plugin.masked),
            pretrained=bool(header and (header.origin or self._options.freezing_flag)),
            takes_usual_holdout=not (plugin.is_forward_pass or runtime.takes_batches) or bool(began_with_usual),
            is_shown=self._has_shown_data,
            day=run.day if run else None,
            wanted=wanted or self._wanted(runtime, header),
        )
        self.data_seconds += time.monotonic() - began
        if system != self._source.system and data.train.dialogue_share:
            self._source = replace(self._source, system=system)
            self._monitor.note("It keeps the system message that it learned with; --system '' leaves that out.")
        return data

    def _check_agrees(self, header: Header, path: Path) -> None:
        check_agrees(header, replace(self._options, settings=self._components.model_settings(header.settings)), path)

    def _open_chosen(self) -> Runtime:
        source, threads = PluginSource.chosen_by(self._options), self._options.threads
        return self._stack.enter_context(open_runtime(source, self._backend, self._monitor.note, threads))

    def _afresh(self) -> Started:
        options = self._options
        if options.freezing_flag:
            raise OptionError(f"{options.freezing_flag} adapts trained weights; name them with --from")
        runtime = self._open_chosen()
        source, plugin, settings = runtime.source, runtime.plugin, self._components.model_settings(())
        plugin.configure(fixed_sizes(options, {}), settings)
        if settings != options.settings:  # a name that a pack has too
            plugin.configure({}, settings := self._components.model_settings(plugin.settings))
        fixed = fixed_sizes(options, defaults.defaults_of(runtime))
        vocab = fixed.get("vocab") or sizing.vocab_for(self._source, self._memory.spare)
        data = self._load_data(runtime, None, vocab)
        budget = self._budget(runtime, data)
        sizes = budget.choose_sizes(
            {**fixed, "vocab": data.tokenizer.vocab_size}, plugin.defaults.get("hidden_multiple", 1)
        )

        if (most := plugin.defaults.get("most_dropout")) and "dropout" in plugin.settings:
            settings.setdefault("dropout", min(sizing.dropout_for(budget, sizes), most))
        has_scorer = usual_objective(runtime, data.train).output == "scores"
        classifier = classifier_for(data.train, runtime, self._monitor)
        runtime.start(sizes, settings, options.seed or 0, Additions(scorer=has_scorer, classifier=classifier))
        header = Header(source, sizes, plugin.settings, runtime.parameters, data.tokenizer, has_scorer=has_scorer)
        header.classifier, header.pooling = classifier, tuning.pooling_for(header, data.train, self._monitor)
        return self._add_run(header, runtime, data, budget, vocab if options.tokenizer is None else options.vocab)

    def _from_base(self, name: Path) -> Started:
        began, self._has_shown_data = time.monotonic(), True
        show_data(replace(self._source, keeps=tuple(BY_RECORDS)), self._options, self._memory.spare, self._monitor)
        self.data_seconds += time.monotonic() - began
        options, base = self._options, open_base(self._options.from_ or name, self._monitor, self._options.context)
        self._lazy = base.lazy
        if options.names_code and options.adapter is not None:
            raise OptionError("--adapter is for the base as it is; leave out --arch, --plugin and --model-so")
        if options.names_code:
            return self._from_edited(base, name)
        base = with_adapter(base, options.adapter, self._monitor)
        header = base.header
        if "dropout" in options.settings.keys() & header.settings:  # the one that leaves the weights their meaning
            header.settings = header.settings | {"dropout": options.settings["dropout"]}
        self._check_agrees(header, name)
        runtime = self._stack.enter_context(header.begin(options, self._backend, self._monitor, name))
        if runtime.plugin.is_forward_pass and (own := runtime.plugin.working_hooks):
            raise UzaleatError(
                f"--from alone needs a model that is only a forward pass, and {header.source.name} has its own "
                f"{own[0]}; {naming_advice(header.source)}"
            )
        runtime.require_engine("--from")
        self._load_weights = partial(fill, read=base.read, from_bf16=base.frozen_bits == 16)
        return self._new_run(header, runtime, self._load_data(runtime, header), base.read, base.frozen_bits)

    def _from_edited(self, base: Base, name: Path) -> Started:
        """The options name the code, which need not be that of the base."""
        options, runtime = self._options, self._open_chosen()
        if not isinstance(runtime, EngineRuntime):
            raise UzaleatError(f"--from gives weights to a forward pass, and {runtime.source.name} has none")
        settings = self._components.model_settings({*base.header.settings, *runtime.plugin.settings})
        header = start_edited(runtime, base.header, options, settings, self._monitor)
        self._check_agrees(header, name)
        check_sizes(runtime, replace(options, settings=header.settings), self._monitor)
        transfer = Transfer(base, name, runtime)
        transfer.check(options)
        transfer.announce(options.freeze, self._monitor)
        started = self._new_run(header, runtime, self._load_data(runtime, header), transfer.read, base.frozen_bits)
        self._load_weights = transfer.load
        return started

    def _new_run(self, before: Header, runtime: Runtime, data: TrainingData, read: Read, bits: int) -> Started:
        """From trained weights, which `read` gives and a LoRA leaves in `bits`. `runtime` runs them as they were."""
        options, header = self._options, tuning.extended(before, runtime, read, data, self._options, self._monitor)
        if header != before:
            if before.plugin_files is not None:  # what it saved for itself suits only the model as it was
                runtime.require_engine("this data")
            runtime.close()
            runtime = self._stack.enter_context(header.begin(options, self._backend, self._monitor, options.model_path))
            read = with_head_of(read, before.classifier, header.classifier)
            self._load_weights = partial(fill, read=read, from_bf16=bits == 16)
        header.parameters, header.settings = runtime.parameters, runtime.plugin.settings
        runtime.seed(options.seed or 0)
        if header.origin:
            longest = header.sizes.context  # which a plugin's own functions have been told of
            usual = (
                longest
                if runtime.plugin.working_hooks
                else tuning.context_for(data.train, header.longest_for(data.train.grouped))
            )
            runtime.use_context(options.context or usual)
        if header.quantized and not header.additions.freezes:
            self._monitor.note("Its weights go back to fp32 to learn; --lora would leave them as they are.")
        started = self._add_run(header, runtime, data, self._budget(runtime, data))
        header.runs[-1].config = header.runs[-1].config.changed(frozen_bits=bits if header.additions.freezes else 32)
        return started

    def _from_file(self, path: Path) -> Started:
        options, header = self._options, Header.read(file := Checkpoint(path))
        self._check_agrees(header, path)
        if header.unfinished and header.unfinished.config.private().data == tuple(map(file_name, options.data)):
            for reader in header.unfinished.config.readers:  # without it, this would be taken for other data
                reader.entry(path)
        if path != options.model_path:
            header = header.forked()
        runtime = self._start(header, file)
        data = self._load_data_again(runtime, header)
        check_goes_on(header, data, options)
        if data.old_split and not why_not_resume(header, data.old_split, options):
            if not data.holdout and (data.unlearned_tokens or data.unscored_tokens or not data.held_out):
                self._monitor.warning("this run began with copies of its held-out data, so its validation is too good")
            data = data.old_split
        if reason := why_not_resume(header, data, options):
            self._monitor.note(f"{path} {reason}, so a new run goes on from its weights.")
            if header.runs and not header.origin and not data.is_same_as(header.runs[-1].fingerprint):
                self._monitor.warning(
                    f"{path} learned from other data, and keeps that tokenizer and size; "
                    "for a model of this data alone, name a new --model"
                )
            header, best = header.chosen(file, self._monitor)
            if best is not file:
                runtime.close()
                runtime = self._start(header, best)
            return self._new_run(header, runtime, data, header.weights_in(best).lazily, header.frozen_bits)
        run = header.runs[-1]
        config = self._components.resumed(run.config, runtime, header.settings)
        self._resumed_bits = run.config.optimizer_bits
        self._monitor.note(f"Resuming {path} after step {run.step:,}.")
        self._keeps_earlier = (
            apply_changes(run, config, self._source, data, options, self._monitor) or not file.is_current
        )
        runtime.use_context(config.context or runtime.context)
        for documents in filter(None, (data.train, data.held_out)):
            documents.cuts_turns = run.cuts_turns
        return header, runtime, data

    def _start(self, header: Header, file: Checkpoint) -> Runtime:
        self._file, self._load_weights, self._lazy = file, header.weights_in(file).load, header.quantized
        return self._stack.enter_context(header.start(file, self._options, self._backend, self._monitor, weights=False))

    def _from_foreign(self, path: Path) -> Started:
        options = self._options
        if any(file.path.samefile(path) for file in self._source.find()[0] if file.named):
            raise UzaleatError(f"{path} is both --data and --model; name another --model")
        if options.continue_from is not None and path == options.model_path:
            raise UzaleatError(f"{path} exists already; leave out --continue-from, or name a new --model")
        own = replace(options, settings=self._components.model_settings(("beta1", "beta2")))  # it has no AdamW of ours
        header, runtime = open_foreign(path, own, self._backend, self._monitor)
        self._stack.enter_context(runtime).seed(options.seed or 0)
        if options.freezing_flag or options.from_:
            runtime.require_engine("fine-tuning")
        data = self._load_data(runtime, header)
        self._monitor.note(f"{path} stays in that format; a new run goes on from its weights.")
        return self._add_run(header, runtime, data, self._budget(runtime, data))

    def _add_run(
        self, header: Header, runtime: Runtime, data: TrainingData, budget: sizing.Budget, vocab: int | None = None
    ) -> Started:
        if runtime.takes_batches:  # the parts of a long dialogue each repeat its head, which lengthens an epoch
            budget = replace(budget, documents=data.train.fitted(runtime.context))
        config = defaults.decide(
            runtime, header, self._source, data, self._options, budget, self._components, vocab, self._monitor
        )
        entries = {entry for source in (self._source, data.holdout) if source for entry in source.readers()}
        config = config.changed(readers=tuple(Component(x.kind, x.name, x.pack, x.version) for x in sorted(entries)))
        header.runs.append(Run(config, data.fingerprint, data.holdout_fingerprint, data.day))
        return header, runtime, data
