"""Opens a Hugging Face checkpoint. The small files are checked before the large ones are fetched."""

import os
import re
from collections.abc import Mapping

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.family import Config, Family, find_family
from uzaleat.interop.hf.repository import Repository, local_folder
from uzaleat.interop.hf.tokenizer_files import read_tokenizer
from uzaleat.interop.hf.weight_files import WeightFile, weight_file_names, weight_files
from uzaleat.interop.pretrained import LEARNED, Pretrained, declared_by
from uzaleat.monitor import Monitor
from uzaleat.options import FilePath, ModelOptions
from uzaleat.plugins.sizes import Sizes
from uzaleat.tokenizer import Tokenizer

UNKNOWN_SIZE = 2**24
ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"


def open_pretrained(name_or_folder: FilePath, monitor: Monitor) -> Pretrained:
    """Opens a checkpoint by name or folder. Every weight's presence and shape is checked, but none is read."""
    repository = _repository(os.fspath(name_or_folder), monitor)
    title, config = repository.title, _config(repository)
    installed = find_family(config.get("model_type", ""), title)
    family, source = installed.family, installed.source()
    with installed.blamed():
        settings = dict(family.read_config(config))
        sizes = Sizes(**{name: settings.pop(name) for name in ("hidden", "layers", "vocab", "context")})
    try:
        ModelOptions(hidden=sizes.hidden, layers=sizes.layers, context=sizes.context, vocab=sizes.vocab)  # the limits
        declared = declared_by(source, sizes, settings)
    except UzaleatError as error:
        raise UzaleatError(f"{repository.title_of('config.json')} does not suit {source.name}: {error}") from error
    names = weight_file_names(repository)
    tokenizer = read_tokenizer(repository, config, sizes.vocab, declared.is_encoder, monitor)

    tensors = _Tensors(files := weight_files(repository, names), family, title)
    if settings.get("tied") and not tensors.tie():
        monitor.warning(f"the config of {title} ties the head to the embedding, but they differ; both are kept")
        declared = declared_by(source, sizes, settings | {"tied": False})
    if adapter := next((name for name in files if ".lora_" in name), None):
        raise _adapter_refusal(title, adapter)
    with installed.blamed():
        stored = {name: family.stored(name) for name in declared.shapes}
    for name, shape in declared.shapes.items():
        tensors.claim(stored[name].name, stored[name].shape(shape))
    if spare := tensors.unclaimed():
        more = f" and {len(spare) - 1:,} more" * (len(spare) > 1)
        monitor.warning(f"{title} has tensors that {source.name} does not use: {spare[0]:.100}{more}")

    def read(name: str) -> Array:
        file, held_as = tensors.find(stored[name].name)
        return file.read(held_as, stored[name].transposed).reshape(declared.shapes[name])

    knows_turns = bool(tokenizer.chat_template) and not tensors.learned_plain_text
    return Pretrained(source, sizes, declared.settings, tokenizer, knows_turns, read)


def tokenizer_alone(name_or_folder: FilePath, monitor: Monitor) -> tuple[Tokenizer, int]:
    """With the model's context. The model may be of any family, and a folder needs no config.json."""
    repository = _repository(os.fspath(name_or_folder), monitor)
    config = repository.config("config.json")
    config.values = config.section("text_config").values | config.values  # of a model that also sees images
    is_encoder = "ForMaskedLM" in str(config.values.get("architectures"))
    tokenizer = read_tokenizer(repository, config, config.get("vocab_size", UNKNOWN_SIZE), is_encoder, monitor)
    return tokenizer, config.get("max_position_embeddings", config.get("n_positions", UNKNOWN_SIZE))


def _repository(name: str, monitor: Monitor) -> Repository:
    if folder := local_folder(name):
        return folder
    from uzaleat.interop.hf.hub import Hub

    return Hub(name, monitor)


def _adapter_refusal(title: str, evidence: str) -> UzaleatError:
    return UzaleatError(
        f"{title} holds a PEFT adapter ({evidence:.100}), which uzaLEAT cannot read. For the tuned model, merge it "
        "with PEFT's merge_and_unload, and name the new folder that save_pretrained writes; for the base model, "
        "name a folder or repository without the adapter"
    )


def _config(repository: Repository) -> Config:
    if adapter := next(filter(repository.file, ADAPTER_FILES), None):
        raise _adapter_refusal(repository.title, adapter)
    if not repository.file("config.json"):
        raise repository.lacks("config.json", "only checkpoints in the layout of transformers can be imported")
    config = repository.config("config.json")
    if config.values.get("quantization_config"):
        config.refuse("quantization_config", "import the model that it was quantized from, with --quantize int8")
    if any(name.startswith("AutoModel") for name in config.section("auto_map").values):
        config.refuse("auto_map", "it runs no code that comes with a checkpoint")
    config.expect("pruned_heads", {})
    config.expect("per_layer_config", {}, [])
    return config


class _Tensors:
    """A checkpoint's tensors, by their full names."""

    def __init__(self, files: Mapping[str, WeightFile], family: Family, title: str) -> None:
        self._files, self._family, self._title = files, family, title
        self._aliases: dict[str, str] = {}
        self._claimed: set[str | None] = set()
        self.learned_plain_text = any(file.metadata.get(LEARNED) == "text" for file in files.values())

    def _held_as(self, name: str) -> str | None:
        names = (name, name.removeprefix(self._family.prefix), self._aliases.get(name))
        return next((one for one in names if one in self._files), None)

    def find(self, name: str) -> tuple[WeightFile, str]:
        if not (held_as := self._held_as(name)):
            raise UzaleatError(f"{self._title} lacks the tensor {name}, which its config calls for")
        return self._files[held_as], held_as

    def claim(self, name: str, shape: tuple[int, ...]) -> None:
        file, held_as = self.find(name)
        file.check(held_as, shape)
        self._claimed.add(held_as)

    def tie(self) -> bool:
        """A tied weight may be stored under either name, or under both. False if those two then differ."""
        if not self._family.tie:
            return True
        embedding, head = self._family.tie
        if not (self._held_as(embedding) and self._held_as(head)):
            self._aliases[embedding] = head
            return True
        file, held_as = self.find(embedding)
        for name in embedding, head:
            self.claim(name, file.entries[held_as].shape)
        both = (file.pieces(held_as) for file, held_as in map(self.find, (embedding, head)))
        return all(map(np.array_equal, *both))

    def unclaimed(self) -> list[str]:
        unused = re.compile(f"({self._family.unused or '(?!)'})$")
        return sorted(name for name in self._files if name not in self._claimed and not unused.search(name))
