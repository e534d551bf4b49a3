"""The files in which sentence-transformers says how a model embeds a text: reads them, and writes them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors.numpy import save

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.config import Config, read_text
from uzaleat.interop.hf.repository import Repository
from uzaleat.interop.hf.weight_files import PICKLED, WHOLE, WeightFile
from uzaleat.pooling import MAX_STEPS, MODES, Mode, Pooling, Step, dense_names

MODULES, TEXT_OPTIONS, MODEL_OPTIONS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
LIBRARY = "sentence_transformers."
SWITCHES: dict[Mode, str] = {  # of old configs, in the order in which their results are joined
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS: dict[Step, str] = {
    "tanh": "torch.nn.modules.activation.Tanh",
    "linear": "torch.nn.modules.linear.Identity",
}
DENSE_NAMES = "linear.weight", "linear.bias"
PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


class Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The library's own classes have moved between its packages."""
        return self.type.rpartition(".")[2] if self.type.startswith(LIBRARY) else self.type


def _modules(repository: Repository) -> list[Module]:
    if not (path := repository.file(MODULES)):
        return []
    title = repository.title_of(MODULES)
    try:
        modules = msgspec.json.decode(read_text(path, title), type=list[Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UzaleatError(f"{title} is cut off or damaged: {error!s:.200}") from error
    if len(modules) > 2 + MAX_STEPS:
        raise UzaleatError(f"{title} has {len(modules):,} modules, and the limit is {2 + MAX_STEPS}")
    for number, module in enumerate(modules):
        if module.kind not in [("Transformer",), ("Pooling",), ("Dense", "Normalize")][min(number, 2)]:
            raise UzaleatError(
                f"{title} has the module {module.type:.100}, which uzaLEAT does not implement in that place; it "
                "implements a Transformer, a Pooling, and then Dense and Normalize. For the Transformer alone, "
                f"name a copy of the folder without {MODULES}"
            )
        if not re.fullmatch(r"\w[\w.-]*" if number else r"\.?", module.path):
            where = "a folder beside it" if number else "its own folder; name that one, for the Transformer alone"
            raise UzaleatError(f"{title} has the {module.kind} in {module.path!r:.100}, and not in {where}")
    return modules


def _modes(config: Config) -> tuple[Mode, ...]:
    if (named := config.values.get("pooling_mode")) is None:
        return tuple(mode for mode, switch in SWITCHES.items() if config.get(switch, False)) or ("mean",)
    modes = named if isinstance(named, list) else [named]
    if not (0 < len(modes) <= len(MODES) and all(mode in [*MODES] for mode in modes)):
        config.refuse("pooling_mode", f"it implements {', '.join(MODES)}")
    return tuple(modes)


def _dense(repository: Repository, folder: str, config: Config) -> tuple[Step, list[Array]]:
    activation = config.expect("activation_function", *ACTIVATIONS.values())
    config.expect("use_residual", False)
    if not (name := next(filter(repository.has, (f"{folder}/{WHOLE}", f"{folder}/{PICKLED}")), None)):
        raise repository.lacks(f"{folder}/{WHOLE}")
    file = WeightFile(repository.file(name) or Path(name), repository.title_of(name))
    outputs, tensors = config.get("out_features", 1), []
    shapes = [(outputs, config.get("in_features", 1)), *[(outputs,)] * config.get("bias", True)]
    for held_as, shape in zip(DENSE_NAMES, shapes, strict=False):
        if held_as not in file.entries:
            raise UzaleatError(f"{file.title} lacks the tensor {held_as}, which its config calls for")
        file.check(held_as, shape)
        tensors.append(file.read(held_as))
    step = next(step for step, name in ACTIVATIONS.items() if name == activation)
    return step, [*tensors, np.zeros(outputs, np.float32)][:2]


def _max_tokens(repository: Repository, context: int) -> int:
    options = repository.config(TEXT_OPTIONS)
    options.expect("transformer_task", "feature-extraction")
    options.expect("modality_config", PLAIN_TEXT)  # any other puts a text into the chat template
    options.expect("processing_kwargs", {})
    for name in "query_length", "document_length":
        options.expect(name, None)
    (tokenizer := repository.config("tokenizer_config.json")).expect("truncation_side", "right")
    own = tokenizer.values.get("model_max_length")  # which may be 10 ** 30
    return min(options.get("max_seq_length", own if type(own) is int and own > 0 else context), context)


def read_pooling(repository: Repository, hidden: int, context: int) -> tuple[Pooling | None, dict[str, Array]]:
    """With the tensors of its Dense modules."""
    if len(modules := _modules(repository)) < 2:
        return None, {}
    if not repository.file(name := f"{modules[1].path}/config.json"):
        raise repository.lacks(name, f"its {MODULES} lists that module, so fetch it too")
    config, options = repository.config(name), repository.config(MODEL_OPTIONS)
    steps, tensors = list[Step](), dict[str, Array]()
    for number, module in enumerate(modules[2:]):
        own = repository.config(f"{module.path}/config.json")
        for key in "module_input_name", "module_output_name":
            own.expect(key, "sentence_embedding")
        step, weights = _dense(repository, module.path, own) if module.kind == "Dense" else ("normalize", [])
        steps.append(step)
        tensors |= dict(zip(dense_names(number), weights, strict=False))
    options.expect("truncate_dim", None)
    named = options.section("prompts")
    prompts = {name: named.get(name, "") for name in named.values}
    pooling = Pooling(
        _modes(config),
        tuple(steps),
        _max_tokens(repository, context),
        prompts,
        options.expect("default_prompt_name", None, *prompts),
        config.get("include_prompt", True),
        options.get("similarity_fn_name", "cosine"),
    )
    try:
        pooling.width(hidden, tensors)
    except ValueError as error:
        raise UzaleatError(f"in {repository.title}, {error}") from error
    return pooling, tensors


def _pooling_config(pooling: Pooling, hidden: int) -> dict[str, Any]:
    """In the old layout, which every version reads, unless that cannot say it."""
    config: dict[str, Any] = {"word_embedding_dimension": hidden, "include_prompt": pooling.pools_prompt}
    if pooling.modes != tuple(mode for mode in SWITCHES if mode in pooling.modes):
        return config | {"pooling_mode": pooling.modes}
    return config | {switch: mode in pooling.modes for mode, switch in SWITCHES.items()}


def write_pooling(folder: Path, pooling: Pooling, hidden: int, tensors: Mapping[str, Array]) -> None:
    files: dict[str, Any] = {"1_Pooling/config.json": _pooling_config(pooling, hidden)}
    paths = {"": "Transformer", "1_Pooling": "Pooling"}
    for number, step in enumerate(pooling.steps):
        kind = "Normalize" if step == "normalize" else "Dense"
        paths[path := f"{len(paths)}_{kind}"] = kind
        if kind == "Dense":
            weight, bias = (tensors[name] for name in dense_names(number))
            sizes = {"in_features": weight.shape[1], "out_features": len(bias)}
            files[f"{path}/config.json"] = sizes | {"bias": True, "activation_function": ACTIVATIONS[step]}
            files[f"{path}/{WHOLE}"] = save(dict(zip(DENSE_NAMES, (weight, bias), strict=True)))
    files[MODULES] = [
        {"idx": number, "name": str(number), "path": path, "type": f"{LIBRARY}models.{kind}"}
        for number, (path, kind) in enumerate(paths.items())
    ]
    files[TEXT_OPTIONS] = {"max_seq_length": pooling.max_tokens, "do_lower_case": False}  # tokenizer.json does that
    files[MODEL_OPTIONS] = {"prompts": pooling.prompts, "default_prompt_name": pooling.default_prompt}
    files[MODEL_OPTIONS]["similarity_fn_name"] = pooling.similarity
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode())
