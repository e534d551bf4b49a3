"""One loaded model plugin. Every call that the host makes to it passes through here."""

import difflib
import inspect
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import pluggy

from uzaleat.graph import ForwardResult, Tensor
from uzaleat.gutr import GutrError
from uzaleat.gutr.defaults import RULES
from uzaleat.options import Setting
from uzaleat.plugins import hookspecs
from uzaleat.tracebacks import PluginError, blame

ABI_VERSION = 1
REQUIRED = ("model_init", "model_train_step", "model_generate", "model_save", "model_load")
HOOKS = [name for name in vars(hookspecs) if name.startswith("model_")]

# The engine's hook would bypass the plugin's own.
_REPLACED_BY = {"model_train_batch": "model_train_step", "model_logits": "model_generate"}

_TRAINING = {
    "model_train_batch": "it gets one sequence at a time, and learns prompts as well as answers",
    "model_score": "there is no validation loss, and no eval",
    "model_seed": "--seed fixes only the order of the data",
}
_OTHERS = {
    "model_logits": "replies do not stream, and only --temperature, --top-p and --stop steer them",
    "model_describe": "it gets the defaults of the C++ uzaLEAT, and has no settings",
    "model_set": "--set is refused",
    "model_forward": "the host cannot supply its gradients, its optimiser or its decoding",
}


def _implementations(plugin: object) -> dict[str, Any]:
    """Its functions that are named as hooks are. They need no decorator."""
    members = {name: getattr(plugin, name) for name in dir(plugin) if name.startswith("model_")}
    return {name: member for name, member in members.items() if inspect.isroutine(member)}


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        return {} if name.startswith("model_") else None


class Hooks:
    def __init__(self, plugin: object, name: str) -> None:
        self.name = name
        self._manager = _Manager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        implementations = _implementations(plugin)
        self.own = frozenset(implementations)
        self._present = set(self.own)
        self._register(implementations)
        self._check_version()
        if "model_forward" not in self.own and (missing := [hook for hook in REQUIRED if hook not in self.own]):
            raise PluginError(
                name,
                "as it loaded",
                f"lacks {', '.join(missing)}. A plugin needs all five required functions, or else model_forward; "
                'in C++ they must be declared extern "C"',
            )

    def __contains__(self, hook: str) -> bool:
        return hook in self._present

    def arguments(self, hook: str) -> set[str]:
        """Those that its implementation names."""
        implementations = getattr(self._manager.hook, hook).get_hookimpls()
        return {name for implementation in implementations for name in implementation.argnames}

    def _register(self, implementations: dict[str, Any]) -> None:
        try:
            self._manager.register(SimpleNamespace(**implementations))
            self._manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise PluginError(self.name, "as it loaded", _what_is_misspelt(implementations) or str(error)) from error

    def _check_version(self) -> None:
        if "model_abi_version" in self.own:
            version = self._call("model_abi_version", {})
            if not isinstance(version, int) or not 1 <= version <= ABI_VERSION:
                advice = "upgrade uzaLEAT" if isinstance(version, int) and version > 0 else "it should give 1"
                what = f"asks for ABI version {version}, and this host knows up to {ABI_VERSION}; {advice}"
                raise PluginError(self.name, "in model_abi_version", what)

    def supply(self, fallback: object) -> None:
        """Takes from `fallback` the hooks that the plugin lacks."""
        wanted = {
            name: member
            for name, member in _implementations(fallback).items()
            if name not in self.own and _REPLACED_BY.get(name) not in self.own
        }
        self._register(wanted)
        self._present.update(wanted)

    def call(self, hook: str, **arguments: object) -> Any:
        """None if there is no such hook."""
        result = self._call(hook, arguments)
        if "model_last_error" in self.own and hook in self.own and (text := self._call("model_last_error", {})):
            raise PluginError(self.name, f"in {hook}", f"failed: {text}")
        return result

    def configure(self, name: str, value: Setting) -> None:
        self.call("model_set", name=name, value=str(value).lower() if isinstance(value, bool) else str(value))

    def forward(self, tokens: Tensor) -> ForwardResult:
        extra: list[Tensor] = []
        result = self.call("model_forward", tokens=tokens, extra_loss=extra)
        if isinstance(result, ForwardResult):
            return result
        if wrong := [value for value in (result, *extra) if not isinstance(value, Tensor)]:
            raise PluginError(self.name, "in model_forward", f"gave {wrong[0]!r:.40}, where a tensor belongs")
        return ForwardResult(result, extra_loss=sum(extra[1:], extra[0]) if extra else None)

    def _call(self, hook: str, arguments: dict[str, object]) -> Any:
        try:
            return getattr(self._manager.hook, hook)(**arguments)
        except GutrError:  # it names its file and line
            raise
        except (Exception, SystemExit) as error:
            if hook not in self.own:
                raise
            raise blame(self.name, f"in {hook}", error) from error


def _what_is_misspelt(implementations: dict[str, Any]) -> str | None:
    def nearest(name: str, choices: list[str]) -> str:
        return "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, choices, 1))

    for name, function in implementations.items():
        if name not in HOOKS:
            return f"has {name}, which is no hook{nearest(name, HOOKS)}"
        known = list(inspect.signature(getattr(hookspecs, name)).parameters)
        for argument in inspect.signature(function).parameters:
            if argument not in known:
                return f"gives {name} the argument {argument}; it can take only: {', '.join(known) or 'nothing'}"
    return None


@dataclass(frozen=True)
class Description:
    settings: dict[str, Setting] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)


def describe(hooks: Hooks) -> Description:
    def mistake(what: str) -> PluginError:
        return PluginError(hooks.name, "in model_describe", what)

    declared = hooks.call("model_describe") or {}
    parts = vars(Description())
    if not isinstance(declared, dict) or not all(k in parts and isinstance(v, dict) for k, v in declared.items()):
        raise mistake(f'gave {declared!r:.80}, not {{"settings": {{...}}, "defaults": {{...}}}}')
    description = Description(**{part: dict(values) for part, values in declared.items()})
    for name, value in description.settings.items():
        if not isinstance(value, Setting):
            raise mistake(f"gave the setting {name} as {value!r:.40}, which is no number, truth or text")
    for name, number in description.defaults.items():
        if name not in RULES:
            raise mistake(f"gave a default for {name}; there are: {', '.join(RULES)}")
        if type(number) not in (int, float) or not math.isfinite(number) or not RULES[name].allows(number):
            raise mistake(f"gave the default {name} as {number!r:.40}, which must be {RULES[name].wording}")
    return description


def missing_extensions(hooks: Hooks, in_training: bool = False) -> dict[str, str]:
    costs = _TRAINING if in_training else _TRAINING | _OTHERS
    if "model_forward" in hooks and not in_training:
        costs = costs | {"model_describe": "the host chooses its sizes and rate, and it has no settings"}
    return {hook: cost for hook, cost in costs.items() if hook not in hooks}
