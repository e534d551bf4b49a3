"""One loaded model plugin. Every call that the host makes to it passes through here, and through the hookspecs."""

import difflib
import inspect
import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pluggy

from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult, Tensor
from uzaleat.graph.tensor import Array
from uzaleat.gutr import GutrError
from uzaleat.gutr.defaults import RULES
from uzaleat.options import Setting, TrainOptions, flag
from uzaleat.plugins import hookspecs
from uzaleat.plugins.sizes import Sizes
from uzaleat.tracebacks import PluginError, blame

ABI_VERSION = 1
REQUIRED = ("model_init", "model_train_step", "model_generate", "model_save", "model_load")
HOOKS = [name for name in vars(hookspecs) if name.startswith("model_")]
STATE_FILE = "state"  # the name that model_save is given

# Those that a plugin may have, and still leave its weights and all that is done with them to the engine.
_DECLARING = {"model_forward", "model_init", "model_attach", "model_describe", "model_set", "model_seed"}
_DECLARING |= {"model_abi_version", "model_last_error", "model_cleanup"}


class Adapted(SimpleNamespace):
    """The hooks of a model in another language."""

    supplied: Collection[str] = ()  # those that the host adds, and the author did not write


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        """A hook needs no decorator."""
        return {} if name.startswith("model_") else None


def misspelt_hook(implementations: Mapping[str, Any], specs: Mapping[str, Any]) -> str | None:
    """What is wrong with the first that has a name, or an argument, which the specs lack."""
    for name, function in implementations.items():
        if name not in specs:
            advice = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, specs, 1))
            return f"has {name}, which is no hook{advice}"
        known = list(inspect.signature(specs[name]).parameters)
        for argument, parameter in inspect.signature(function).parameters.items():
            if argument not in known and parameter.default is parameter.empty:
                return f"gives {name} the argument {argument}; it can take only: {', '.join(known) or 'nothing'}"
    return None


