"""Opens a Hugging Face checkpoint. The small files are checked before the large ones are fetched."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator
from uzaleat.graph.tensor import Array
from uzaleat.interop.config import Config
from uzaleat.interop.family import Family, InstalledFamily, find_family, working_families
from uzaleat.interop.hf.generation_config import read_sampling
from uzaleat.interop.hf.pooling_files import read_pooling
from uzaleat.interop.hf.repository import Repository, local_folder
from uzaleat.interop.hf.rwkv_files import offer_single_files, single_file_config, with_blends_apart, world_tokenizer
from uzaleat.interop.hf.tokenizer_files import read_tokenizer
from uzaleat.interop.hf.weight_files import WeightFile, weight_file_names, weight_files
from uzaleat.interop.pretrained import LEARNED, Pretrained, declared_by
from uzaleat.monitor import Monitor
from uzaleat.options import FilePath, ModelOptions
from uzaleat.packs import HOST, lookup
from uzaleat.plugins.sizes import Sizes
from uzaleat.tokenizer import Tokenizer

UNKNOWN_SIZE = 2**24
ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
TEXT_MODEL = "language_model."  # in the names of a model that also sees images
OTHER_TASK = re.compile(r"\w{1,60}For(\w{1,20}Classification|QuestionAnswering|MultipleChoice|NextSentencePrediction)")
HEAD_OF_TASK = re.compile(r"(classifier|pre_classifier|qa_outputs|score|head)\.")


def open_pretrained(name_or_folder: FilePath, monitor: Monitor, context: int | None = None) -> Pretrained:
    """Opens a checkpoint by name or folder. Every weight's presence and shape is checked, but none is read.

    A family may start with less than its longest context, as under LongRoPE. A `context` between the two is taken.
    """
    repository = _repository(os.fspath(name_or_folder), monitor)
    title = repository.title
    if repository.single:
        family, config = single_file_config(repository)
        installed, whole = find_family(f"{HOST}:rwkv7", title), config
    else:
        installed, config = _text_model(whole := _config(repository), title)
        family = installed.family
    source = installed.source()
    with installed.blamed():
        values = family.values_of(config)
        if context and values["context"] < context <= config.get("max_position_embeddings", 0):
            values["context"] = context
        settings = dict(values)
        sizes = Sizes(**{name: settings.pop(name) for name in ("hidden", "layers", "vocab", "context")})
    try:
        ModelOptions(hidden=sizes.hidden, layers=sizes.layers, context=sizes.context, vocab=sizes.vocab)  # the limits
        declared = declared_by(source, sizes, settings)
    except UzaleatError as error:
        raise UzaleatError(
            f"{repository.title_of(repository.single or 'config.json')} does not suit {source.name}: {error}"
        ) from error
    names = weight_file_names(repository)
    tokenizer = _tokenizer(repository, config, sizes.vocab, declared.is_encoder, monitor)

    pooling, carried = read_pooling(repository, sizes.hidden, sizes.context)

    files = with_blends_apart(weight_files(repository, names))
    tensors = _Tensors(files, family, title, is_wrapped=config is not whole)
    with installed.blamed():
        head = [family.stored_as(weight.name, values).name for weight in declared.head]
    has_head = _has_head(whole, family, tensors, head, may_lack=declared.is_encoder, embeds=bool(pooling))
    if not has_head and "tied" in settings:  # the embedding stands in for it, and takes no more room
        declared = declared_by(source, sizes, settings | {"tied": True})
    elif settings.get("tied") and not tensors.tie():
        monitor.warning(f"the config of {title} ties the head to the embedding, but they differ; both are kept")
        declared = declared_by(source, sizes, settings | {"tied": False})
    if adapter := next((name for name in files if ".lora_" in name), None):
        raise _adapter_refusal(title, adapter)
    with installed.blamed():
        fresh = {} if has_head else {weight.name: weight for weight in declared.head}
        stored = {name: family.stored_as(name, values) for name in declared.shapes if name not in fresh}
    for name, one in stored.items():
        tensors.claim(one.name, one.whole_shape(declared.shapes[name]))
    carried |= {name: tensors.take(name) for name in family.carried if name in tensors}
    if not has_head:
        other = OTHER_TASK.search(str(whole.values.get("architectures")))
        why = f"has the head of a {other[0]}, which is left out" if other else "has no head for tokens"
        uses = "gives embeddings, and can learn to choose" if declared.is_encoder else "gives embeddings, and no text"
        (monitor.warning if other else monitor.note)(f"{title} {why}; it {uses}" + "." * (not other))
        tensors.claimed.update(name for name in files if other and HEAD_OF_TASK.match(name))
    if config is not whole:
        monitor.note(f"Taking the text model of {title}. Its other parts, such as those for images, are left out.")
    if spare := tensors.unclaimed():
        more = f" and {len(spare) - 1:,} more" * (len(spare) > 1)
        unused = f"{title} has tensors that {source.name} does not use: {spare[0]:.100}{more}"
        if repository.single:  # with no config, they are the only sign of another architecture
            raise UzaleatError(f"{unused}; it is a variant of RWKV-7, which uzaLEAT does not implement")
        monitor.warning(unused)

    def read(name: str) -> Array:
        if name in fresh:
            return fresh[name].first_values(0, Evaluator(ReferenceBackend()))
        one, shape = stored[name], declared.shapes[name]
        (file, held_as), width = tensors.find(one.name), math.prod(one.shape(shape)[-1:])
        return file.read(held_as, one.transposed, slice(one.part * width, (one.part + 1) * width)).reshape(shape)

    file, largest = tensors.find(stored[max(stored, key=lambda name: math.prod(declared.shapes[name]))].name)
    knows_turns = bool(tokenizer.chat_template) and not tensors.learned_plain_text
    dtype, sampling = file.dtype(largest), read_sampling(repository, monitor)
    model = Pretrained(source, sizes, declared.settings, tokenizer, knows_turns, read, dtype=dtype, sampling=sampling)
    return replace(model, has_head=has_head, pooling=pooling, carried=carried)


def _has_head(
    config: Config, family: Family, tensors: "_Tensors", head: list[str], may_lack: bool, embeds: bool
) -> bool:
    """Whether it was saved to predict tokens. One that says so and lacks its `head` is damaged, and refused later."""
    classes = str(config.values.get("architectures"))
    if OTHER_TASK.search(classes):
        return False
    if any(name in tensors for name in [*head, *(family.tie or ())[1:]]):
        return True
    return not (embeds or (head and (may_lack or family.architecture not in classes)))


def tokenizer_alone(name_or_folder: FilePath, monitor: Monitor) -> tuple[Tokenizer, int]:
    """With the model's context. The model may be of any family, and a folder needs no config.json."""
    repository = _repository(os.fspath(name_or_folder), monitor)
    config = single_file_config(repository)[1] if repository.single else repository.config("config.json")
    config.values = config.section("text_config").values | config.values  # of a model that also sees images
    is_encoder = bool(re.search("ForMaskedLM|[Bb]ert", str([*map(config.values.get, ("architectures", "model_type"))])))
    tokenizer = _tokenizer(repository, config, config.get("vocab_size", UNKNOWN_SIZE), is_encoder, monitor)
    return tokenizer, config.get("max_position_embeddings", config.get("n_positions", UNKNOWN_SIZE))


