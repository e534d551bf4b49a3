"""Opens a Hugging Face checkpoint. The small files are checked before the large ones are fetched."""

import math
import os
import re
from dataclasses import replace

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.engine.quantization import LazyWeight
from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator
from uzaleat.graph.tensor import Array
from uzaleat.interop.config import Config
from uzaleat.interop.family import Family
from uzaleat.interop.gguf.checkpoint import gguf_tokenizer, open_gguf
from uzaleat.interop.gguf.naming import NamedGguf, find_gguf, gguf_in
from uzaleat.interop.hf.checkpoint_tensors import CheckpointTensors
from uzaleat.interop.hf.generation_config import read_sampling
from uzaleat.interop.hf.model_config import adapter_refusal, model_config
from uzaleat.interop.hf.pooling_files import read_pooling
from uzaleat.interop.hf.repository import Folder, Repository, local_folder
from uzaleat.interop.hf.rwkv_files import single_file_config, with_blends_apart, world_tokenizer
from uzaleat.interop.hf.tokenizer_files import read_tokenizer
from uzaleat.interop.hf.weight_files import weight_file_names, weight_files
from uzaleat.interop.pretrained import Pretrained, declared_by
from uzaleat.modelfile.base_model import BaseModel
from uzaleat.monitor import Monitor
from uzaleat.options import FilePath, ModelOptions
from uzaleat.plugins.sizes import Sizes
from uzaleat.tokenizer import Tokenizer

UNKNOWN_SIZE = 2**24
OTHER_TASK = re.compile(r"\w{1,60}For(\w{1,20}Classification|QuestionAnswering|MultipleChoice|NextSentencePrediction)")
HEAD_OF_TASK = re.compile(r"(classifier|pre_classifier|qa_outputs|score|head)\.")


def open_pretrained(name_or_folder: FilePath, monitor: Monitor, context: int | None = None) -> Pretrained:
    """Opens a checkpoint or a GGUF file. Every weight's presence and shape is checked, but none is read.

    A family may start with less than its longest context, as under LongRoPE. A `context` between the two is taken.
    """
    if isinstance(repository := _repository(os.fspath(name_or_folder), monitor), NamedGguf):
        return open_gguf(repository, monitor, context)
    title = repository.title
    installed, family, config, whole = model_config(repository)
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
    tensors = CheckpointTensors(files, family, title, is_wrapped=config is not whole)
    with installed.blamed():
        head = [family.stored_as(weight.name, values).name for weight in declared.head]
    has_head = _has_head(whole, family, tensors, head, may_lack=declared.is_encoder, embeds=bool(pooling))
    if not has_head and "tied" in settings:  # the embedding stands in for it, and takes no more room
        declared = declared_by(source, sizes, settings | {"tied": True})
    elif settings.get("tied") and not tensors.tie():
        monitor.warning(f"the config of {title} ties the head to the embedding, but they differ; both are kept")
        declared = declared_by(source, sizes, settings | {"tied": False})
    if adapter := next((name for name in files if ".lora_" in name), None):
        raise adapter_refusal(title, adapter)
    with installed.blamed():
        fresh = {} if has_head else {weight.name: weight for weight in declared.head}
        stored = {name: family.stored_as(name, values) for name in declared.shapes if name not in fresh}
    for name, one in stored.items():
        tensors.claim(one.name, one.whole_shape(declared.shapes[name]))
    carried |= {name: tensors.take(name) for name in family.carried if name in tensors}
    if not has_head:
        _go_without_head(whole, tensors, title, declared.is_encoder, monitor)
    if config is not whole:
        monitor.note(f"Taking the text model of {title}. Its other parts, such as those for images, are left out.")
    _tell_of_spare(tensors, repository, source.name, monitor)

    def read(name: str) -> Array:
        if name in fresh:
            return fresh[name].first_values(0, Evaluator(ReferenceBackend()))
        one, shape = stored[name], declared.shapes[name]
        (file, held_as), width = tensors.find(one.name), math.prod(one.shape(shape)[-1:])
        return file.read(held_as, one.transposed, slice(one.part * width, (one.part + 1) * width)).reshape(shape)

    lazy = {}
    for name, one in stored.items():
        (file, held_as), shape = tensors.find(one.name), declared.shapes[name]
        if len(shape) == len(file.shape(held_as)) == 2 and not (one.dims or one.unit_axes):
            width = one.shape(shape)[-1]
            lazy[name] = LazyWeight(file.rows(held_as, slice(one.part * width, (one.part + 1) * width)), one.transposed)

    file, largest = tensors.find(stored[max(stored, key=lambda name: math.prod(declared.shapes[name]))].name)
    knows_turns = bool(tokenizer.chat_template) and not tensors.learned_plain_text
    dtype, sampling = file.dtype(largest), read_sampling(repository, monitor)
    model = Pretrained(source, sizes, declared.settings, tokenizer, knows_turns, read, dtype=dtype, sampling=sampling)
    model = replace(model, has_head=has_head, pooling=pooling, carried=carried, lazy=lazy)
    on_hub = None if repository.single or isinstance(repository, Folder) else title
    return replace(model, base=BaseModel.of(model, is_imported=True, name=on_hub, may_be_wrapped=config is not whole))


