"""A GUTR program as a plugin."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from uzaleat.batch import Ids
from uzaleat.engine import Workspace
from uzaleat.graph import ForwardResult, Tensor
from uzaleat.gutr import Module, Program
from uzaleat.plugins.hookspecs import Metrics
from uzaleat.plugins.sizes import GUTR_NAMES, Sizes

_ALWAYS = ["model_attach", "model_set", "model_describe", "model_init"]
_SAVING = ["model_save", "model_load"]
_BROUGHT_BY = {
    "train_step": ["model_train_step", *_SAVING],  # a rule may keep weights that `forward` does not use
    "generate": ["model_generate", "model_seed"],
    "save": _SAVING,
    "load": _SAVING,
}


def gutr_plugin(program: Program, output: Callable[[str], None]) -> SimpleNamespace:
    """An object with the hooks that follow from the functions which the program defines."""
    program.check_complete()
    hooks = _ALWAYS + ["model_forward"] * program.is_forward_pass
    hooks += [hook for function in program.own_functions for hook in _BROUGHT_BY.get(function, [])]
    calls = _Calls(program, output)
    return SimpleNamespace(**{hook: getattr(calls, hook) for hook in hooks})


class _Calls:
    _workspace: Workspace
    _module: Module

    def __init__(self, program: Program, output: Callable[[str], None]) -> None:
        self._program = program
        self._output = output
        self._sizes = Sizes()
        self._settings: dict[str, str] = {}
        self._started = False
        self._sampling_seed = 0

    def _run(self, output: Callable[[str], None], workspace: Workspace | None) -> Module:
        sizes = {GUTR_NAMES.get(name, name): size for name, size in vars(self._sizes).items()}
        return self._program.run(sizes, self._settings, output, workspace)

    def model_attach(self, host: Workspace) -> None:
        self._workspace = host

    def model_set(self, name: str, value: str) -> None:
        if name in vars(self._sizes):
            self._sizes = replace(self._sizes, **{name: int(value)})
        else:
            self._settings[name] = value

    def model_seed(self, seed: int) -> None:
        """For `generate` alone, so that a sample drawn in the middle of a run does not change the run."""
        self._sampling_seed = seed

    def model_describe(self) -> dict[str, Any]:
        # Before the sizes are final, this is a rehearsal.
        module = self._module if self._started else self._run(lambda line: None, None)
        return {"settings": module.settings, "defaults": module.defaults}

    def model_init(self) -> None:
        self._module, self._started = self._run(self._output, self._workspace), True
        self._module.functions.init(vars(self._sizes))

    def model_forward(self, tokens: Tensor) -> ForwardResult:
        return self._module.forward(tokens)

    def model_train_step(self, input: Ids, target: Ids, seq_len: int, learning_rate: float, metrics: Metrics) -> float:
        loss = self._module.functions.train_step(input[:seq_len], target[:seq_len], learning_rate)
        metrics.cpu_fallbacks = self._workspace.cpu_fallbacks
        return loss

    def model_generate(
        self, prompt: Ids, prompt_len: int, output: Ids, max_tokens: int, temperature: float, top_p: float
    ) -> int:
        generate = self._module.functions.generate
        tokens = generate(prompt[:prompt_len], max_tokens, temperature, top_p, self._sampling_seed)
        output[: len(tokens)] = tokens
        return len(tokens)

    def model_save(self, path: str) -> None:
        self._module.functions.save(path)

    def model_load(self, path: str) -> None:
        self._module.functions.load(path)
