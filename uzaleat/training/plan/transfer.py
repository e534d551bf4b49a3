"""`--from` with a model's code: another model starts from those of the base's weights that suit it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from uzaleat.engine import Additions, Engine
from uzaleat.engine.quantization import Values
from uzaleat.engine.state_tuning import is_state
from uzaleat.engine.trace import SCORER, STEPS
from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator
from uzaleat.graph.intervals import rounding_allowed
from uzaleat.importing import Base, Shapes
from uzaleat.modelfile.filling import fill
from uzaleat.modelfile.header import Header
from uzaleat.monitor import Monitor
from uzaleat.options import Setting, TrainOptions, flag
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.plugins.sizes import Sizes, fixed_sizes
from uzaleat.training.plan.weight_names import listed, matched


def _sizes(old: Sizes, options: TrainOptions) -> Sizes:
    """The vocabulary is the tokenizer's, and a shorter --context is only that of the run's rows."""
    given = fixed_sizes(options, {}) | {"vocab": old.vocab, "context": max(old.context, options.context or 0)}
    return replace(old, **given)


def _suits(value: Setting, default: Setting) -> bool:
    return type(value) is type(default) or (type(value), type(default)) == (int, float)


def start_edited(
    runtime: EngineRuntime, old: Header, options: TrainOptions, settings: Mapping[str, Setting], monitor: Monitor
) -> Header:
    """Starts the new model with the old one's sizes and settings, but for the user's. Returns its header."""
    plugin, sizes = runtime.plugin, _sizes(old.sizes, options)
    plugin.configure(vars(sizes), settings)
    defaults = plugin.settings  # a forward pass may declare more, and ignores those that it does not know
    kept = {name: value for name, value in old.settings.items() if _suits(value, defaults.get(name, value))}
    has_scorer = old.has_scorer and bool(plugin.masked)
    is_stored = (runtime.source.gutr, runtime.source.digest) == (old.source.gutr, old.source.digest)
    with rounding_allowed() if is_stored else nullcontext():
        runtime.start(sizes, {**kept, **settings}, options.seed or 0, Additions(None, has_scorer, old.first_state))
    new = structs.replace(
        old, source=runtime.source, sizes=sizes, settings=plugin.settings, has_scorer=has_scorer, plugin_files=None
    )
    new.base = new.classifier = None  # it is no longer the checkpoint that it came from
    if sizes.hidden != old.sizes.hidden:  # whose tensors would not fit
        new.pooling, new.carried = None, {}

    changes = [(flag(name), size, vars(sizes)[name]) for name, size in vars(old.sizes).items()]
    changes += [(name, value, new.settings[name]) for name, value in old.settings.items() if name in new.settings]
    for what, before, now in changes:
        if before != now:
            monitor.note(f"{what} changes from {before} to {now}.")
    if unusual := [f"{n}={kept[n]}" for n, x in defaults.items() if n not in settings and kept.get(n, x) != x]:
        monitor.note(f"It keeps {', '.join(unusual)} from before, in place of its own defaults; --set overrules that.")
    if gone := [name for name in old.settings if name not in new.settings]:
        monitor.note(f"Settings that no longer apply: {', '.join(gone)}.")
    return new


class Transfer:
    """A weight is carried over if the base has one of its name and shape. The others start as in a new model.

    So it is with those that the host adds, but only the model's own are counted and listed.
    """

    def __init__(self, base: Base, path: Path, runtime: EngineRuntime) -> None:
        self._base, self._path, self._name = base, path, runtime.source.name
        self._trace, stored = runtime.engine.trace, base.shapes()
        self._carried = {weight.name for weight in self._trace.weights if stored.get(weight.name) == weight.shape}
        self._old: Shapes = {
            name: shape for name, shape in stored.items() if name not in (SCORER, STEPS.name) and not is_state(name)
        }
        self._new: Shapes = {weight.name: weight.shape for weight in self._trace.own_weights}
        self._fresh = [name for name in self._new if name not in self._carried]

    def _differences(self) -> list[str]:
        old, new = self._old, self._new
        reshaped: dict[str, list[str]] = {}
        for name in filter(old.__contains__, self._fresh):
            reshaped.setdefault(f"Of another shape, {list(new[name])} for {list(old[name])}", []).append(name)
        kinds = {"New": [name for name in new if name not in old], **reshaped}
        kinds["Dropped"] = [name for name in old if name not in new]
        return [f"  {kind}: {listed(names)}" for kind, names in kinds.items() if names]

    def check(self, options: TrainOptions) -> None:
        if not self._old:
            raise UzaleatError(f"{self._path} has no weights by name, since its plugin saves itself; leave out --from")
        if len(self._fresh) == len(self._new):
            problem = f"no weight of {self._name} has the name and shape of one in {self._path}"
            advice = "give them the old names, or leave out --from to start from nothing"
            raise UzaleatError("\n".join([f"{problem}; {advice}", *self._differences()]))
        if self._fresh and (freezing := options.freezing_flag):
            raise UzaleatError(
                f"{freezing} freezes a model's own weights, and {self._path} has none for {listed(self._fresh)}; "
                f"leave out {freezing}, and hold the others still with --freeze"
            )

    def announce(self, freeze: Sequence[str], monitor: Monitor) -> None:
        carried = [shape for name, shape in self._new.items() if name in self._carried]
        count = f"{len(carried):,} of its {len(self._new):,} weights ({sum(map(math.prod, carried)):,} parameters)"
        monitor.note(f"{self._name} takes {count} from {self._path}{'; the others start afresh' * bool(self._fresh)}.")
        for line in self._differences():
            monitor.note(line)
        if held := [name for name in matched(self._trace, freeze) if name in self._fresh]:
            monitor.warning(f"--freeze holds weights that start afresh, so they stay untrained: {listed(held)}")
        if self._base.header.plugin_files:
            monitor.warning(f"what the plugin of {self._path} saved for itself is left behind")

    def read(self, name: str) -> Values | None:
        return self._base.read(name) if name in self._carried else None

    def load(self, engine: Engine) -> None:
        fresh = {weight.name: weight for weight in engine.trace.weights if weight.name in self._fresh}
        evaluator = Evaluator(engine.device.backend)

        def read(name: str) -> Values | None:
            return fresh[name].first_values(engine.seed, evaluator) if name in fresh else self.read(name)

        fill(engine, read, from_bf16=self._base.frozen_bits == 16)
