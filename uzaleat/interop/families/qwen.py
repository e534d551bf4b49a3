"""Qwen2, Qwen3 and Qwen3.5."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from uzaleat.graph.tensor import Array
from uzaleat.interop import (
    Computed,
    Fixed,
    GgufKeys,
    Ignored,
    LayerTypes,
    Linear,
    NegatedExp,
    Option,
    PlusOne,
    Reordered,
    Reshaped,
    Rotary,
    Transform,
    Weight,
)
from uzaleat.interop.families import llama
from uzaleat.interop.options import (
    Keys,
    Values,
    every,
    head_width,
    interval_of,
    llama_cpp_refusal,
    pattern_of,
    shortest_pattern,
)

DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
DEFAULTS |= {"max_position_embeddings": 32768}
NO_WINDOW = Fixed("use_sliding_window", False)
RECURRENT = "attention.recurrent_layers"


QWEN2 = llama.variation(
    "qwen2",
    architecture="Qwen2ForCausalLM",
    classifier=llama.FAMILY.classifier,
    gguf="qwen2",
    defaults=DEFAULTS,
    options=[*llama.OPTIONS, NO_WINDOW, llama.WHOLE_HEADS],
)

QWEN3 = llama.variation(
    "qwen3",
    architecture="Qwen3ForCausalLM",
    classifier=llama.FAMILY.classifier,
    gguf="qwen3",
    defaults=DEFAULTS | {"head_dim": 128},
    options=[*llama.OPTIONS, NO_WINDOW, llama.NO_GGUF_BIAS],
)


@dataclass(frozen=True)
class Tiled(Reordered):
    """Value heads that share a key head are neighbours here. llama.cpp has the first of each group, then the second."""

    axis: int = 0
    after_keys: bool = False  # the channels of q and k come first
    is_undone: bool = False

    def order(self, length: int, values: Values) -> Array:
        groups, heads = values["linear_key_heads"], values["linear_value_heads"]
        first = 2 * groups * values["linear_key_dim"] * self.after_keys
        order = np.arange(length)
        order[first:] = order[first:].reshape(groups, heads // groups, -1).swapaxes(0, 1).flatten()
        return np.argsort(order) if self.is_undone else order


class HeadsOutput(Linear):
    """Its columns are the value heads', so GGUF's blocks cut across them. A model from such a file therefore keeps
    that order in this matrix, by its setting `tiled_output`."""

    def transforms(self, values: Values, gguf: bool) -> Sequence[Transform]:
        if values.get("tiled_output"):
            return [] if gguf else [Tiled(axis=1, is_undone=True)]
        return super().transforms(values, gguf)


def _delta_net_keys(values: Values) -> Keys:
    if values["linear_key_dim"] != values["linear_value_dim"]:
        raise llama_cpp_refusal("a linear_key_dim that differs from its linear_value_dim")
    pairs = int(head_width(values) * values["rope_share"]) // 2
    return {
        "ssm.inner_size": values["linear_value_heads"] * values["linear_value_dim"],
        "full_attention_interval": interval_of(values, "lf"),
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],  # for time, height and width
    }


def _delta_net_in(keys: GgufKeys, values: Values) -> Values:
    keys.expect("ssm.v_head_reordered", True)
    types = pattern_of(keys.get("full_attention_interval", 4), "lf", values)
    if RECURRENT in keys.values:
        listed = keys.by_layer(RECURRENT, keys.need("block_count", 1))[: values["layers"]]
        types = shortest_pattern("".join("l" if is_recurrent else "f" for is_recurrent in listed))
    return {
        "linear_value_dim": values["linear_key_dim"],
        "layer_types": types,
        "tiled_output": values["linear_value_heads"] != values["linear_key_heads"],
    }


def _without_drafting_layers(keys: GgufKeys, values: Values) -> Values:
    """GGUF counts those of the head that drafts the token after the next."""
    layers = max(values["layers"] - keys.get("nextn_predict_layers", 0), 1)
    keys.ignore(tensors="|".join(rf"blk\.{layer}\..*" for layer in range(layers, values["layers"])))
    return {"layers": layers}


QWEN3_5 = llama.variation(
    "qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    classifier=llama.FAMILY.classifier,
    gguf="qwen35",
    defaults={"vocab_size": 248320, "intermediate_size": 12288, "max_position_embeddings": 32768, "head_dim": 256}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "partial_rotary_factor": 0.25},
    options=[
        *llama.SHAPE,
        llama.SILU,
        llama.NO_GGUF_BIAS,
        Rotary(is_partial=True),
        LayerTypes({"linear_attention": "l", "full_attention": "f"}, every("full_attention_interval", 4, "lf")),
        Option("taps", "linear_conv_kernel_dim", 4, "ssm.conv_kernel"),
        Option("linear_key_heads", "linear_num_key_heads", 16, "ssm.group_count"),
        Option("linear_value_heads", "linear_num_value_heads", 32, "ssm.time_step_rank"),
        Option("linear_key_dim", "linear_key_head_dim", 128, "ssm.state_size"),
        Option("linear_value_dim", "linear_value_head_dim", 128),
        Computed(gguf_reader=_without_drafting_layers),
        Computed(gguf=_delta_net_keys, gguf_reader=_delta_net_in),
        Ignored(r"rope\.dimension_sections", r"mtp\..*"),  # in text, the sections all have the same position
    ],
    weights=[
        *(replace(row, to_gguf=[PlusOne()]) if "norm" in row.name else row for row in llama.WEIGHTS),
        Weight("*.post_attention_layernorm", "blk.*.post_attention_norm", [PlusOne()]),
        Linear("*.linear_attn.in_proj_qkv", "blk.*.attn_qkv", [Tiled(after_keys=True)]),
        Linear("*.linear_attn.in_proj_z", "blk.*.attn_gate", [Tiled()]),
        Linear("*.linear_attn.in_proj_a", "blk.*.ssm_alpha", [Tiled()]),
        Linear("*.linear_attn.in_proj_b", "blk.*.ssm_beta", [Tiled()]),
        HeadsOutput("*.linear_attn.out_proj", "blk.*.ssm_out", [Tiled(axis=1)]),
        Weight(
            "*.linear_attn.conv1d",
            "blk.*.ssm_conv1d",
            [Reshaped(-1, "taps"), Tiled(after_keys=True)],
            dims=(-1, 1, "taps"),
        ),
        Weight("*.linear_attn.dt_bias", "blk.*.ssm_dt.bias", [Tiled()]),
        Weight("*.linear_attn.A_log", "blk.*.ssm_a", [Tiled(), NegatedExp()], is_float32=True),
        Weight("*.linear_attn.norm", "blk.*.ssm_norm", is_float32=True),
    ],
    unused=r"^mtp\..*",  # a head that drafts the token after the next
)
