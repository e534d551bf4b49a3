"""Opens a GGUF file as a trained model. Every key and shape is checked, but no weight is read."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator
from uzaleat.graph.tensor import Array
from uzaleat.interop.config import Config
from uzaleat.interop.family import InstalledFamily, working_families
from uzaleat.interop.gguf.container import GgufFile, damaged
from uzaleat.interop.gguf.dialects import as_llama_cpp
from uzaleat.interop.gguf.keys import GgufKeys
from uzaleat.interop.gguf.matrices import KEPT, form_of
from uzaleat.interop.gguf.naming import NamedGguf
from uzaleat.interop.gguf.tokenizers import tokenizer_in
from uzaleat.interop.gguf.weights import GgufWeight, weights_in
from uzaleat.interop.hf.generation_config import GGUF_KEYS, usable_sampling
from uzaleat.interop.ollama.manifest import tokenizer_with_manifest, with_manifest
from uzaleat.interop.options import Values
from uzaleat.interop.pretrained import LEARNED, Pretrained, declared_by
from uzaleat.monitor import Monitor
from uzaleat.options import ModelOptions
from uzaleat.packs import HOST, lookup
from uzaleat.plugins.sizes import Sizes
from uzaleat.pooling import Mode, Pooling
from uzaleat.tokenizer import Tokenizer
from uzaleat.untrusted import visible

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
SIZES = "hidden", "layers", "vocab", "context"
POOLING_MODES: dict[int, Mode] = {1: "mean", 2: "cls", 3: "lasttoken"}
DTYPES = {"F16": "float16", "BF16": "bfloat16"}
NO_MODELS = {  # by general.type, or by the architecture
    "adapter": "is a LoRA adapter, and no whole model; name its base model, and give this file as --adapter",
    "mmproj": "is the part of a model that sees images (an mmproj); name the file of its text model",
    "imatrix": "is an importance matrix for llama-quantize, and no model",
}
NO_MODELS["clip"] = NO_MODELS["mmproj"]


def _opened(named: NamedGguf) -> tuple[GgufFile, str, bool]:
    """With its architecture, and whether parts for images or sound were left out."""
    file = GgufFile(named.path, named.title)
    kind, arch = (file.keys.get(f"general.{key}") for key in ("type", "architecture"))
    if what := NO_MODELS.get(str(kind)) or NO_MODELS.get(str(arch)):
        raise UzaleatError(f"{file.title} {what}")
    if not isinstance(arch, str):
        raise damaged(file.title, "it names no general.architecture")
    return file, arch, as_llama_cpp(file, arch)


def gguf_tokenizer(named: NamedGguf, monitor: Monitor) -> tuple[Tokenizer, int]:
    """With the model's context. The model may be of any architecture, and the file needs no tensors."""
    file, arch, _ = _opened(named)
    context = GgufKeys(file.keys, file.tensors, arch, file.title).get("context_length", 2**24)
    tokenizer = tokenizer_in(file.keys, file.title, monitor)
    return tokenizer_with_manifest(tokenizer, named.manifest, monitor) if named.manifest else tokenizer, context


def _family(file: GgufFile, arch: str) -> InstalledFamily:
    """Several may have one architecture, as Mistral has Llama's. Then that of the same name runs them all."""
    if own := lookup("family", f"{HOST}:{arch}"):  # which spares loading the others
        families = [InstalledFamily(own)]
    if not own or families[0].family.gguf != arch:
        families = working_families()
    found = [one for one in families if one.family.gguf == arch]
    has_experts = any("_exps." in name or ".ffn_gate_inp." in name for name in file.tensors)
    if has_experts and not any("_exps" in row.gguf for one in found for row in one.family.weights):
        raise UzaleatError(f"{file.title} is a mixture of experts ({visible(arch):.60}), which no family here reads")
    if not found:
        known = ", ".join(sorted({one.family.gguf for one in families} - {""}))
        raise UzaleatError(
            f"{file.title} has the architecture {arch!r:.60}, for which no family is installed; those that can be read "
            f"are {known}. `uzaleat new NAME --kind family` starts a pack that adds one"
        )
    return found[0]


def _values(installed: InstalledFamily, keys: GgufKeys, title: str, context: int | None) -> Values:
    if not (embedding := keys.tensors.get(EMBEDDING)):
        raise UzaleatError(f"{title} lacks the tensor {EMBEDDING}" if keys.tensors else f"{title} holds no weights")
    if (layers := keys.need("block_count", 1)) > len(keys.tensors):
        raise damaged(title, f"it has {layers:,} layers, and only {len(keys.tensors):,} tensors")
    if (width := keys.get("attention.key_length", 0)) > (most := max(one.rows for one in keys.tensors.values())):
        raise damaged(title, f"its heads are {width:,} wide, and no tensor has more than {most:,} rows")
    with installed.blamed():
        values = installed.family.values_in(keys) | {"vocab": embedding.rows}
    if "tied" in values:
        values["tied"] = HEAD not in keys.tensors
    if context and values.get("rope_divisors") and values["context"] < context <= keys.get("context_length", 0):
        values["context"] = context
    return values | {"context": min(values["context"], 2**20)}