def _has_head(
    config: Config, family: Family, tensors: CheckpointTensors, head: list[str], may_lack: bool, embeds: bool
) -> bool:
    """Whether it was saved to predict tokens. One that says so and lacks its `head` is damaged, and refused later."""
    classes = str(config.values.get("architectures"))
    if OTHER_TASK.search(classes):
        return False
    if any(name in tensors for name in [*head, *(family.tie or ())[1:]]):
        return True
    return not (embeds or (head and (may_lack or family.architecture not in classes)))


def _go_without_head(whole: Config, tensors: CheckpointTensors, title: str, is_encoder: bool, monitor: Monitor) -> None:
    other = OTHER_TASK.search(str(whole.values.get("architectures")))
    why = f"has the head of a {other[0]}, which is left out" if other else "has no head for tokens"
    uses = "gives embeddings, and can learn to choose or classify" if is_encoder else "gives embeddings, and no text"
    (monitor.warning if other else monitor.note)(f"{title} {why}; it {uses}" + "." * (not other))
    tensors.claimed.update(name for name in tensors.unclaimed() if other and HEAD_OF_TASK.match(name))


def _tell_of_spare(tensors: CheckpointTensors, repository: Repository, arch: str, monitor: Monitor) -> None:
    if spare := tensors.unclaimed():
        more = f" and {len(spare) - 1:,} more" * (len(spare) > 1)
        unused = f"{repository.title} has tensors that {arch} does not use: {spare[0]:.100}{more}"
        if repository.single:  # with no config, they are the only sign of another architecture
            raise UzaleatError(f"{unused}; it is a variant of RWKV-7, which uzaLEAT does not implement")
        monitor.warning(unused)


def tokenizer_alone(name_or_folder: FilePath, monitor: Monitor) -> tuple[Tokenizer, int]:
    """With the model's context. The model may be of any family, and a folder needs no config.json."""
    if isinstance(repository := _repository(os.fspath(name_or_folder), monitor), NamedGguf):
        return gguf_tokenizer(repository, monitor)
    config = single_file_config(repository)[1] if repository.single else repository.config("config.json")
    config.values = config.section("text_config").values | config.values  # of a model that also sees images
    is_encoder = bool(re.search("ForMaskedLM|[Bb]ert", str([*map(config.values.get, ("architectures", "model_type"))])))
    tokenizer = _tokenizer(repository, config, config.get("vocab_size", UNKNOWN_SIZE), is_encoder, monitor)
    return tokenizer, config.get("max_position_embeddings", config.get("n_positions", UNKNOWN_SIZE))


def _tokenizer(repository: Repository, config: Config, vocab: int, is_encoder: bool, monitor: Monitor) -> Tokenizer:
    world = world_tokenizer(repository, config, vocab, monitor)
    return world or read_tokenizer(repository, config, vocab, is_encoder, monitor)


def _repository(name: str, monitor: Monitor) -> Repository | NamedGguf:
    if gguf := find_gguf(name, monitor):
        return gguf
    if folder := local_folder(name):
        return folder
    from uzaleat.interop.hf.hub import Hub

    return gguf_in(hub := Hub(name, monitor), monitor) or hub
