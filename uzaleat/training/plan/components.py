"""Chooses a run's optimiser, objective and callbacks, and gives each its share of `--set`."""

from collections.abc import Collection, Mapping
from typing import Any

from uzaleat.components import Component, Configurable
from uzaleat.config import TrainConfig
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.objectives import BY_RECORDS, Objective
from uzaleat.optimizers import AdamW, Optimizer
from uzaleat.options import Setting, TrainOptions
from uzaleat.packs import HOST, find
from uzaleat.plugins.plugin import check_settings
from uzaleat.plugins.runtime import Runtime
from uzaleat.training.callbacks import Callback

DEFAULT_OPTIMIZER = f"{HOST}:adamw"
BASES: dict[str, type[Configurable]] = {"optimizer": Optimizer, "objective": Objective, "callback": Callback}
NO_BASE = "must be a subclass of NextToken, MaskedToken, Choice, Classify, Embed, PairObjective or ThumbObjective"


class ComponentChoice:
    """Those that the options name are imported at once, so that a slip is told before the data is read."""

    def __init__(self, options: TrainOptions, unfinished: TrainConfig | None, monitor: Monitor) -> None:
        self._options, self._monitor = options, monitor
        self._earlier = unfinished.components if unfinished else []
        self._optimizer = self._named("optimizer", options.optimizer or DEFAULT_OPTIMIZER)
        self._objective = self._named("objective", options.objective) if options.objective else None
        may_choose = not options.objective and (options.from_ is not None or options.start_path is not None)
        # By the kind of records that would call for each. Until the data is read, any may own a key of --set.
        self._usual = {kind: self._named("objective", f"{HOST}:{one.task}") for kind, one in BY_RECORDS.items()}
        self._candidates = [*self._usual.values()] * may_choose
        names = dict.fromkeys(name for name in options.callback if not isinstance(name, Callback))
        self._callbacks = tuple(self._named("callback", name) for name in names)
        for one in filter(None, (self._optimizer, self._objective, *self._callbacks)):
            one.with_settings(
                BASES[one.kind], {name: options.settings[key] for key, name in self._keys(one) if "." in key}
            )

    def _named(self, kind: str, name: str) -> Component:
        """If the unfinished run has it, its file says which pack to install."""
        known = [one for one in self._earlier if one.kind == kind and one.is_named(name)]
        return Component.of(known[0].entry(self._options.start_path) if known else find(kind, str(name)), BASES[kind])

    @property
    def named_objective(self) -> tuple[str, type[Objective]] | None:
        return (one.name, one.entry().load_class(Objective)) if (one := self._objective) else None

    def _keys(self, one: Component) -> list[tuple[str, str]]:
        """Each key of --set that may mean one of its settings, with that setting."""
        keys = ((key, key.removeprefix(f"{one.name}.")) for key in self._options.settings)
        return [(key, name) for key, name in keys if name in one.settings]

    def model_settings(self, known: Collection[str]) -> dict[str, Setting]:
        """The model comes first. It also gets the names that nobody else has, since it may declare them later."""
        others = filter(None, (self._optimizer, self._objective, *self._callbacks, *self._earlier, *self._candidates))
        claimed = {key for one in others for key, _ in self._keys(one)}
        return {key: value for key, value in self._options.settings.items() if key in known or key not in claimed}

    def apply(
        self, config: TrainConfig, runtime: Runtime, model_settings: Collection[str], defaults: Mapping[str, Any]
    ) -> TrainConfig:
        """For a new run. `defaults` are the model's, whose betas replace AdamW's but not a subclass's own."""
        optimizer = self._optimizer if runtime.has_optimizer else None
        if optimizer and issubclass(optimizer.entry().load_class(Optimizer), AdamW):
            inherited = (name for name in ("beta1", "beta2") if optimizer.settings[name] == getattr(AdamW, name))
            betas = {name: defaults[name] for name in inherited if name in defaults}
            optimizer = optimizer.with_settings(Optimizer, betas)
            config = config.marked("model", *(f"{optimizer.name}.{name}" for name in betas))
        if not (objective := self._objective) and config.records:
            unasked = BY_RECORDS[config.records].unasked_settings
            objective = self._usual[config.records].with_settings(Objective, unasked)
            config = config.marked("data", *(f"{objective.name}.{name}" for name in unasked))
        return self._with_settings(config.changed(optimizer=optimizer, objective=objective), runtime, model_settings)

    def resumed(self, config: TrainConfig, runtime: Runtime, model_settings: Collection[str]) -> TrainConfig:
        """A run keeps its optimiser and its objective, and takes the callbacks of each command."""
        path = self._options.start_path
        for one in config.components:
            if (entry := one.entry(path)).version != one.version and one.pack != HOST:
                self._monitor.warning(f"the run began with {one.pack} {one.version}, and goes on with {entry.version}")
            try:
                current = Component.of(entry, BASES[one.kind]).with_settings(BASES[one.kind], one.settings)
            except OptionError as error:
                raise UzaleatError(f"{path} holds a setting that {entry} refuses: {error}") from error
            config = config.changed(**{one.kind: current})
        return self._with_settings(config, runtime, model_settings)

    def _with_settings(self, config: TrainConfig, runtime: Runtime, model_settings: Collection[str]) -> TrainConfig:
        config, asked = config.changed(callbacks=self._callbacks), self._options.settings
        owners = {key: [one for one in config.components if key in dict(self._keys(one))] for key in asked}
        known = [*model_settings, *(f"{one.name}.{name}" for one in config.components for name in one.settings)]
        check_settings(runtime.source.name, [key for key in asked if not owners[key]], known)
        for key, ones in owners.items():
            names = " or ".join(f"{one.name}.{key}" for one in ones)
            if key in model_settings and any(one.pack != HOST for one in ones):
                self._monitor.note(f"--set {key} is the model's setting, and not {names}.")
            elif key not in model_settings and len(ones) > 1:
                raise UzaleatError(f"--set {key} could mean {names}; write one of those")

        def set_up(one: Component) -> Component:
            given = {name: asked[key] for key, name in self._keys(one) if key not in model_settings}
            typed.extend(f"{one.name}.{name}" for name in given)
            return one.with_settings(BASES[one.kind], given)

        typed = [key for key in asked if key in model_settings]
        chosen = {kind: set_up(one) for kind in ("optimizer", "objective") if (one := getattr(config, kind))}
        return config.changed(**chosen, callbacks=tuple(map(set_up, config.callbacks))).marked("user", *typed)


def objective_of(config: TrainConfig, usual: Objective) -> Objective:
    """`usual` is the one that the model and the data call for."""
    if not config.objective:
        return usual
    objective = config.objective.build(Objective)
    if not objective.task:
        raise config.objective.entry().fault("as it loaded", NO_BASE)
    if objective.task != usual.task:
        raise UzaleatError(
            f"--objective {config.objective.name} is a kind of `{objective.task}`, "
            f"and this model and data call for `{usual.task}`; leave it out"
        )
    return objective
