"""Opens a trained model that another is made from, a model file or one from Hugging Face; imports and exports it."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from safetensors.numpy import save

from uzaleat.backends.cpu import CpuBackend
from uzaleat.config import private_origin
from uzaleat.engine.lora import adapted_name
from uzaleat.engine.mixtures import MIXTURES, QUANTIZATIONS, mixture, rounded_again
from uzaleat.engine.quantization import Values
from uzaleat.engine.state_tuning import is_state, state_name
from uzaleat.engine.trace import SCORER
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.modelfile import Checkpoint, CheckpointWriter, is_ours
from uzaleat.modelfile.base_model import BaseModel
from uzaleat.modelfile.filling import stream
from uzaleat.modelfile.header import Header, new_identity
from uzaleat.modelfile.weights import FileWeights, Read
from uzaleat.monitor import Monitor
from uzaleat.options import DEFAULT_MODEL, FilePath, LoadOptions, dtype_named, quantization_named
from uzaleat.packs import lookup
from uzaleat.plugins.source import shipped_model_file
from uzaleat.system.cache import file_hash
from uzaleat.tokenizer import Tokenizer

DEFINING_FILES = "config.json", "tokenizer.json", "*.safetensors", "pytorch_model*.bin"


Shapes = dict[str, tuple[int, ...]]


class Base(NamedTuple):
    header: Header  # with no history, and no adapter
    read: Read  # with any adapter merged
    shapes: Callable[[], Shapes]  # of the weights that `read` gives
    frozen_bits: int  # in which its matrices stay beside a LoRA
    lazy: Collection[str]  # the weights that `read` gives without reading them whole


def _model_file(path: Path) -> Checkpoint:
    if not path.exists():
        raise UzaleatError(f"{path} does not exist")
    if not is_ours(path):
        folder = f"its folder, {path.parent}" if path.with_name("config.json").exists() else "a Hugging Face folder"
        raise UzaleatError(
            f"{path} is no uzaLEAT model file, nor a GGUF, nor RWKV's .pth or .st; for other models, name {folder}"
        )
    return Checkpoint(path)


def base_path(name: FilePath) -> Path:
    """The file or checkpoint folder of that name, else the weights that come with the installed model of that name."""
    is_other_folder = os.path.isdir(name) and not os.path.lexists(Path(name, "config.json"))  # noqa: PTH112, never raises
    if (os.path.lexists(name) and not is_other_folder) or not (model := lookup("model", os.fspath(name))):
        return Path(name)
    if shipped := shipped_model_file(model.full_name):
        return shipped
    folder = f"the folder {name} has no config.json, and " * is_other_folder
    raise UzaleatError(
        f"{folder}the installed model {name} comes with no trained weights; `train --arch {name}` starts it from "
        "nothing. For a model on the hub, give its owner too, as in openai-community/gpt2"
    )


def _digest(path: Path) -> str | None:
    """Of a model file, a GGUF's shards, or what defines the model in a folder. None for a name on the hub."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111, for it never raises
    files = [path] if path.is_file() else sorted(file for name in DEFINING_FILES for file in path.glob(name))
    if not is_model_file(path):
        from uzaleat.interop.gguf.naming import local_gguf

        with suppress(UzaleatError):  # it is no longer there
            files = gguf.paths if (gguf := local_gguf(str(path), Monitor())) else files
    return hashlib.sha256(str([file_hash(file) for file in files]).encode()).hexdigest()[:32] if files else None


def is_origin(name: FilePath, header: Header, path: Path) -> bool:
    """Whether `name` is what the model in the file `path` began as: by content, wherever both contents are known."""
    if Path(name).resolve() == path.resolve():
        return True
    if header.origin_digest and (digest := _digest(base_path(name))):
        return digest == header.origin_digest
    return bool(header.origin) and private_origin(os.fspath(name)) == private_origin(header.origin or "")


def is_model_file(path: Path) -> bool:
    """Such a name needs none of the code for other formats."""
    with suppress(OSError, ValueError):
        return path.is_file() and is_ours(path)
    return False


def is_single_checkpoint(path: Path) -> bool:
    """As RWKV's are published."""
    return path.suffix in (".pth", ".st") and path.is_file() and not is_ours(path)


def _names_model_file(path: Path) -> bool:
    if not path.is_file():
        return path.suffix == ".uleat" and not path.exists()
    if is_model_file(path):
        return True
    from uzaleat.interop.gguf.container import is_gguf

    return not (is_single_checkpoint(path) or path.suffix == ".gguf" or is_gguf(path))


