"""Exports a GGUF file for llama.cpp, by the tables of the model's family."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uzaleat.engine.mixtures import QUANTIZATIONS
from uzaleat.interop.exporting import Export, Exporter
from uzaleat.interop.family import working_families
from uzaleat.interop.gguf.tensor_types import bytes_in, types_of
from uzaleat.interop.gguf.vocabulary import add_vocabulary, vocabulary_keys
from uzaleat.interop.hf.generation_config import gguf_keys_of
from uzaleat.interop.options import Keys, llama_cpp_refusal
from uzaleat.interop.tensors import Tensor, tensors_of
from uzaleat.pooling import Pooling

POOLING_TYPES: dict[tuple[str, ...], int] = {("mean",): 1, ("cls",): 2, ("lasttoken",): 3}


class GgufExporter(Exporter):
    title, quantizations = "a GGUF file", QUANTIZATIONS

    def vocabulary(self, model: Export, architecture: str) -> dict[str, Any]:
        return vocabulary_keys(model.pretrained, model.monitor)

    def write(self, model: Export, path: Path) -> None:
        import gguf

        installed, values = model.as_family([one for one in working_families() if one.family.gguf], self.title)
        family = installed.family
        if model.is_encoder:
            model.leave_out_head()
        with installed.blamed():
            keys, tensors = family.gguf_keys(values), tensors_of(model, family, values, path.parent, gguf=True)
        keys |= _pooling_keys(model)
        if (context := keys.get("context_length", values["context"])) < values["context"]:
            model.monitor.warning(f"llama.cpp runs this model rightly for {context:,} tokens, so that is its context")

        arrays = {key: keys.pop(key) for key in list(keys) if isinstance(keys[key], np.ndarray)}
        tensors += [Tensor(key, array.shape, partial(iter, [array])) for key, array in arrays.items()]
        types, file_type = types_of(model, tensors)

        writer = gguf.GGUFWriter(path, family.gguf)
        for key, text in model.pretrained.metadata(model.stamp).items():
            writer.add_string(key, text)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if file_type == "F32" else f"MOSTLY_{file_type}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in keys.items():
            _add(writer, key if key.startswith("tokenizer.") else f"{family.gguf}.{key}", value)
        for key, number in gguf_keys_of(model.pretrained.sampling).items():
            (writer.add_int32 if isinstance(number, int) else writer.add_float32)(key, number)
        add_vocabulary(writer, self.vocabulary(model, family.gguf))

        for name, shape, *_ in tensors:
            kind = gguf.GGMLQuantizationType[types[name]]
            block, size = gguf.GGML_QUANT_SIZES[kind]
            writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // block * size, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        with path.open("ab") as file:  # the library would take each tensor whole
            for tensor in tensors:
                file.write(bytes(-file.tell() % writer.data_alignment))
                file.writelines(np.ascontiguousarray(x).data for x in bytes_in(model, tensor, types[tensor.name]))
            file.write(bytes(-file.tell() % writer.data_alignment))


def _pooling_keys(model: Export) -> Keys:
    """llama.cpp scales embeddings to unit length unless it is asked not to, whatever the file says."""
    if not (pooling := model.pretrained.pooling or (Pooling() if model.is_encoder else None)):
        if not model.pretrained.has_head:
            model.monitor.warning("this model has no head, so take only embeddings from it, with llama.cpp's --pooling")
        return {}
    if pooling.modes not in POOLING_TYPES:
        raise llama_cpp_refusal(f"the pooling {' and '.join(pooling.modes)}")
    if set(pooling.steps) - {"normalize"}:
        raise llama_cpp_refusal("a Dense module")
    if not pooling.pools_prompt and any(pooling.prompts.values()):
        raise llama_cpp_refusal("a pooling that leaves out the prompt")
    if prompt := pooling.prompt(None):
        model.monitor.note(f"llama.cpp knows no default prompt, so begin each text with {prompt!r:.200}.")
    if model.is_encoder or not model.pretrained.has_head:
        model.monitor.note("In llama.cpp it gives only embeddings: run `llama-server --embeddings`.")
    return {"pooling_type": POOLING_TYPES[pooling.modes]}


def _add(writer: Any, key: str, value: Any) -> None:
    adders = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
    getattr(writer, f"add_{adders[type(value)]}")(key, value)
