"""Which family a checkpoint is of, and the options that describe its model of text."""

import re
from typing import NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.interop.config import Config
from uzaleat.interop.family import Family, InstalledFamily, find_family, working_families
from uzaleat.interop.hf.repository import Repository
from uzaleat.interop.hf.rwkv_files import offer_single_files, single_file_config
from uzaleat.packs import HOST, lookup

ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"


class ModelConfig(NamedTuple):
    installed: InstalledFamily
    family: Family  # the installed one, or its form for a single file
    text: Config
    whole: Config  # which is the same, unless the model also sees images


def model_config(repository: Repository) -> ModelConfig:
    if repository.single:
        family, config = single_file_config(repository)
        return ModelConfig(find_family(f"{HOST}:rwkv7", repository.title), family, config, config)
    installed, config = _text_model(whole := _config(repository), repository.title)
    return ModelConfig(installed, installed.family, config, whole)


def adapter_refusal(title: str, evidence: str) -> UzaleatError:
    return UzaleatError(
        f"{title} holds a PEFT adapter ({evidence:.100}), which is no model. Name its base, in a folder or "
        f"repository without the adapter, and add --adapter {title}"
    )


def _config(repository: Repository) -> Config:
    if adapter := next(filter(repository.file, ADAPTER_FILES), None):
        raise adapter_refusal(repository.title, adapter)
    if not (path := repository.file("config.json")) or path.stat().st_size <= len("{}\r\n"):
        offer_single_files(repository)  # whose makers may add a blank config, for the hub to count downloads by
    if not path:
        raise repository.lacks("config.json", "only checkpoints in the layout of transformers can be imported")
    config = repository.config("config.json")
    if config.values.get("quantization_config"):
        config.refuse("quantization_config", "import the model that it was quantized from, with --quantize int8")
    return config


def _unnamed_type(config: Config) -> str:
    """The oldest configs have no model_type. Some name their class, and those of Google's own BERTs do not."""
    classes = str(config.values.get("architectures") or "")
    for one in working_families():
        if (stem := one.family.architecture.partition("For")[0]) and re.search(f"'{stem}(For|Model)", classes):
            return one.model_type
    return "bert" if not classes and config.values.get("type_vocab_size") == 2 else ""


def _text_model(whole: Config, title: str) -> tuple[InstalledFamily, Config]:
    """The family and its options, which in a model that also sees images are those of its `text_config`."""
    whole.values["model_type"] = whole.get("model_type", "") or _unnamed_type(whole)
    model_type, config = whole.values["model_type"], whole
    if not model_type:
        raise UzaleatError(f"the config of {title} has no model_type; only the layout of transformers can be imported")
    if "text_config" in whole.values and not lookup("family", model_type):
        config = whole.section("text_config")
        named = config.get("model_type", f"{model_type}_text")
        model_type = named if lookup("family", named) else model_type
        # The head is the outer model's, and the end tokens may be given in either place.
        config.values |= {
            key: whole.values[key]
            for key in ("tie_word_embeddings", "eos_token_id")
            if whole.values.get(key) is not None
        }
    installed = find_family(model_type, title)
    family, classes = installed.family, whole.section("auto_map").values
    models = [str(one) for name, one in classes.items() if name.startswith("AutoModel")]
    if not all(family.code and re.search(family.code, one) for one in models):
        whole.refuse("auto_map", "it runs no code that comes with a checkpoint")
    config.expect("pruned_heads", {})
    if "per_layer_config" not in family.defaults:  # as it is, if the family implements it
        config.expect("per_layer_config", {}, [])
    return installed, config
