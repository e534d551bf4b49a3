"""Llama, and the rows that the many families which vary it share."""

from dataclasses import replace
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.interop import (
    ClassifierHead,
    Computed,
    Config,
    Family,
    Fixed,
    HeadWidth,
    Ignored,
    Interleaved,
    Limit,
    Linear,
    Option,
    Rotary,
    Weight,
)
from uzaleat.interop.options import Keys, Values, head_width, llama_cpp_refusal

SIZES = [
    Option("hidden", "hidden_size", 4096, "embedding_length"),
    Option("layers", "num_hidden_layers", 32, "block_count"),
    Option("vocab", "vocab_size", 32000),
    Option("context", "max_position_embeddings", 2048, "context_length"),
]
TIED = Option("tied", "tie_word_embeddings", False)
SHAPE = [
    *SIZES,
    Option("intermediate", "intermediate_size", 11008, "feed_forward_length"),
    Option("heads", "num_attention_heads", 32, "attention.head_count"),
    Option("kv_heads", "num_key_value_heads", lambda values: values["heads"], "attention.head_count_kv"),
    HeadWidth(),
    Option("norm_eps", "rms_norm_eps", 1e-6, "attention.layer_norm_rms_epsilon"),
    TIED,
    Fixed("is_causal", True, written=False),
]
SILU = Fixed("hidden_act", "silu", "swish")
OPTIONS = [*SHAPE, SILU, Rotary()]
BIASES = [
    Option("attention_bias", "attention_bias", False, gguf_tensor="blk.0.attn_output.bias"),
    Option("mlp_bias", "mlp_bias", False, gguf_tensor="blk.0.ffn_up.bias"),
]
NO_GGUF_BIAS = Option("attention_bias", "attention_bias", False, gguf_runs_default=True)
GGUF_UNTIED = Option("tied", "tie_word_embeddings", False, gguf_runs_default=True)

WEIGHTS = [
    Weight("model.embed_tokens", "token_embd"),
    Weight("*.input_layernorm", "blk.*.attn_norm"),
    Linear("*.self_attn.q_proj", "blk.*.attn_q"),
    Linear("*.self_attn.k_proj", "blk.*.attn_k"),
    Linear("*.self_attn.v_proj", "blk.*.attn_v"),
    Linear("*.self_attn.o_proj", "blk.*.attn_output"),
    Weight("*.self_attn.q_norm", "blk.*.attn_q_norm"),
    Weight("*.self_attn.k_norm", "blk.*.attn_k_norm"),
    Weight("*.post_attention_layernorm", "blk.*.ffn_norm"),
    Linear("*.mlp.gate_proj", "blk.*.ffn_gate"),
    Linear("*.mlp.up_proj", "blk.*.ffn_up"),
    Linear("*.mlp.down_proj", "blk.*.ffn_down"),
    Weight("model.norm", "output_norm"),
    Linear("lm_head", "output"),
]
INTERLEAVED = [
    *WEIGHTS,
    Linear("*.self_attn.q_proj", "blk.*.attn_q", [Interleaved("heads")]),
    Linear("*.self_attn.k_proj", "blk.*.attn_k", [Interleaved("kv_heads")]),
]
POST_NORMS = [
    Weight("*.post_attention_layernorm", "blk.*.post_attention_norm"),
    Weight("*.pre_feedforward_layernorm", "blk.*.ffn_norm"),
    Weight("*.post_feedforward_layernorm", "blk.*.post_ffw_norm"),
]


def _refuse_window(config: Config, values: Values) -> Values:
    if config.get("sliding_window", values["context"]) < values["context"]:
        config.refuse("sliding_window")
    return {}


def _require_dividing_heads(values: Values) -> Keys:
    if values["hidden"] % values["heads"]:
        raise UzaleatError("transformers needs this model's width to be a multiple of its heads; use --format gguf")
    return {}


def _require_whole_heads(values: Values) -> Keys:
    if head_width(values) * values["heads"] != values["hidden"]:
        raise llama_cpp_refusal("heads that do not add up to its width")
    return {}


def _within_window(values: Values) -> Keys:
    return {"context_length": min(values["context"], values["window"] or values["context"])}


DIVIDING_HEADS = Computed(writer=_require_dividing_heads)
WHOLE_HEADS = Computed(gguf=_require_whole_heads)
IGNORED_WINDOW = Ignored(r"attention\.sliding_window")
WINDOW = [Limit("window", "sliding_window", 0), Computed(gguf=_within_window), IGNORED_WINDOW]

FAMILY = Family(
    "llama",
    architecture="LlamaForCausalLM",
    classifier=ClassifierHead(),
    gguf="llama",
    options=[
        *SHAPE,
        SILU,
        Computed(_refuse_window),
        IGNORED_WINDOW,
        Rotary(gguf_scalings=("linear", "llama3", "yarn")),
        *BIASES,
        DIVIDING_HEADS,
    ],
    weights=INTERLEAVED,
    prefix="model.",
    tie=("model.embed_tokens.weight", "lm_head.weight"),
    unused=r"\.inv_freq",
)


def variation(arch: str, **fields: Any) -> Family:
    """A family whose names begin and are tied as Llama's. By default it has the plainest of its rows, and no GGUF."""
    plain: dict[str, Any] = {"architecture": "", "gguf": "", "classifier": None, "options": OPTIONS, "weights": WEIGHTS}
    return replace(FAMILY, arch=arch, **plain | fields)