def open_gguf(named: NamedGguf, monitor: Monitor, context: int | None = None) -> Pretrained:
    """A `context` between the first and the longest of a model with LongRoPE is taken."""
    file, arch, has_other_parts = _opened(named)
    title, installed = file.title, _family(file, arch)
    keys, family, source = GgufKeys(file.keys, file.tensors, arch, title), installed.family, installed.source()
    values = _values(installed, keys, title, context)
    sizes = {name: values[name] for name in SIZES}
    try:
        ModelOptions(**sizes)  # the limits
        declared = declared_by(source, Sizes(**sizes), {name: one for name, one in values.items() if name not in SIZES})
    except UzaleatError as error:
        raise UzaleatError(f"the keys of {title} do not suit {source.name}: {_reason(error)}") from error
    values, pooling = sizes | declared.settings, _pooling(keys)
    fresh = {weight.name: weight for weight in declared.head if declared.is_encoder}
    with installed.blamed():
        shapes = {name: shape for name, shape in declared.shapes.items() if name not in fresh}
        weights = weights_in(file.tensors, family, values, shapes, title)
        stored = {name: lazy for name, weight in weights.items() if (lazy := weight.as_stored())}
        try:
            written = family.gguf_keys(values)
        except UzaleatError as error:
            raise UzaleatError(f"{title} is damaged, or for a fork of llama.cpp: {_reason(error)}") from error
    used = keys.check(written) | {weight.tensor.name for weight in weights.values()}
    if spare := [name for name in file.tensors if name not in used]:
        more = f" and {len(spare) - 1:,} more" * (len(spare) > 1)
        raise UzaleatError(f"{title} has the tensor {visible(spare[0]):.100}{more}, which uzaLEAT does not implement")
    tokenizer = tokenizer_in(file.keys, title, monitor)

    if has_other_parts:
        monitor.note(f"Taking the text model of {title}. Its other parts, such as those for images, are left out.")
    if declared.is_encoder:
        monitor.note(f"{title} has no head for tokens; it gives embeddings, and can learn to choose.")
    _tell_of_unpacked([weights[name] for name in stored], title, monitor)

    def read(name: str) -> Array:
        return fresh[name].first_values(0, Evaluator(ReferenceBackend())) if name in fresh else weights[name].read()

    sizes_of_types = Counter[str]()
    for weight in weights.values():
        sizes_of_types[weight.tensor.type] += math.prod(weight.shape)
    commonest = sizes_of_types.most_common(1)[0][0]
    knows_turns = bool(tokenizer.chat_template) and str(file.keys.get(LEARNED)) != "text"
    model = Pretrained(
        source, Sizes(**sizes), declared.settings, tokenizer, knows_turns, read, stored=stored, lazy=stored
    )
    model = replace(model, dtype=DTYPES.get(commonest, "float32"), sampling=_sampling(file, named, monitor))
    model = replace(model, has_head=not fresh, pooling=pooling, gguf_type=_file_type(file.keys) or commonest)
    return with_manifest(model, named.manifest, monitor) if named.manifest else model


def _reason(error: UzaleatError) -> str:
    """Without its place in the model's code, and its advice on flags, which cannot mend a file."""
    return re.sub(r"^\S+:\d+:\d+: |[;\n].*", "", str(error), flags=re.DOTALL)


def _pooling(keys: Config) -> Pooling | None:
    """llama.cpp scales embeddings to unit length, whatever the file says."""
    if (kind := keys.get("pooling_type", 0)) and kind not in POOLING_MODES:
        keys.refuse("pooling_type", "it is a model that ranks documents")
    return Pooling((POOLING_MODES[kind],)) if kind else None


def _sampling(file: GgufFile, named: NamedGguf, monitor: Monitor) -> dict[str, int | float]:
    """llama.cpp takes a top_k of 0 or less for none."""
    given = {name: file.keys.get(f"general.sampling.{key}") for name, key in GGUF_KEYS.items()}
    if isinstance(given["top_k"], int):
        given["top_k"] = max(given["top_k"], 0)
    return usable_sampling(given, file.title, monitor)


def _file_type(keys: Mapping[str, Any]) -> str | None:
    """The name of its mixture, such as Q4_K_M."""
    import gguf

    names = {int(one): one.name.partition("_")[2] for one in gguf.LlamaFileType}
    number = keys.get("general.file_type")
    return names.get(number) if type(number) is int else None


def _tell_of_unpacked(weights: list[GgufWeight], title: str, monitor: Monitor) -> None:
    if forms := {one.tensor.type: form_of(one.tensor) for one in weights if one.tensor.type not in KEPT}:
        listed = ", ".join(f"{kind} as {str(form).upper()}" for kind, form in sorted(forms.items()))
        monitor.note(f"Some types in {title} have no kernels here, so they are held in more bits: {listed}.")