def open_tokenizer(name: FilePath, monitor: Monitor) -> tuple[Tokenizer, str | None, int]:
    """A model's tokenizer, the system message that it learned with, and its context. No weights are touched."""
    if _names_model_file(path := base_path(name)):
        header = Header.read(_model_file(path))
        return header.tokenizer, header.system, header.sizes.context

    from uzaleat.interop.hf.checkpoint import tokenizer_alone
    from uzaleat.interop.ollama.store import find_in_store, is_ollama_name

    tokenizer, context = tokenizer_alone(name, monitor)
    return tokenizer, find_in_store(os.fspath(name)).system if is_ollama_name(name) else None, context


def open_base(name: FilePath, monitor: Monitor, context: int | None = None) -> Base:
    if _names_model_file(path := base_path(name)):
        header, file = Header.read(file := _model_file(path)).chosen(file, monitor)
        weights = header.weights_in(file)
        plain = replace(header, parameters=None, runs=[], adapter=None, identity=new_identity())
        plain.base = None if header.adapter else header.as_base
        plain.first_state = "zero" if header.first_state == "zero" else "learned"
        plain.origin, plain.origin_digest = path.name, _digest(path)
        plain.plugin_files = [own for own in header.plugin_files or [] if not _is_blank(file, f"plugin.{own}")] or None
        if header.adapter:  # bf16 would round the merge
            plain.quantized = {weight: held for weight, held in header.quantized.items() if held.form != "bf16"}
        bits = plain.frozen_bits
        return Base(
            plain,
            lambda weight: weights.merged(weight) if _has(plain, weight) else None,
            lambda: _shapes_in(weights),
            bits,
            header.quantized,
        )

    from uzaleat.interop import open_pretrained
    from uzaleat.interop.pretrained import declared_by

    found = open_pretrained(name, monitor, context)
    plain = Header(found.source, found.sizes, found.settings, None, found.tokenizer, found.knows_turns)
    plain.dtype, plain.sampling, plain.origin_digest = found.dtype, dict(found.sampling), _digest(path)
    plain.has_head, plain.pooling, plain.carried = found.has_head, found.pooling, dict(found.carried)
    plain.gguf_type, plain.system = found.gguf_type, found.system
    plain.base = found.base or BaseModel.of(found, is_imported=True, may_be_wrapped=True)
    plain.origin = path.expanduser().resolve().name if path.expanduser().exists() else str(name)

    plain.quantized = {weight: stored.held for weight, stored in found.stored.items()}

    def read(weight: str) -> Values | None:
        return (found.lazy.get(weight) or found.read(weight)) if _has(plain, weight) else None

    bits = 16 if found.dtype == "bfloat16" else 32
    return Base(plain, read, lambda: declared_by(found.source, found.sizes, found.settings).shapes, bits, found.lazy)


def with_adapter(base: Base, name: FilePath | None, monitor: Monitor) -> Base:
    """With the adapter of that name, if there is one, as its LoRA. `read` then gives its factors too."""
    if name is None:
        return base
    if not base.header.base:
        raise UzaleatError("this model has a LoRA of its own; leave out --adapter, or give that the base of the LoRA")

    from uzaleat.interop.adapters.applying import adapted

    header, overlay = adapted(base.header, base.read, os.fspath(name), monitor)
    return base._replace(header=header, read=lambda weight: overlay[weight] if weight in overlay else base.read(weight))


def _is_blank(file: Checkpoint, name: str) -> bool:
    """Whether it is a file of no tensors, which a GUTR learning rule saves if it keeps none of its own."""
    blank = save({})
    return file.shape(name, "uint8") == (len(blank),) and file.tensor(name, "uint8").tobytes() == blank


def _shapes_in(weights: FileWeights) -> Shapes:
    """From the file alone, since the code that made it may be gone."""
    stored = {name: content.shape for name, content in weights.file.contents().items() if name.startswith("weights.")}
    for name, one in weights.quantized.items():
        for holder in one.holders(name).values():
            stored.pop(holder.name, None)
        stored[f"weights.{name}"] = (one.columns, one.rows) if one.transposed else (one.rows, one.columns)
    return {name.removeprefix("weights."): shape for name, shape in stored.items() if adapted_name(name) == name}


def _has(base: Header, weight: str) -> bool:
    if is_state(weight):
        return base.first_state != "zero"
    return base.has_scorer if weight == SCORER else adapted_name(weight) == weight


