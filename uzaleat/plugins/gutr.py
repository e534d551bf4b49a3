"""A GUTR program as a plugin. Its imports are gathered once from its folder and the packs, then served from memory."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from uzaleat.batch import Ids
from uzaleat.engine import Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult, Tensor
from uzaleat.gutr import GutrError, Module, Program, parse, read_source
from uzaleat.gutr.imports import LAYERS, Finder, ForeignModel, built_in_layers
from uzaleat.gutr.names import outside_names
from uzaleat.gutr.settings import Setting, Settings
from uzaleat.gutr.source import Source, normalise
from uzaleat.packs import Entry, installed_ops
from uzaleat.packs import find as find_pack
from uzaleat.plugins.hookspecs import Metrics
from uzaleat.plugins.plugin import Adapted, Plugin
from uzaleat.plugins.sizes import GUTR_NAMES, Sizes

_ALWAYS = ["model_attach", "model_set", "model_describe", "model_init"]
_SAVING = ["model_save", "model_load"]
_BROUGHT_BY = {
    "train_step": ["model_train_step", *_SAVING],  # a rule may keep weights that `forward` does not use
    "generate": ["model_generate", "model_seed"],
    "save": _SAVING,
    "load": _SAVING,
}


def gutr_plugin(program: Program, output: Callable[[str], None]) -> Adapted:
    """An object with the hooks that follow from the functions which the program defines."""
    program.check_complete()
    hooks = _ALWAYS + ["model_forward"] * program.is_forward_pass
    hooks += [hook for function in program.own_functions for hook in _BROUGHT_BY.get(function, [])]
    calls = _Calls(program, output)
    supplied = set(hooks) - {f"model_{function}" for function in program.own_functions}
    return Adapted(supplied=supplied, **{hook: getattr(calls, hook) for hook in hooks})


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


def gather_imports(text: str, filename: str, folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """By their keys: the texts of GUTR files, and the PACK:NAME of other models. Nothing is run."""
    texts: dict[str, str] = {}
    models: dict[str, str] = {}
    folders = {"": folder}

    def find(key: str) -> Source | ForeignModel:
        name, _, path = key.rpartition(":")
        if key == LAYERS:
            texts[key] = built_in_layers()
        elif path:
            texts[key] = _read_within(folders[name], path)
        elif not (model := find_pack("model", name)).attribute.endswith(".gutr"):
            models[key] = model.full_name
        elif file := model.file(model.attribute):
            texts[key], folders[name] = read_source(file), file.parent
        else:
            raise UzaleatError(f"the pack {model.pack} lacks the file {model.attribute}")
        return stored_finder(filename, texts, models, _never_opened)(key)

    if "import" in text:
        parse(text, filename, find)
    return texts, models


def _never_opened(name: str) -> Plugin:
    raise AssertionError(f"gathering imports runs no model, and so not {name}")


def _read_within(folder: Path, path: str) -> str:
    file = folder / path
    try:
        if not file.is_file():
            raise UzaleatError(f"there is no file {file}")
        if not file.resolve().is_relative_to(folder.resolve()):
            raise UzaleatError(f"{file} is a link that leaves the program's folder")
    except OSError as error:
        raise UzaleatError(error.strerror) from None
    return read_source(file)


def stored_finder(
    filename: str, texts: Mapping[str, str], models: Mapping[str, str], open_model: Callable[[str], Plugin]
) -> Finder:
    """It opens no file, whatever the program asks for."""

    def find(key: str) -> Source | ForeignModel:
        if key in models:
            return lambda sizes, settings, workspace: _start(open_model(models[key]), sizes, settings, workspace)
        if key not in texts:
            raise UzaleatError("the model file does not hold it")
        shown = key.removesuffix(":") if ":" in key else str(PurePath(filename).parent / key)
        return Source(shown, normalise(texts[key]))

    return find


def _start(
    plugin: Plugin, globals: Mapping[str, int], settings: Settings, workspace: Workspace
) -> Callable[[Tensor], ForwardResult]:
    if "model_forward" not in plugin:
        raise UzaleatError(f"{plugin.name} has the five functions and no forward pass, so it cannot be imported")
    sizes = Sizes(**{name: globals[GUTR_NAMES.get(name, name)] for name in vars(Sizes())})
    plugin.call("model_attach", host=workspace)
    plugin.configure(vars(sizes), {})

    def declare_new() -> dict[str, Setting]:
        """Gives those whose values are not the model's own."""
        known = plugin.settings
        values = {name: settings.declare(name, own) for name, own in known.items() if name not in settings.declared}
        return {name: value for name, value in values.items() if value != known[name]}

    # A setting that is declared in the forward pass, as is usual in C++, must have its value before that runs.
    given = declare_new() | settings.unclaimed
    plugin.configure({}, {name: value for name, value in given.items() if name not in vars(sizes)})
    plugin.call("model_seed", seed=workspace.seed)
    plugin.call("model_init", **sizes.for_init())

    def forward(tokens: Tensor) -> ForwardResult:
        result = plugin.forward(tokens)
        declare_new()
        return result

    weakref.finalize(forward, plugin.call, "model_cleanup")
    return forward


def _named_in(text: str, op: Entry) -> bool:
    with contextlib.suppress(GutrError):  # running it will say what is wrong
        return op.name in text and op.name in outside_names(text)
    return False


def ops_called_by(texts: Collection[str]) -> dict[str, tuple[str, str]]:
    """The pack and its version, by the op's name."""
    return {op.name: (op.pack, op.version) for op in installed_ops() if any(_named_in(text, op) for text in texts)}


def is_callable(op: Entry) -> bool:
    """It is not, if the language has a use of its own for the name, or cannot spell it."""
    return _named_in(f"{op.name}();", op)
