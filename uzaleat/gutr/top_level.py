"""Runs the top level of a file and of its imports, each with globals of its own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.graph import FUNCTIONS, TOKENS, Tensor
from uzaleat.graph.ops.leaves import Input
from uzaleat.gutr import limits, syntax
from uzaleat.gutr.diagnostics import choices, quoted
from uzaleat.gutr.imports import File, ForeignModel
from uzaleat.gutr.interpreter import Interpreter
from uzaleat.gutr.settings import Settings
from uzaleat.gutr.values import Builtin, Closure, Record, Scope, Value, describe, expect, is_int
from uzaleat.gutr.weights import Weights


class TopLevel:
    """An imported model's weights and settings begin with `settings.prefix`. So do those of the files that it uses."""

    def __init__(
        self, interpreter: Interpreter, weights: Weights, sizes: Mapping[str, int], settings: Settings
    ) -> None:
        self._interpreter, self._weights, self._sizes, self._settings = interpreter, weights, sizes, settings
        own: dict[str, Value] = {f.__name__: Builtin(f.__name__, f) for f in (self.get_global, self.set_global)}
        own["setting"] = Builtin("setting", self.setting)
        own["param"] = Builtin("param", self._param(), foreign=True, like=FUNCTIONS["param"])
        self.scope = Scope({**sizes}, Scope(own, interpreter.builtins))

    def run(self, file: File, imported_by: syntax.Import | None = None) -> None:
        self._interpreter.run(file.top_level, self.scope, functools.partial(self._import, file), imported_by)

    # The builtins that know which file calls them

    def set_global(self, name: Value, value: Value) -> None:
        self.scope.names[expect(name, str, "a global's name is a string")] = value

    def get_global(self, name: Value) -> Value:
        return self._interpreter.look_up(expect(name, str, "a global's name is a string"), self.scope)

    def setting(self, name: Value, default: Value) -> Value:
        if not isinstance(default, bool | int | float | str):
            raise UzaleatError(f"a setting's default is a number, a string, true or false, not {describe(default)}")
        return self._settings.declare(expect(name, str, "a setting's name is a string"), default)

    def _param(self) -> Callable[..., Tensor]:
        def param(*positional: Any, **named: Any) -> Tensor:
            return self._weights.declare(FUNCTIONS["param"](*positional, **named), self._settings.prefix)

        return param

    # Imports

    def _import(self, importer: File, node: syntax.Import, given: dict[str, Value]) -> Record:
        self._interpreter.budget.spend(limits.STEPS_PER_IMPORT)
        imported = importer.imports[node.target]
        sizes = {name: _size(name, given.pop(name, size)) for name, size in self._sizes.items()}
        is_model = not isinstance(imported, File) or imported.defines("forward")
        settings = self._settings.within(f"{node.name}." if is_model else "", given)
        if isinstance(imported, File):
            inner = TopLevel(self._interpreter, self._weights, sizes, settings)
            inner.run(imported, node)
            module = Record(inner.scope.names)
        else:
            module = Record({"forward": self._foreign_forward(imported, sizes, settings)})
        forward = module.fields.get("forward")
        if given.keys() - settings.declared and isinstance(forward, Closure | Builtin):  # it may declare more
            self._interpreter.apply(forward, [Input("tokens", (TOKENS,), "int32")()], {}, node.place)
        for name in given:
            if name not in settings.declared:
                advice = choices(name, [*settings.declared, *sizes])
                raise UzaleatError(f"{quoted(node.target)} has no size or setting {quoted(name)}{advice}")
        return module

    def _foreign_forward(self, start: ForeignModel, sizes: Mapping[str, int], settings: Settings) -> Builtin:
        self._interpreter.budget.spend(limits.STEPS_PER_FOREIGN_MODEL)
        foreign = start(sizes, settings, self._weights.workspace)

        def forward(tokens: Value) -> Tensor | dict[str, Tensor]:
            ids = expect(tokens, Tensor, "`forward` needs a tensor of token ids")
            parts = self._weights.adopt(ids, foreign, settings.prefix)
            return parts if len(parts) > 1 else parts["logits"]

        return Builtin("forward", forward, foreign=True)


def _size(name: str, value: Value) -> int:
    if not is_int(value) or not 0 < value < 2**31:
        raise UzaleatError(f"the size `{name}` must be a whole number above 0, not {describe(value)}")
    return value
