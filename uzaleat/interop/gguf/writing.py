"""A model as a GGUF file that llama.cpp runs."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.family import Family, Values
from uzaleat.interop.gguf.vocabulary import add_vocabulary
from uzaleat.interop.outputs import Draft
from uzaleat.interop.pretrained import Pretrained
from uzaleat.monitor import Monitor

BLOCK, BLOCK_BYTES = 32, 34  # Q8_0 has a scale in fp16 for each 32 weights of a row

NAMES = {
    "gpt2": {
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
        "ln_f": "output_norm",
        "lm_head": "output",
    },
    "llama": {
        "model.embed_tokens": "token_embd",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        "model.norm": "output_norm",
        "lm_head": "output",
    },
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # a matrix has a row for each output
    read: Callable[[], Array]


def can_write(family: Family) -> bool:
    return family.arch in NAMES and family.read_config.__module__ == f"uzaleat.interop.families.{family.arch}"


def write(
    draft: Draft,
    model: Pretrained,
    arch: str,
    values: Values,
    shapes: Mapping[str, tuple[int, ...]],
    quantize: bool,
    monitor: Monitor,
) -> None:
    try:
        import gguf
    except ImportError as error:
        raise UzaleatError("--format gguf needs the package gguf; install it with `pip install gguf`") from error

    writer = gguf.GGUFWriter(draft.path, arch)
    for key, text in model.metadata(draft.stamp).items():
        writer.add_string(key, text)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if quantize else gguf.LlamaFileType.ALL_F32)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(values["context"])
    writer.add_embedding_length(values["hidden"])
    writer.add_block_count(values["layers"])
    writer.add_feed_forward_length(values["intermediate"])
    writer.add_head_count(values["heads"])
    tensors = _describe_llama(writer, values) if arch == "llama" else _describe_gpt2(writer, values)
    tensors += [_tensor(model, arch, values, name, shape) for name, shape in shapes.items()]
    add_vocabulary(writer, model, monitor)

    matrices = [t for t in tensors if quantize and len(t.shape) == 2 and t.name != "position_embd.weight"]
    narrow = {t.name for t in matrices if t.shape[1] % BLOCK == 0}
    if wide := [t for t in matrices if t.name not in narrow]:
        lengths = " and ".join(map(str, sorted({t.shape[1] for t in wide})))
        monitor.warning(
            f"{len(wide)} of {len(matrices)} matrices stay in fp32: Q8_0 needs rows that are a multiple of {BLOCK} "
            f"long, and theirs are {lengths}"
        )
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, shape, _ in tensors:
        size = math.prod(shape) // BLOCK * BLOCK_BYTES if name in narrow else math.prod(shape) * 4
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, q8 if name in narrow else None)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, _, read in tensors:
            weight = np.ascontiguousarray(read())
            writer.write_tensor_data(gguf.quantize(weight, q8) if name in narrow else weight)
    finally:
        writer.close()


def _tensor(model: Pretrained, arch: str, values: Values, name: str, shape: tuple[int, ...]) -> Tensor:
    found = re.fullmatch(r"(?:(?:h|model\.layers)\.(\d+)\.)?(.+)\.(weight|bias)", name)
    assert found
    layer, part, kind = found[1], NAMES[arch][found[2]], found[3]
    transposed = layer is not None or (arch, part) == ("llama", "output")
    shape = shape[::-1] if transposed else shape
    if part in ("token_embd", "output"):  # llama.cpp would draw the rows that are no token
        shape = (model.tokenizer.vocab_size, *shape[1:])
    heads = {"attn_q": values["heads"], "attn_k": values.get("kv_heads")}.get(part)

    def read() -> Array:
        weight = (model.read(name).T if transposed else model.read(name))[: shape[0]]
        if heads:  # it rotates neighbouring channels, where we pair the halves of a head
            return weight.reshape(heads, 2, -1, *shape[1:]).swapaxes(1, 2).reshape(shape)
        return weight

    return Tensor(f"{part}.{kind}" if layer is None else f"blk.{layer}.{part}.{kind}", shape, read)


def _describe_gpt2(writer: Any, values: Values) -> list[Tensor]:
    for name, usual in {"activation": "gelu_new", "scaled": True, "scaled_by_layer": False}.items():
        if values[name] != usual:
            raise UzaleatError(f"llama.cpp cannot run a gpt2 with {name} = {values[name]}; use --format hf")
    writer.add_layer_norm_eps(values["norm_eps"])
    return []


def _describe_llama(writer: Any, values: Values) -> list[Tensor]:
    """Returns the tensors that are no weights."""
    width, factor = values["head_dim"] or values["hidden"] // values["heads"], values["rope_factor"]
    writer.add_head_count_kv(values["kv_heads"])
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(values["rope_base"])
    writer.add_layer_norm_rms_eps(values["norm_eps"])
    if factor == 1:
        return []
    turns = values["rope_base"] ** (-np.arange(0, width, 2) / width) * values["rope_context"] / (2 * np.pi)
    kept = np.clip((turns - values["rope_low"]) / (values["rope_high"] - values["rope_low"]), 0, 1)
    slowing = 1 / (kept + (1 - kept) / factor) if values["rope_context"] else np.full(width // 2, factor)
    return [Tensor("rope_freqs.weight", slowing.shape, lambda: slowing.astype(np.float32))]