def _tokenizer(repository: Repository, config: Config, vocab: int, is_encoder: bool, monitor: Monitor) -> Tokenizer:
    world = world_tokenizer(repository, config, vocab, monitor)
    return world or read_tokenizer(repository, config, vocab, is_encoder, monitor)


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


def _renamed(name: str) -> str:
    """From the names that checkpoints converted from TensorFlow have."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


class _Tensors:
    """A checkpoint's tensors, by their full names."""

    def __init__(self, files: Mapping[str, WeightFile], family: Family, title: str, is_wrapped: bool) -> None:
        self._files, self._family, self._title = files, family, title
        self._names = {_renamed(name): name for name in files}  # as they are held, by the text model's own names
        if is_wrapped:
            ours = (name for name in files if TEXT_MODEL in name or name in (family.tie or ()))
            self._names = {name.replace(TEXT_MODEL, ""): name for name in ours}
        self._aliases: dict[str, str] = {}
        self.claimed: set[str | None] = set()
        self.learned_plain_text = any(file.metadata.get(LEARNED) == "text" for file in files.values())

    def _held_as(self, name: str) -> str | None:
        names = (self._family.twins.get(name), name, name.removeprefix(self._family.prefix), self._aliases.get(name))
        return next((self._names[one] for one in names if one in self._names), None)

    def __contains__(self, name: str) -> bool:
        return self._held_as(name) is not None

    def find(self, name: str) -> tuple[WeightFile, str]:
        if not (held_as := self._held_as(name)):
            raise UzaleatError(f"{self._title} lacks the tensor {name}, which its config calls for")
        return self._files[held_as], held_as

    def claim(self, name: str, shape: tuple[int, ...]) -> None:
        file, held_as = self.find(name)
        file.check(held_as, shape)
        self.claimed |= {held_as, self._names.get(name)}  # which differ if it has a twin

    def take(self, name: str) -> Array:
        file, held_as = self.find(name)
        self.claimed.add(held_as)
        return file.read(held_as)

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
        return sorted(name for name in self._names.values() if name not in self.claimed and not unused.search(name))
