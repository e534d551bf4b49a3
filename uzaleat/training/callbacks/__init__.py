"""All that happens in a run besides its steps. The built-in callbacks and those of packs answer the same hooks."""

import functools
import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pluggy

from uzaleat.components import Configurable
from uzaleat.errors import UzaleatError
from uzaleat.packs import HOST, PackError
from uzaleat.plugins.plugin import misspelt_hook
from uzaleat.tracebacks import explained

if TYPE_CHECKING:
    from uzaleat.batch import Batch
    from uzaleat.objectives import Evaluation
    from uzaleat.training.loop import Trainer

hookimpl = pluggy.HookimplMarker(HOST)


class Callback(Configurable):
    """Its methods are named as the hooks of `HookSpecs` are, and each names only the arguments that it wants."""


class HookSpecs:
    def on_train_begin(self, trainer: "Trainer") -> None:
        """Before this command's first step."""

    def on_step_end(self, trainer: "Trainer", step: int, loss: float, batch: "Batch", seconds: float) -> None:
        """After each step, with that step's own loss and time."""

    def on_validation(self, trainer: "Trainer", step: int, result: "Evaluation") -> None:
        """After each validation."""

    def on_log(self, trainer: "Trainer", record: dict[str, float | None]) -> None:
        """Once for each step, with all the numbers that were logged in it."""

    def on_last_step(self, trainer: "Trainer") -> None:
        """After this command's last step, whether the run has finished or is interrupted. The weights are sound."""

    def on_save(self, trainer: "Trainer", step: int, path: Path) -> None:
        """After the model file has been written."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Last, even after a failure."""


HOOKS = {name: getattr(HookSpecs(), name) for name in vars(HookSpecs) if name.startswith("on_")}


class _Manager(pluggy.PluginManager):
    """A hook needs a decorator only to be a wrapper, or to come first or last."""

    def parse_hookspec_opts(self, module_or_class: Any, name: str) -> Any:
        return {} if name in HOOKS else None

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        return (super().parse_hookimpl_opts(plugin, name) or {}) if name in HOOKS else None


def hooks_of(built_in: Sequence[Callback], others: Sequence[Callback], fail: Callable[[PackError], None]) -> Any:
    """Each hook calls them in this order. A failure of one of the `others` goes to `fail`, so the run can be saved."""
    manager = _Manager(HOST)
    manager.add_hookspecs(HookSpecs)
    for callback in reversed([*built_in, *(_guarded(callback, fail) for callback in others)]):
        manager.register(callback)
    return manager.hook


def _guarded(callback: Callback, fail: Callable[[PackError], None]) -> SimpleNamespace:
    title = str(callback._entry or f"the callback {type(callback).__name__}")
    methods = {name: getattr(callback, name) for name in dir(callback) if name.startswith("on_")}
    methods = {name: method for name, method in methods.items() if inspect.isroutine(method)}
    if mistake := misspelt_hook(methods, HOOKS) if methods else f"has no hook; there are: {', '.join(HOOKS)}":
        raise UzaleatError(f"{title} {mistake}")

    def guard(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @contextmanager
        def catching() -> Iterator[None]:
            try:
                yield
            except (Exception, SystemExit) as error:
                fail(failure := PackError(f"{title}, in `{name}`, failed: {explained(error)}"))
                failure.__cause__ = error

        def plain(*arguments: object, **named: object) -> None:
            with catching():
                method(*arguments, **named)

        def wrapper(*arguments: object, **named: object) -> Generator[None, Any, Any]:
            with catching():
                next(steps := method(*arguments, **named))
            results = yield
            with catching(), suppress(StopIteration):
                steps.send(results)
            return results

        if inspect.isgeneratorfunction(method) != getattr(method, f"{HOST}_impl", {}).get("wrapper", False):
            raise UzaleatError(
                f"{title} must give `{name}` both a `yield` and @uzaleat.hookimpl(wrapper=True), or neither"
            )
        return functools.wraps(method)(wrapper if inspect.isgeneratorfunction(method) else plain)

    return SimpleNamespace(**{name: guard(name, method) for name, method in methods.items()})
