"""GGUF files to read: our exports, written again by the package gguf with changes, or quantized by llama.cpp."""

import os
import shutil
import subprocess

import gguf
import numpy as np
import pytest

from uzaleat.interop import export, open_pretrained
from uzaleat.monitor import Monitor

Type = gguf.GGMLQuantizationType


def exported(source, path):
    """In fp32."""
    export(open_pretrained(source, Monitor()), "gguf", path, None, Monitor(), "float32")
    return path


def values_in(path):
    """Each tensor in fp32, by the package."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: gguf.dequantize(t.data, t.tensor_type).reshape(t.shape[::-1].astype(int)) for t in tensors}


def keys_in(path):
    fields = gguf.GGUFReader(path).fields
    return {name: field.contents() for name, field in fields.items() if not name.startswith("GGUF.")}


def rewritten(source, path, keys=None, tensors=None, kind=None, **options):
    """With other keys and tensors, of which `...` removes one. A tensor may be its bytes and its type.

    Each matrix whose rows suit it is given the type `kind`.
    """
    keys, tensors = keys_in(source) | (keys or {}), values_in(source) | (tensors or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), **options)
    for key, value in keys.items():
        if value is not ... and value != "":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not ... and kind and tensor.ndim == 2 and min(tensor.shape) >= 32 and tensor.shape[1] % 32 == 0:
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        elif tensor is not ...:
            writer.add_tensor(name, np.asarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama_tool(name, *arguments):
    if not (program := shutil.which(name, path=os.environ.get("LLAMA_CPP"))):
        pytest.skip(f"{name} is not on PATH, nor in a folder that LLAMA_CPP names")
    return subprocess.run([program, *map(str, arguments)], check=True, capture_output=True).stdout.decode(
        errors="replace"
    )