class Plugin:
    def __init__(self, implementation: object, name: str) -> None:
        members = {hook: getattr(implementation, hook) for hook in dir(implementation) if hook.startswith("model_")}
        members = {hook: member for hook, member in members.items() if inspect.isroutine(member)}
        self.name, self.hooks = name, frozenset(members)
        self.is_forward_pass = "model_forward" in self
        # Those with which it learns, scores, decodes or saves itself, as its author wrote them.
        written = self.hooks - _DECLARING - set(implementation.supplied if isinstance(implementation, Adapted) else ())
        self.working_hooks = [hook for hook in HOOKS if hook in written]
        # It may then be a plugin of the C++ uzaLEAT, and gets that program's defaults.
        self.declares_nothing = not self.is_forward_pass and "model_describe" not in self
        self._manager = _Manager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        try:
            self._manager.register(SimpleNamespace(**members))
            self._manager.check_pending()
        except pluggy.PluginValidationError as error:
            mistake = misspelt_hook(members, {hook: getattr(hookspecs, hook) for hook in HOOKS})
            raise PluginError(name, "as it loaded", mistake or str(error)) from error
        self._check_version()
        if not self.is_forward_pass and (missing := [hook for hook in REQUIRED if hook not in self]):
            raise PluginError(
                name,
                "as it loaded",
                f"lacks {', '.join(missing)}. A plugin needs all five required functions, or else model_forward; "
                'in C++ they must be declared extern "C"',
            )

    def __contains__(self, hook: str) -> bool:
        return hook in self.hooks

    def fault(self, hook: str, what: str) -> PluginError:
        return PluginError(self.name, f"in {hook}", what)

    def arguments(self, hook: str) -> set[str]:
        """Those that its implementation names."""
        return {name for one in getattr(self._manager.hook, hook).get_hookimpls() for name in one.argnames}

    def _check_version(self) -> None:
        version = self._call("model_abi_version", {}) if "model_abi_version" in self else ABI_VERSION
        if not isinstance(version, int) or not 1 <= version <= ABI_VERSION:
            advice = "upgrade uzaLEAT" if isinstance(version, int) and version > 0 else "it should give 1"
            what = f"asks for ABI version {version}, and this host knows up to {ABI_VERSION}; {advice}"
            raise self.fault("model_abi_version", what)

    def call(self, hook: str, **arguments: object) -> Any:
        """None if it has no such hook."""
        result = self._call(hook, arguments)
        if "model_last_error" in self and hook in self and (text := self._call("model_last_error", {})):
            raise self.fault(hook, f"failed: {text}")
        return result

    def _call(self, hook: str, arguments: dict[str, object]) -> Any:
        try:
            return getattr(self._manager.hook, hook)(**arguments)
        except GutrError:  # it names its file and line
            raise
        except (Exception, SystemExit) as error:
            raise blame(self.name, f"in {hook}", error) from error

    def configure(self, sizes: Mapping[str, int], settings: Mapping[str, Setting]) -> None:
        """Tells it of its settings, and of the sizes that are known so far."""
        if misplaced := [name for name in settings if name in vars(Sizes())]:
            raise UzaleatError(f"{misplaced[0]} is no setting; use {flag(misplaced[0])}")
        for name, value in {**settings, **sizes}.items():
            self.call("model_set", name=name, value=str(value).lower() if isinstance(value, bool) else str(value))

    @property
    def settings(self) -> dict[str, Setting]:
        """Those that --set can change, with their values."""
        return self._described()["settings"] if "model_set" in self else {}

    @property
    def defaults(self) -> dict[str, Any]:
        return self._described()["defaults"]

    @property
    def masked(self) -> float | None:
        """For an encoder, the share of tokens that training hides from it."""
        return self.defaults.get("masked") if self.is_forward_pass else None

    @property
    def writes(self) -> bool:
        """Whether it generates text, which an encoder does only with a function of its own."""
        return not self.masked or bool(self.hooks & {"model_generate", "model_logits"})

    def _described(self) -> dict[str, dict[str, Any]]:
        def mistake(what: str) -> PluginError:
            return self.fault("model_describe", what)

        declared, parts = self.call("model_describe") or {}, ("settings", "defaults")
        if not isinstance(declared, dict) or not all(k in parts and isinstance(v, dict) for k, v in declared.items()):
            raise mistake(f'gave {declared!r:.80}, not {{"settings": {{...}}, "defaults": {{...}}}}')
        described = {part: dict(declared.get(part, {})) for part in parts}
        for name, value in described["settings"].items():
            if not isinstance(value, Setting):
                raise mistake(f"gave the setting {name} as {value!r:.40}, which is no number, truth or text")
        for name, number in described["defaults"].items():
            if name not in RULES:
                raise mistake(f"gave a default for {name}; there are: {', '.join(RULES)}")
            if type(number) not in (int, float) or not math.isfinite(number) or not RULES[name].allows(number):
                raise mistake(f"gave the default {name} as {number!r:.40}, which must be {RULES[name].wording}")
        return described

    def forward(self, tokens: Tensor) -> ForwardResult:
        extra: list[Tensor] = []
        result = self.call("model_forward", tokens=tokens, extra_loss=extra)
        if isinstance(result, ForwardResult):
            return result
        if wrong := [value for value in (result, *extra) if not isinstance(value, Tensor)]:
            raise self.fault("model_forward", f"gave {wrong[0]!r:.40}, where a tensor belongs")
        return ForwardResult(result, extra_loss=sum(extra[1:], extra[0]) if extra else None)

    @contextmanager
    def saved_files(self, scratch: Path | None) -> Iterator[dict[str, Path]]:
        """What model_save writes, by name: the file that it was asked for, and any beside it. Empty for no byte."""
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            self.call("model_save", path=str(Path(folder, STATE_FILE)))
            sizes = {path: path.stat().st_size for path in sorted(Path(folder).rglob("*")) if path.is_file()}
            yield {path.relative_to(folder).as_posix(): path for path in sizes} if any(sizes.values()) else {}

    def load_files(self, names: Sequence[str], read: Callable[[str], Iterable[Array | bytes]]) -> None:
        """`read` gives the content of a file, in pieces. The header's check keeps each name within the folder."""
        with tempfile.TemporaryDirectory() as folder:
            for name in names:
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                with Path(folder, name).open("wb") as file:
                    file.writelines(map(bytes, read(name)))
            self.call("model_load", path=str(Path(folder, STATE_FILE)))


def check_settings(model: str, given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        has = ", ".join(known) or "none at all; --set needs the functions model_describe and model_set"
        meant = f". {flag(unknown[0])} is a flag of its own" * (unknown[0].replace("-", "_") in vars(TrainOptions()))
        raise UzaleatError(f"{model} has no setting {unknown[0]!r}; it has {has}{meant}")