def import_model(
    source: FilePath,
    *,
    model: FilePath = DEFAULT_MODEL,
    quantize: str | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> None:
    """Writes the file `model`, from a Hugging Face name or folder, a GGUF, an installed model or another model file.

    A LoRA is merged. `quantize` is int8, or one of GGUF's mixtures: q8_0, q6_k, q5_k_m, q4_k_m or q4_0.
    The options are `model_so` or `plugin`, for a model file whose code is not installed;
    `template` and `template_set`; `context`, for LongRoPE; and `adapter`, which becomes the new file's LoRA.
    """
    quantize = None if quantize is None else quantization_named(quantize, QUANTIZATIONS)
    path, monitor = Path(model), monitor or Monitor()
    with CheckpointWriter(path) as writer:
        if path.exists() and path.stat().st_size:
            raise UzaleatError(f"{path} exists already, and is left as it is; name a new --model")
        asked = LoadOptions.of(options)
        base = with_adapter(open_base(source, monitor, asked.context), asked.adapter, monitor)
        if asked.context not in (None, own := base.header.sizes.context):
            raise OptionError(
                f"{source} has a context of {own:,}; --context only lengthens that of a checkpoint with LongRoPE, "
                "up to its max_position_embeddings"
            )
        write_base(base, source, writer, quantize, asked, monitor)


def write_base(
    base: Base, source: FilePath, writer: CheckpointWriter, quantize: str | None, asked: LoadOptions, monitor: Monitor
) -> None:
    """A tensor at a time, so a model need not fit the memory."""
    header = base.header
    header.use_template(asked, monitor)
    with header.begin(asked, CpuBackend(), monitor, Path(source)) as runtime:
        engine = runtime.require_engine("import")
        if quantize and not (header.forms and quantize.upper() == header.gguf_type):
            engine.keep_forms(mixture(quantize, engine.trace) if quantize in MIXTURES else {})
            header.gguf_type = quantize.upper() if header.gguf_type and quantize in MIXTURES else None
        else:
            engine.keep_forms(header.forms)
        engine.frozen_bits = 8 if quantize else 16 if base.frozen_bits == 16 else 32
        if quantize and not engine.trace.quantized:
            monitor.warning("none of this model's matrices can be held in fewer bits, so it stays in fp32")
        before, after = ({name: one.form for name, one in x.quantized.items()} for x in (header, engine.trace))
        if quantize and (warning := rounded_again(before, after)):
            monitor.warning(warning)
        header.parameters, header.settings = runtime.parameters, runtime.plugin.settings
        stream(engine, base.read, lambda weights: header.draft(writer, runtime, "model", weights=weights), monitor)
        if quantize and engine.trace.quantized and (left := engine.trace.left_whole):
            monitor.note(f"Matrices left in fp32: {', '.join(left[:8])}{', ...' * (len(left) > 8)}")
        writer.install(writer.drafts / "model")


def export_model(
    header: Header, file: Checkpoint, out: Path, format: str, quantize: str | None, dtype: str | None, monitor: Monitor
) -> None:
    from uzaleat.interop import Pretrained, export

    weights = header.weights_in(file)
    stored = {name: one for name in header.quantized if (one := weights.stored(name))}

    def read(name: str) -> Array:
        return np.asarray(weights.merged(name))

    model = Pretrained(
        header.source, header.sizes, header.settings, header.tokenizer, header.knows_turns, read, header.identity
    )
    states = takewhile(lambda name: f"weights.{name}" in file, map(state_name, count()))
    model = dataclasses.replace(model, dtype=header.dtype, sampling=header.sampling, first_states=[*map(read, states)])
    model = dataclasses.replace(model, has_head=header.has_head, pooling=header.pooling, carried=header.carried)
    model = dataclasses.replace(model, gguf_type=header.gguf_type, classifier=header.classifier)
    model = dataclasses.replace(model, stored=stored, adapter=header.adapter, read_factor=weights.read)
    model = dataclasses.replace(model, lazy=weights.lazy(), base=header.base, system=header.system)
    export(model, format, out, quantize, monitor, None if dtype is None else dtype_named(dtype))
    if header.system and format != "ollama":
        monitor.note(f"It learned with a system message, which other programs must be given: {header.system}")
    if header.has_scorer:
        monitor.warning("the scorer that `choose` uses is left out, since other programs have no place for it")
