"""LFM2."""

from uzaleat.interop import Computed, Config, GgufKeys, LayerTypes, Linear, Option, Reshaped, Rotary, Weight
from uzaleat.interop.families import llama
from uzaleat.interop.options import Keys, Values, layer_types, shortest_pattern


def _attending(config: Config, layers: int) -> str:
    listed = config.get("full_attn_idxs", [*range(layers)])
    return "".join("f" if layer in listed else "c" for layer in range(layers))


def _read_width(config: Config, values: Values) -> Values:
    """The feed-forward's width is given before a rule that rounds it."""
    width = config.get("block_ff_dim", values["intermediate"])
    if config.get("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if multiplier := config.get("block_ffn_dim_multiplier", 0.0):
            unit = config.get("block_multiple_of", 256)
            width = -(-int(multiplier * width) // unit) * unit
    return {"intermediate": width}


def _write_width(values: Values) -> Keys:
    return {"block_auto_adjust_ff_dim": False, "rms_norm_eps": ...}


def _attending_keys(values: Values) -> Keys:
    return {"attention.head_count_kv": [values["kv_heads"] * (kind == "f") for kind in layer_types(values)]}


def _attending_in(keys: GgufKeys, values: Values) -> Values:
    heads = keys.by_layer("attention.head_count_kv", values["layers"])
    return {"layer_types": shortest_pattern("".join("f" if count else "c" for count in heads))}


FAMILY = llama.variation(
    "lfm2",
    architecture="Lfm2ForCausalLM",
    gguf="lfm2",
    defaults={"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8}
    | {"max_position_embeddings": 128000, "rope_theta": 1e6, "block_ffn_dim_multiplier": 1.0},
    options=[
        *llama.SHAPE,
        llama.WHOLE_HEADS,
        Rotary(),
        Option("norm_eps", "norm_eps", 1e-5),
        Option("tied", ("tie_embedding", "tie_word_embeddings"), True),
        Option("taps", "conv_L_cache", 3, "shortconv.l_cache"),
        Option("conv_bias", "conv_bias", False, gguf_runs_default=True),
        LayerTypes({"conv": "c", "full_attention": "f"}, _attending),
        Computed(_read_width, _write_width, _attending_keys, _attending_in),
    ],
    weights=[
        *llama.WEIGHTS,
        Weight("*.operator_norm", "blk.*.attn_norm"),
        Linear("*.conv.in_proj", "blk.*.shortconv.in_proj"),
        Weight("*.conv.conv", "blk.*.shortconv.conv", [Reshaped(-1, "taps")], dims=(-1, 1, "taps")),
        Linear("*.conv.out_proj", "blk.*.shortconv.out_proj"),
        Weight("*.self_attn.q_layernorm", "blk.*.attn_q_norm"),
        Weight("*.self_attn.k_layernorm", "blk.*.attn_k_norm"),
        Linear("*.self_attn.out_proj", "blk.*.attn_output"),
        Weight("*.ffn_norm", "blk.*.ffn_norm"),
        Linear("*.feed_forward.w1", "blk.*.ffn_gate"),
        Linear("*.feed_forward.w3", "blk.*.ffn_up"),
        Linear("*.feed_forward.w2", "blk.*.ffn_down"),
        Weight("embedding_norm", "token_embd_norm"),
    ],
)
