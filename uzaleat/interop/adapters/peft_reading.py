"""Reads a PEFT adapter. Each option of its config is honoured, or changes no result, or is refused."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.adapters import patterns
from uzaleat.interop.adapters.modules import (
    AdapterFile,
    Changes,
    LowRank,
    Modules,
    TokenRows,
    damaged,
    for_another_base,
)
from uzaleat.interop.adapters.peft_folder import CONFIG, PREFIX
from uzaleat.interop.config import Config
from uzaleat.interop.hf.checkpoint_tensors import TEXT_MODEL
from uzaleat.interop.hf.model_config import ADAPTER_FILES
from uzaleat.interop.hf.repository import Repository
from uzaleat.interop.hf.tokenizer_files import read_tokenizer
from uzaleat.interop.hf.weight_files import WeightFile
from uzaleat.monitor import Monitor
from uzaleat.options import ALL_LINEAR
from uzaleat.system.sandbox import MAX_SECONDS, Sandbox

HONOURED = {"r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "bias"}
HONOURED |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
HONOURED |= {"trainable_token_indices", "ensure_weight_tying", "base_model_name_or_path"}
HARMLESS = {"auto_mapping", "peft_version", "revision", "inference_mode", "fan_in_fan_out", "runtime_config"}
HARMLESS |= {"megatron_core", "qalora_group_size", "eva_config", "target_modules_to_tie", "modules_to_tie"}
ONE_OF: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION"),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base too
}
MERGE_IT = "merge it with PEFT's merge_and_unload, and name the folder that save_pretrained then writes as the model"
TENSOR = re.compile(
    r"(?P<module>.+?)\.(?:(?P<kind>lora_(?:embedding_)?[AB]|token_adapter\.trainable_tokens_delta)(?:\.default)?"
    r"(?:\.weight)?|(?:(?:token_adapter\.)?base_layer\.|modules_to_save\.(?:default\.)?)?(?P<own>\w+))"
)

_sandbox = Sandbox(patterns.__file__, "adapter's regular expression")


def read_peft(repository: Repository, modules: Modules, monitor: Monitor) -> AdapterFile:
    title = repository.title
    if not repository.file(CONFIG):
        raise repository.lacks(CONFIG, "--adapter takes a folder that PEFT saved, or a GGUF adapter")
    config = repository.config(CONFIG)
    for name, values in ONE_OF.items():
        config.expect(name, *values)
    for name, value in config.values.items():
        if value and name not in {*HONOURED, *HARMLESS, *ONE_OF}:
            config.refuse(name, MERGE_IT)
    name = next(filter(repository.has, ADAPTER_FILES[1:]), "")
    if not (name and (path := repository.file(name))):
        raise repository.lacks(ADAPTER_FILES[1])
    file = WeightFile(path, repository.title_of(name))
    has_tokenizer = any(map(repository.has, ("tokenizer.json", "vocab.json")))
    tokenizer = partial(read_tokenizer, repository, Config({}, title), is_encoder=modules.declared.is_encoder)
    return AdapterFile(
        _Reader(config, file, modules, title, monitor).changes(),
        path,
        file.metadata,
        config.get("base_model_name_or_path", ""),
        tokenizer=(lambda vocab: tokenizer(vocab, monitor=Monitor())) if has_tokenizer else None,
    )


class _Reader:
    def __init__(self, config: Config, file: WeightFile, modules: Modules, title: str, monitor: Monitor) -> None:
        self._config, self._file, self._modules, self._title = config, file, modules, title
        self._tensors: dict[str, dict[str, str]] = defaultdict(dict)  # by module and kind: the name in the file
        names = {name.removeprefix(PREFIX): name for name in file.entries}
        is_wrapped, heads = any(TEXT_MODEL in name for name in names), (modules.family.tie or ())[1:]
        left_out = []
        for name, held_as in names.items():
            if not (found := TENSOR.fullmatch(name)) or re.search(
                r"\.lora_(?!lora\.)", f"{found['module']}.{found['own']}"
            ):
                raise UzaleatError(f"{title} has the tensor {name:.200}, which is no part of a plain LoRA; {MERGE_IT}")
            module = found["module"]
            if is_wrapped and TEXT_MODEL not in module and not self._find(f"{module}.weight", *heads):
                left_out.append(module)
            elif not module.endswith(".original_module"):  # which a saved module has replaced
                self._tensors[module][found["kind"] or found["own"]] = held_as
        if left_out:
            monitor.note(f"What {title} changes outside the text model, such as {left_out[0]:.100}, is left out.")

    def _find(self, name: str, *more: str) -> str | None:
        """The family's name for a tensor."""
        family, name = self._modules.family, name.replace(TEXT_MODEL, "")
        name = next((own for own, twin in family.twins.items() if twin == name), name)
        return next((one for one in (name, family.prefix + name) if one in more or self._modules.has(one)), None)

    def _name(self, module: str, kind: str = "weight") -> str:
        if not (name := self._find(f"{module}.{kind}")):
            raise for_another_base(self._title, f"this one has no {module:.200}.{kind:.40}")
        return name

    def _matrix(self, module: str, kind: str) -> Array:
        if not (name := self._tensors[module].get(kind)):
            raise damaged(self._title, f"{module:.200} has no {kind}")
        if len(self._file.shape(name)) != 2:
            raise damaged(self._title, f"{name:.200} is no matrix")
        return self._file.read(name)

    def _texts(self, option: str) -> list[str]:
        if not all(isinstance(text, str) for text in self._config.get(option, list[object]())):
            raise damaged(self._title, f"its {option} are not all names")
        return self._config.get(option, list[str]())

    def _matched(self, expressions: Sequence[str]) -> dict[str, int]:
        """For each module, the first that matches."""
        names = list(self._tensors)
        found = _sandbox.call("match", MAX_SECONDS, expressions, names) if expressions else []
        return {name: index for name, index in zip(names, found, strict=False) if index is not None}

    def _by_pattern(self, option: str, usual: Any) -> dict[str, Any]:
        section = self._config.section(option)
        keys = list(section.values)
        matched = self._matched([rf"(.*\.)?({key})" for key in keys])
        return {name: section.get(keys[matched[name]], usual) if name in matched else usual for name in self._tensors}

    def _named_by(self, option: str) -> set[str]:
        """One text is a regular expression, and a list has the ends of names."""
        if isinstance(given := self._config.values.get(option), str):
            return set(self._tensors if given == ALL_LINEAR else self._matched([given]))
        ends = tuple(f".{end}" for end in self._texts(option))
        return {name for name in self._tensors if f".{name}".endswith(ends)}

    def _targeted(self) -> set[str]:
        """PEFT loads no factor that its config does not call for."""
        given, layers = (self._config.values.get(name) for name in ("target_modules", "layers_to_transform"))
        found = set(self._tensors) if given is None else self._named_by("target_modules")
        if layers not in (None, []) and isinstance(given, list):
            numbers = {f".{layer}." for layer in (layers if isinstance(layers, list) else [layers])}
            found = {x for x in found if x in given or numbers.intersection(re.findall(r"\.\d+\.", x)[:1])}
        return found - self._named_by("exclude_modules")

    def _token_ids(self, module: str) -> list[int]:
        ids = self._config.values.get("trainable_token_indices")
        if isinstance(ids, dict):  # a head that it leaves out follows the embedding
            ids = next((one for end, one in ids.items() if module.endswith(end)), next(iter(ids.values()), None))
        if not (isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < 2**20 for i in ids)):
            raise damaged(self._title, "its trainable_token_indices are not the ids of tokens")
        return ids

    def changes(self) -> Changes:
        config, tie = self._config, self._modules.tie
        rank, alpha = config.get("r", 8), config.get("lora_alpha", 8.0)
        ranks, alphas = self._by_pattern("rank_pattern", rank), self._by_pattern("alpha_pattern", alpha)
        power = 0.5 if config.get("use_rslora", False) else 1
        changes = Changes(rank, alpha * math.pow(rank, 1 - power), config.get("lora_dropout", 0.0))
        targeted, saved = self._targeted(), self._texts("modules_to_save")
        for module, kinds in self._tensors.items():
            for kind, held_as in kinds.items():
                if kind.startswith("token_adapter"):
                    changes.tokens[self._name(module)] = TokenRows(self._token_ids(module), self._matrix(module, kind))
                    changes.rows = max(changes.rows, max(self._token_ids(module)) + 1)
                elif not kind.startswith("lora_"):
                    name = self._name(module, kind)
                    is_saved = any(f"{end}." in f"{module}." for end in saved)
                    is_of_tokens, values = self._modules[name].is_of_tokens, self._file.read(held_as)
                    (changes.frozen if is_of_tokens and not is_saved else changes.whole)[name] = values
                    changes.rows = max([changes.rows, *values.shape[:is_of_tokens]])
            if module in targeted and any(kind.startswith("lora_") for kind in kinds):
                if any(kind.startswith("lora_embedding") for kind in kinds):
                    up, down = (self._matrix(module, f"lora_embedding_{side}").T for side in "AB")
                else:
                    up, down = (self._matrix(module, f"lora_{side}") for side in "BA")
                if not up.shape[1] == len(down) == ranks[module]:
                    raise damaged(
                        self._title, f"the factors of {module:.200} lack the rank in its {CONFIG}, {ranks[module]}"
                    )
                name, change = self._name(module), LowRank(up, down, alphas[module] / ranks[module] ** power)
                changes.low_rank[name] = self._modules[name].reordered(change, gguf=False, back=True)
        if tie:
            embedding, head = tie
            followed: list[dict[str, Any]] = [changes.tokens] * (head not in changes.whole)
            if config.get("ensure_weight_tying", False):
                followed += [changes.low_rank, changes.whole]
            for one in (one for one in followed if embedding in one):
                one.setdefault(head, one[embedding])
        return changes
