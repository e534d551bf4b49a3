"""A GUTR program as a plugin."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from uzaleat.graph import ForwardResult, Tensor
from uzaleat.gutr import Module, parse
from uzaleat.plugins.sizes import Sizes


class GutrPlugin:
    def __init__(self, source: str, filename: str, output: Callable[[str], None]) -> None:
        self._program = parse(source, filename)
        self._output = output
        self._sizes = Sizes()
        self._settings: dict[str, str] = {}
        self._module: Module | None = None

    def _run(self, output: Callable[[str], None]) -> Module:
        sizes = vars(self._sizes).copy()
        names = {"hidden": "H", "layers": "L", "vocab": "V", "context": "ctx_len"}
        return self._program.run({names.get(name, name): size for name, size in sizes.items()}, self._settings, output)

    def model_set(self, name: str, value: str) -> None:
        if name in vars(self._sizes):
            self._sizes = replace(self._sizes, **{name: int(value)})
        else:
            self._settings[name] = value

    def model_describe(self) -> dict[str, Any]:
        module = self._module or self._run(lambda line: None)  # a rehearsal, since the sizes are not final
        return {"settings": module.settings, "defaults": module.defaults}

    def model_init(self) -> None:
        self._module = self._run(self._output)

    def model_forward(self, tokens: Tensor) -> ForwardResult:
        assert self._module
        return self._module.forward(tokens)
